"""Weighs the clues to one sample's next token, and learns from what it then writes."""

from collections.abc import Sequence
from functools import partial

from structgen.engine.core.drafts.clues import Clue, Copier, Finder, Recaller
from structgen.engine.core.drafts.history import BREAK, History, as_text
from structgen.engine.ipc.messages import SampleSpec
from structgen_grammars import Vocabulary

Guess = tuple[float, int]  # The chance that a token comes next, and that token.

_OUTPUT_TOKENS = 2048  # The end of the sample's own output that is searched.
_PROMPT_TOKENS = 16_384  # The same of the prompt.
_SOURCE_CHARS = 65_536
_TAIL_TOKENS = 12
_SURE = 0.8  # While one finder's clues are right this often, the others are not asked.
_OPENING = b"\0\0"  # Stands before an output's text, and before its prediction.


class Guesser:
    """Searches the texts as they are, with no index, and only so much of each that no call takes long."""

    def __init__(self, spec: SampleSpec, num_shared: int, history: History, vocabulary: Vocabulary) -> None:
        """The prompt's first `num_shared` tokens are those of other prompts too."""
        self._history = history
        spell, text_of = partial(_spell, vocabulary.text_bytes), vocabulary.text_bytes.__getitem__
        first = max(0, len(spec.prompt_ids) - _PROMPT_TOKENS)
        shared = b"".join(map(text_of, spec.prompt_ids[first:num_shared]))
        own = b"".join(map(text_of, spec.prompt_ids[max(first, num_shared) :]))
        source = (spec.source or "")[:_SOURCE_CHARS].encode(errors="replace")
        if source not in shared + own:
            own += b"\n" + source
        self._recaller = Recaller(own, spell)
        self._finders: list[Finder] = [self._recaller, Copier("prompt", shared + own, len(shared), vocabulary, spell)]
        if spec.prediction:
            prediction = _OPENING + spec.prediction.encode(errors="replace")
            self._finders.insert(0, Copier("prediction", prediction, 0, vocabulary, spell))
        self._placed: list[Finder] = []  # Those that have been shown all of `_guessed`.
        self._output = BREAK  # As `as_text` gives it.
        self._num_seen = len(spec.prompt_ids)  # Of the sample's tokens.
        self._guessed = ""  # What follows the output in the present draft.
        self._asked: list[tuple[str, list[Clue]]] = []  # The clues that came after each start of `_guessed`.

    def begin(self, tokens: list[int]) -> list[Guess]:
        """Start a draft after the sample's tokens. Gives the guesses for its first place, the likeliest first."""
        new = as_text(tokens[max(self._num_seen, len(tokens) - _OUTPUT_TOKENS) :])
        self._output, self._num_seen = (self._output + new)[-_OUTPUT_TOKENS:], len(tokens)
        self._recaller.text = self._history.text + self._output
        self._guessed, self._asked, self._placed = "", [], []
        return self._guesses()

    def follow(self, guess: int | None, forced: Sequence[int]) -> list[Guess]:
        """The guesses after a guess and the text that it forces."""
        if guess is None or forced:
            self._guessed += as_text(forced if guess is None else [guess, *forced])
            self._placed = []
        else:
            self._guessed += chr(guess)
            self._placed = [finder for finder in self._placed if finder.follow(guess)]
        return self._guesses()

    def learn(self, tokens: list[int]) -> None:
        """Score each clue, used or not, whose place the sample has now reached."""
        written = as_text(tokens[self._num_seen : self._num_seen + len(self._guessed) + 1])
        for guessed, clues in self._asked:
            if len(written) <= len(guessed) or not written.startswith(guessed):
                break
            for token, kind, _ in clues:
                self._history.score(kind, token == ord(written[len(guessed)]))
        self._recaller.text = ""

    def _guesses(self) -> list[Guess]:
        placed, clues = self._placed, list[Clue]()
        chances: dict[int, float] = {}
        self._placed = []
        self._asked.append((self._guessed, clues))
        for finder in dict.fromkeys(placed + self._finders):
            if finder not in placed:
                finder.seek((self._output[-_TAIL_TOKENS:] + self._guessed)[-_TAIL_TOKENS:])
            self._placed.append(finder)
            clues += (found := finder.clues())
            for token, kind, prior in found:
                chance, other = self._history.chance(kind, prior), chances.get(token, 0.0)
                chances[token] = chance + other - chance * other
            if len(found) == 1 and chances[found[0][0]] >= _SURE:
                self._placed.insert(0, self._placed.pop())
                break
        return sorted(zip(chances.values(), chances, strict=True), reverse=True)


def _spell(text_bytes: list[bytes], tokens: str) -> bytes:
    return b"".join([_OPENING if char == BREAK else text_bytes[ord(char)] for char in tokens])
