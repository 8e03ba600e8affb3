"""Weighs the clues to one sample's next token, and learns from what it then writes."""

from collections.abc import Sequence
from typing import NamedTuple

from structgen.engine.core.drafts.clues import Clue, Copier, Echo, Finder, Recaller
from structgen.engine.core.drafts.history import History
from structgen.engine.core.drafts.token_text import BREAK, OPENING, as_text
from structgen.engine.ipc.messages import SampleSpec
from structgen_grammars import Vocabulary

Guess = tuple[float, int]  # The chance that a token comes next, and that token.

_OUTPUT_TOKENS = 2048  # The end of the sample's own output that is searched.
_PROMPT_TOKENS = 16_384  # The same of the prompt.
_SOURCE_CHARS = 65_536
_SURE = 0.8  # While one finder's clues are right this often, the others are not asked.


class Lesson(NamedTuple):
    """The clues that one draft found, used or not, each list with the draft's tokens before it."""

    history: History
    start: int  # How many tokens the sample had.
    asked: list[tuple[str, list[Clue]]]

    def learn(self, tokens: list[int]) -> None:
        """Score each clue whose place the sample has reached."""
        if not self.asked:
            return
        written = as_text(tokens[self.start : self.start + len(self.asked[-1][0]) + 1])
        for guessed, clues in self.asked:
            if len(written) <= len(guessed) or not written.startswith(guessed):
                break
            for token, kind, _ in clues:
                self.history.score(kind, token == ord(written[len(guessed)]))


class Guesser:
    """Searches only so much of each text that no call takes long."""

    def __init__(self, spec: SampleSpec, num_shared: int, history: History, vocabulary: Vocabulary) -> None:
        """The prompt's first `num_shared` tokens are those of other prompts too."""
        self.history = history
        self._lesson = Lesson(history, 0, [])
        speller = history.speller
        first = max(0, len(spec.prompt_ids) - _PROMPT_TOKENS)
        shared = speller.shared_text(spec.prompt_ids[first:num_shared])
        own = speller.text(spec.prompt_ids[max(first, num_shared) :])
        source = (spec.source or "")[:_SOURCE_CHARS].encode(errors="replace")
        if source not in own and source not in shared + own:
            own += b"\n" + source
        self._finders: list[Finder] = [
            Recaller(history, own, vocabulary),
            Copier("prompt", shared + own, len(shared), vocabulary, speller),
            Echo(),
        ]
        if spec.prediction:
            prediction = OPENING + spec.prediction.encode(errors="replace")
            self._finders.insert(0, Copier("prediction", prediction, 0, vocabulary, speller))
        self._placed: list[Finder] = []  # Those that have been shown all of `_guessed`.
        self._output = BREAK  # As `as_text` gives it.
        self._num_seen = len(spec.prompt_ids)  # Of the sample's tokens.
        self._guessed = ""  # What follows the output in the present draft.

    def begin(self, tokens: list[int], forced: Sequence[int] = ()) -> list[Guess]:
        """Start a draft with forced text after the sample's tokens. Gives the next guesses, the likeliest first."""
        new = as_text(tokens[max(self._num_seen, len(tokens) - _OUTPUT_TOKENS) :])
        self._output, self._num_seen = (self._output + new)[-_OUTPUT_TOKENS:], len(tokens)
        self._guessed, self._lesson = as_text(forced), Lesson(self.history, len(tokens), [])
        return self._guesses([])

    def follow(self, guess: int, forced: Sequence[int]) -> list[Guess]:
        """The guesses after a guess and the text that it forces."""
        self._guessed += chr(guess)
        if forced:
            self._guessed += as_text(forced)
            return self._guesses([])
        return self._guesses([finder for finder in self._placed if finder.follow(guess)])

    def take_lesson(self) -> Lesson:
        """Of the latest draft."""
        lesson, self._lesson = self._lesson, Lesson(self.history, 0, [])
        return lesson

    def _guesses(self, placed: list[Finder]) -> list[Guess]:
        """Those finders that have kept their place are asked first."""
        clues: list[Clue] = []
        chances: dict[int, float] = {}
        asked = self._placed = []
        self._lesson.asked.append((self._guessed, clues))
        for finder in placed + self._finders:
            if finder in asked:
                continue
            if finder not in placed:
                finder.seek(self._output + self._guessed)
            asked.append(finder)
            clues += (found := finder.clues())
            for token, kind, prior in found:
                chance, other = self.history.chance(kind, prior), chances.get(token, 0.0)
                chances[token] = chance = chance + other - chance * other
                if chance >= _SURE and len(found) == 1:
                    if len(chances) == 1 and len(asked) == 1:
                        return [(chance, token)]
                    asked.insert(0, asked.pop())
                    return _ranked(chances)
        return _ranked(chances)


def _ranked(chances: dict[int, float]) -> list[Guess]:
    return sorted(zip(chances.values(), chances, strict=True), reverse=True)
