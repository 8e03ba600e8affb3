"""Decides whether the running samples should take turns on a GPU, in two shifts.

A GPU stands idle while one step is committed and the next is planned and drafted. With two shifts that work is done
during the other's pass. In return the weights are read twice for each round of tokens.
"""

from collections.abc import Mapping

_RATE = 1 / 8
_DECIDE_EVERY = 4  # Steps.
_STEP_S = 0.0008  # What a further step takes outside its pass: the head, the draw and the launch.
_MARGIN = 1.15


class Shifts:
    """Compares the two from recent steps. `graph_seconds` has the time of a pass by its tokens, and none on a CPU."""

    def __init__(self, graph_seconds: Mapping[int, float]) -> None:
        self.pay = False
        self._graph_seconds = graph_seconds
        self._tokens = self._host_s = 0.0  # Of a round.
        self._num_steps = 0

    def note(self, num_tokens: int, host_s: float, is_shift: bool) -> None:
        """A step took `host_s` of the kind of work that another's pass can hide."""
        steps = 1 + is_shift
        self._tokens += _RATE * (steps * num_tokens - self._tokens)
        self._host_s += _RATE * (min(steps * host_s, 2 * self._host_s + _STEP_S) - self._host_s)  # Unless it stalled.
        self._num_steps += 1
        if self._num_steps % _DECIDE_EVERY == 0 and self._graph_seconds:
            added_s = max(0.0, 2 * self._pass_s(self._tokens / 2) - self._pass_s(self._tokens)) + _STEP_S
            self.pay = self._host_s > added_s * (1 if self.pay else _MARGIN)

    def _pass_s(self, num_tokens: float) -> float:
        """Between the nearest sizes that were timed. Fewer tokens may take as long, and more are in proportion."""
        timed = self._graph_seconds
        below = max((size for size in timed if size <= num_tokens), default=None)
        above = min((size for size in timed if size > num_tokens), default=None)
        if below is None or above is None:
            size = max(timed) if above is None else above
            return timed[size] * max(1.0, num_tokens / size)
        return timed[below] + (timed[above] - timed[below]) * (num_tokens - below) / (above - below)
