"""Remembers what tokens have forced, so that a draft can be written before any matcher has seen it."""

from collections.abc import Sequence

from structgen.engine.core.drafts.token_text import as_text
from structgen.engine.core.sample import CoreSample, Settled
from structgen_grammars import Vocabulary

Spot = tuple[str, int]  # The end of the last forced text, which mostly tells the field, and a token after it.

_ANY_WORD = -1  # For the words of a value, which are seldom the same twice.
_SPOT_TOKENS = 6
_MAX_SPOTS = 2048
_MAX_FORCED = 32
_TRUSTED, _MAX_SCORE, _SETBACK = 3, 24, 8  # A spot scores 1 each time that it settles what it usually does.


class Foresight:
    """It is only a guess: the matcher has the last word, during the pass."""

    def __init__(self) -> None:
        self._seen: dict[Spot, tuple[Settled, int]] = {}

    def at(self, spot: Spot) -> Settled | None:
        seen = self._seen.get(spot)
        return seen[0] if seen and seen[1] >= _TRUSTED else None

    def note(self, spot: Spot, settled: Settled) -> None:
        if len(self._seen) == _MAX_SPOTS:
            self._seen.clear()
        usual, score = self._seen.pop(spot, (settled, 0))
        if settled != usual and score > _SETBACK:
            self._seen[spot] = usual, score - _SETBACK
        elif len(settled.forced) <= _MAX_FORCED:
            self._seen[spot] = settled, min(score + 1, _MAX_SCORE) if settled == usual else 0


class Place:
    """Where an output stands, as far as foresight tells places apart."""

    def __init__(self, sample: CoreSample, num_tokens: int, vocabulary: Vocabulary) -> None:
        """After so many of the sample's tokens, which include all its forced text."""
        start, end = sample.last_forced
        self._field, self._is_in_value = as_text(sample.tokens[max(start, end - _SPOT_TOKENS) : end]), end < num_tokens
        self._text_bytes = vocabulary.text_bytes

    def spot(self, token: int) -> Spot:
        return self._field, _ANY_WORD if self._is_in_value and self._text_bytes[token].strip().isalnum() else token

    def move(self, forced: Sequence[int]) -> None:
        """Past a token and the text that it forces."""
        self._is_in_value = not forced
        if forced:
            self._field = as_text(forced[-_SPOT_TOKENS:])
