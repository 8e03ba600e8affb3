"""Decides whether the running samples should take turns on a GPU, in two shifts.

A GPU stands idle while one step is committed and the next is planned and drafted. With two shifts that work is done
during the other's pass. In return the weights are read twice for each round of tokens.
"""

from collections.abc import Mapping
from typing import NamedTuple

_RATE = 1 / 8
_DECIDE_EVERY = 4  # Steps.
# What a further step takes the device outside its pass, for the head and the draw, and what it takes the host.
_DEVICE_STEP_S, _HOST_STEP_S = 0.0006, 0.0015
_DRAFT_GAIN = 0.18  # Drafts that the device need not wait for are longer, and save about this share of the rounds.
_MARGIN = 1.03


class Load(NamedTuple):
    """What a step took."""

    tokens: float = 0.0
    between_s: float = 0.0  # The host's work on the plan and the commit.
    during_s: float = 0.0  # Its other work, such as on masks, which the step's own pass can hide.
    drafts: float = 0.0  # 1 if it had some.


class Shifts:
    """Compares the two from recent steps. `graph_seconds` has the time of a pass by its tokens, and none on a CPU."""

    def __init__(self, graph_seconds: Mapping[int, float]) -> None:
        self.pay = False
        self._graph_seconds = graph_seconds
        self._round = Load()  # A recent mean.
        self._num_steps = 0

    def note(self, load: Load, is_shift: bool) -> None:
        steps, (tokens, between_s, during_s, drafts) = 1 + is_shift, self._round
        self._round = Load(
            tokens + _RATE * (steps * load.tokens - tokens),
            _steadied(between_s, steps * load.between_s),
            _steadied(during_s, steps * load.during_s),
            drafts + _RATE * (load.drafts - drafts),
        )
        self._num_steps += 1
        if self._num_steps % _DECIDE_EVERY == 0 and self._graph_seconds:
            self._decide(*self._round)

    def _decide(self, tokens: float, between_s: float, during_s: float, drafts: float) -> None:
        together_s = max(self._pass_s(tokens), during_s) + _DEVICE_STEP_S + between_s
        device_s = 2 * (self._pass_s(tokens / 2) + _DEVICE_STEP_S) * (1 - _DRAFT_GAIN * drafts)
        in_shifts_s = max(device_s, between_s + during_s + _HOST_STEP_S)
        self.pay = together_s > in_shifts_s * (1 if self.pay else _MARGIN)

    def _pass_s(self, num_tokens: float) -> float:
        """Between the nearest sizes that were timed. Fewer tokens may take as long, and more are in proportion."""
        timed = self._graph_seconds
        below = max((size for size in timed if size <= num_tokens), default=None)
        above = min((size for size in timed if size > num_tokens), default=None)
        if below is None or above is None:
            size = max(timed) if above is None else above
            return timed[size] * max(1.0, num_tokens / size)
        return timed[below] + (timed[above] - timed[below]) * (num_tokens - below) / (above - below)


def _steadied(mean_s: float, seconds: float) -> float:
    """The mean with one more time in it. A stall says nothing of the next step."""
    return mean_s + _RATE * (min(seconds, 2 * mean_s + _HOST_STEP_S) - mean_s)
