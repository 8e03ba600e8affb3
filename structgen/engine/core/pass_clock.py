"""Tells how long the host may wait for masks without leaving a GPU idle."""

import math
import time

import torch

_WAITING_SHARE = 0.88  # Of a pass. The rest is for sending the masks and launching the sampler.


class PassClock:
    """Expects a CUDA graph to take as long as it did the last time. On a CPU a pass is over when it returns."""

    def __init__(self, device: torch.device) -> None:
        self._timed = device.type == "cuda"
        # Two pairs, so that the last pass can be read once the next is under way.
        self._events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2 * self._timed)]
        self._seconds: dict[int | None, float] = {}
        self._size: int | None = None
        self._deadline = 0.0

    def start(self) -> None:
        if self._timed:
            self._events.reverse()
            self._events[0][0].record()

    def stop(self, graph_size: int | None) -> None:
        """Call once the pass is launched, with None if it replays no graph."""
        if not self._timed:
            return
        launched = time.perf_counter()
        (_, end), (last_start, last_end) = self._events
        end.record()
        if self._size is not None and last_end.query():
            self._seconds[self._size] = last_start.elapsed_time(last_end) / 1e3
        self._size = graph_size
        self._deadline = launched + _WAITING_SHARE * self._seconds.get(graph_size, math.inf)

    def has_time_left(self) -> bool:
        return time.perf_counter() < self._deadline and not self._events[0][1].query()
