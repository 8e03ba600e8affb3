"""Whether guessing pays: in one step, for one sample, and for samples like it."""

from typing import NamedTuple

GUESS_S = 60e-6  # About how long the device waits for a guess: finding it, what it forces, and its commit.

_MAX_CREDIT, _MAX_DEBT = 3, 5  # In right guesses.
_MISSES_A_DOUBLING = 6  # In a row. Each costs little beside what a hit would save, so debt alone grows too slowly.
_LEDGER_MEMORY = 1 - 1 / 32  # What each new sample leaves of it. So a kind that has lost is soon tried again.
_LEDGER_SLACK = 32  # In right guesses, so that a job's first records, which have little to go by, do not decide.


class Terms(NamedTuple):
    """What one step offers its drafts."""

    hit_s: float  # What a right guess saves: its sample's share of a step's fixed cost.
    token_s: float
    num_tokens: int
    num_checkpoints: int
    seconds: float  # Of CPU time, for writing them.
    repeats: bool = False  # Whether even right guesses must go through the model again, to reach a recurrent state.

    def pays(self, chance: float, num_tokens: int) -> bool:
        """Whether a guess is worth making. If it is right, its tokens would have gone through the model anyway."""
        return chance * self.hit_s > (1 if self.repeats else 1 - chance) * num_tokens * self.token_s + GUESS_S


class Ledger:
    """What guessing has lately gained and cost for one kind of sample, of which each may be too short to tell."""

    def __init__(self) -> None:
        self._num_hits = self._cost_s = 0.0
        self.num_misses = 0  # Tries since the last right guess.

    def book(self, cost_s: float, num_hits: int) -> None:
        self.num_misses = 0 if num_hits else self.num_misses + 1
        self._num_hits += num_hits
        self._cost_s += cost_s

    def opening_balance(self, terms: Terms) -> float:
        """Hits count at this step's rate, so a kind that loses in a full batch is tried again in an emptier one."""
        self._num_hits *= _LEDGER_MEMORY
        self._cost_s *= _LEDGER_MEMORY
        return _MAX_CREDIT if (self._num_hits + _LEDGER_SLACK) * terms.hit_s > self._cost_s else -_MAX_DEBT


class Account:
    """A sample whose guesses have cost more than they saved is tried the more rarely the greater its debt.

    So is one that has long had no right guess, or whose kind has not.
    """

    def __init__(self, ledger: Ledger, terms: Terms) -> None:
        self._ledger = ledger
        self._balance = ledger.opening_balance(terms)
        self._num_misses = max(0, ledger.num_misses - _LEDGER_SLACK)

    @property
    def period(self) -> int:
        """In steps. It is a power of two, so that samples in debt are tried together."""
        return 1 << max(int(-self._balance), min(_MAX_DEBT, self._num_misses // _MISSES_A_DOUBLING))

    def book(self, cost_s: float, terms: Terms, num_hits: int = 0) -> None:
        self._balance = min(_MAX_CREDIT, max(-_MAX_DEBT, self._balance + num_hits - cost_s / terms.hit_s))
        self._num_misses = 0 if num_hits else self._num_misses + 1
        self._ledger.book(cost_s, num_hits)

    def write_off(self, cost_s: float) -> None:
        """A mask of its draft was late or failed, so the sample goes into full debt."""
        self._balance = -_MAX_DEBT
        self._ledger.book(cost_s, 0)
