"""Weighs the clues to one sample's next token, and learns from what it then writes."""

from collections.abc import Sequence
from typing import NamedTuple

from structgen.engine.core.drafts.clues import TAIL_BYTES, Clue, Copier, Recaller
from structgen.engine.core.drafts.history import BREAK, History, as_text
from structgen.engine.ipc.messages import SampleSpec
from structgen_grammars import Vocabulary

_OUTPUT_TOKENS = 2048  # The end of the sample's own output that is searched.
_PROMPT_TOKENS = 16_384  # The same of the prompt.
_SOURCE_CHARS = 65_536
_TAIL_TOKENS = 12


class Guess(NamedTuple):
    chance: float
    token: int


class Guesser:
    """Searches the texts as they are. It builds no index, and no call takes longer with more text than it keeps."""

    def __init__(self, spec: SampleSpec, num_shared: int, history: History, vocabulary: Vocabulary) -> None:
        """The prompt's first `num_shared` tokens are those of other prompts too."""
        self._history = history
        self._text_bytes = vocabulary.text_bytes
        prompt = spec.prompt_ids[-_PROMPT_TOKENS:]
        num_shared = max(0, num_shared - (len(spec.prompt_ids) - len(prompt)))
        shared, own = (
            b"".join(map(self._text_bytes.__getitem__, p)) for p in (prompt[:num_shared], prompt[num_shared:])
        )
        source = (spec.source or "")[:_SOURCE_CHARS].encode(errors="replace")
        if source not in shared + own:
            own += b"\n" + source
        self._copiers = [Copier("prompt", shared + own, len(shared), vocabulary)]
        if spec.prediction:
            self._copiers.append(
                Copier("prediction", b"\0\0" + spec.prediction.encode(errors="replace"), 0, vocabulary)
            )
        self._recaller = Recaller(own, self._spell)
        self._output = BREAK  # As `as_text` gives it.
        self._num_seen = len(spec.prompt_ids)  # Of the sample's tokens.
        self._known = ""  # Earlier outputs, and this one.
        self._guessed = ""  # What follows it in the present draft.
        self._asked: list[tuple[str, list[Clue]]] = []  # The clues that came after each start of `_guessed`.

    def begin(self, tokens: list[int]) -> list[Guess]:
        """Start a draft after the sample's tokens. Gives the guesses for its first place, the likeliest first."""
        new = as_text(tokens[max(self._num_seen, len(tokens) - _OUTPUT_TOKENS) :])
        self._output, self._num_seen = (self._output + new)[-_OUTPUT_TOKENS:], len(tokens)
        self._known = self._history.text + self._output
        self._guessed, self._asked = "", []
        self._seek()
        return self._guesses()

    def follow(self, guess: int | None, forced: Sequence[int]) -> list[Guess]:
        """The guesses after a guess and the text that it forces."""
        self._guessed += as_text(forced if guess is None else [guess, *forced])
        if guess is None or forced:
            self._seek()
            return self._guesses()
        tail = self._tail()
        if not self._recaller.follow(guess):
            self._recaller.seek(self._known, tail)
        for copier in self._copiers:
            if not copier.follow(guess, self._text_bytes[guess]):
                copier.seek(self._spell(tail)[-TAIL_BYTES:])
        return self._guesses()

    def learn(self, tokens: list[int]) -> None:
        """Score each clue, used or not, whose place the sample has now reached."""
        written = as_text(tokens[self._num_seen : self._num_seen + len(self._guessed) + 1])
        for guessed, clues in self._asked:
            if len(written) > len(guessed) and written.startswith(guessed):
                for clue in clues:
                    self._history.score(clue.kind, clue.token == ord(written[len(guessed)]))
        self._known = ""

    def _guesses(self) -> list[Guess]:
        clues = [clue for finder in (self._recaller, *self._copiers) for clue in finder.clues()]
        self._asked.append((self._guessed, clues))
        chances: dict[int, float] = {}
        for token, kind, prior in clues:
            chance, other = self._history.chance(kind, prior), chances.get(token, 0.0)
            chances[token] = chance + other - chance * other
        return sorted((Guess(chance, token) for token, chance in chances.items()), reverse=True)

    def _tail(self) -> str:
        return (self._output[-_TAIL_TOKENS:] + self._guessed)[-_TAIL_TOKENS:]

    def _seek(self) -> None:
        tail = self._tail()
        self._recaller.seek(self._known, tail)
        text = self._spell(tail)[-TAIL_BYTES:]
        for copier in self._copiers:
            copier.seek(text)

    def _spell(self, tokens: str) -> bytes:
        return b"".join([b"\0\0" if char == BREAK else self._text_bytes[ord(char)] for char in tokens])
