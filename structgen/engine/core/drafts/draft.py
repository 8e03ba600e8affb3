"""What a step carries for a sample beyond that sample's own tokens."""

from dataclasses import dataclass, field

from structgen_grammars import Matcher

# A place in a draft where plain decoding would draw: how many of the draft's tokens come before it, and a fork of the
# sample's matcher that has taken them. The next token, if there is one, is a guess.
Checkpoint = tuple[int, Matcher | None]


@dataclass(slots=True)
class Draft:
    """Guessed tokens, with the text that each of them forces. It ends in a checkpoint."""

    start: int  # How many tokens the sample had.
    tokens: list[int] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    num_reached: int = 0  # After the step: the checkpoints whose draws were used.
