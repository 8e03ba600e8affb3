"""What a step carries for a sample beyond that sample's own tokens."""

from dataclasses import dataclass, field

from structgen_grammars import Matcher


@dataclass(slots=True)
class Draft:
    """Guessed tokens, with the text that each of them forces.

    A checkpoint is a place where plain decoding would draw. The token after each but the last is a guess.
    """

    start: int  # How many tokens the sample had.
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # For each checkpoint, how many of the tokens come before it.
    matchers: list[Matcher | None] = field(default_factory=list)  # For each, a fork that has taken those.
    num_reached: int = 0  # After the step: the checkpoints whose draws were used.
