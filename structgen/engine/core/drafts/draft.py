"""What a step carries for a sample beyond that sample's own tokens."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple


class Checkpoint(NamedTuple):
    """A place in a draft where plain decoding would draw, and the mask that it would draw under."""

    offset: int  # How many of the draft's tokens come before it. The next one, if there is one, is a guess.
    mask: bytes | None


@dataclass(slots=True)
class Draft:
    """Guessed tokens, with the text that each of them forces. It ends in a checkpoint."""

    start: int  # How many tokens the sample had.
    tokens: list[int] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)

    def count_kept(self, tokens: list[int]) -> int:
        """How many of its tokens have come true in those of its sample."""
        pairs = zip(self.tokens, tokens[self.start :], strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
