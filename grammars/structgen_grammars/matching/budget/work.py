"""Bounds the search for an ending. Work is counted in steps of about a microsecond, so that a result repeats."""

from cachetools import FIFOCache

from structgen_grammars.regex.automata import Automata
from structgen_grammars.schema.limits import Budget

QUICK_STEPS = 2_000  # Between a draw and the model's next step
THOROUGH_STEPS = 300_000  # While a mask is built
OPENING_STEPS = 5_000_000  # Before the output begins
_MAX_SPELLINGS = 32


class OutOfWorkError(Exception):
    """The search has used up its steps."""


class Work(Budget):
    """The steps left to one search, and what earlier ones for the same output have worked out."""

    def __init__(self, steps: int = 0) -> None:
        super().__init__()
        self.steps = steps
        self.automata = Automata(self)
        # The tokens of recent endings. Inside a string, token after token leaves the same one.
        self.spellings: FIFOCache[bytes, list[list[int]]] = FIFOCache(_MAX_SPELLINGS)

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OutOfWorkError
