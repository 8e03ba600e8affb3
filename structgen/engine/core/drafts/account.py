"""Whether guessing pays: in one step, and for one sample."""

from typing import NamedTuple

from structgen.engine.core.drafts.guesser import Guesser

GUESS_S = 100e-6  # About what the host spends on a guess: finding it, its mask, and its turn in the commit.

_MAX_CREDIT, _MAX_DEBT = 2, 5  # In right guesses.


class Terms(NamedTuple):
    """What one step offers its drafts."""

    hit_s: float  # What a right guess saves: its sample's share of a step's fixed cost.
    token_s: float
    num_tokens: int
    num_checkpoints: int
    seconds: float  # Of CPU time, for writing them.

    def pays(self, chance: float, num_tokens: int) -> bool:
        """Whether a guess is worth making. If it is right, its tokens would have gone through the model anyway."""
        return chance * self.hit_s > (1 - chance) * num_tokens * self.token_s + GUESS_S


class Account:
    """A sample whose guesses have cost more than they saved is tried the more rarely the greater its debt."""

    def __init__(self, guesser: Guesser) -> None:
        self.guesser = guesser
        self.period = 1  # In steps. It is a power of two, so that samples in debt are tried together.
        self._balance = 0.0

    def book(self, seconds: float, terms: Terms) -> None:
        """Note a saving, or below zero a cost."""
        self._balance = min(_MAX_CREDIT, max(-_MAX_DEBT, self._balance + seconds / terms.hit_s))
        self.period = 1 << max(0, int(-self._balance))
