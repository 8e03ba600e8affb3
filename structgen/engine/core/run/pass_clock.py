"""Times the passes on a GPU, which tells how long a step should wait for its masks."""

import time

import torch

_WAITING_SHARE = 0.88  # Of a pass. The rest is for sending the masks and launching the sampler.
_POLL_S = 0.001
_GRACE_S = 0.015  # For a pass that is over when the masks begin, as a CPU's is.


class PassClock:
    """Expects a CUDA graph to take as long as it did the last time."""

    def __init__(self, device: torch.device) -> None:
        self._timed = device.type == "cuda"
        self.stream = torch.cuda.current_stream(device) if self._timed else None  # Looking it up takes a while.
        # Two pairs, so that the last pass can be read once the next is under way.
        self._events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2 * self._timed)]
        self.graph_seconds: dict[int, float] = {}  # By the graph's number of tokens.
        self.last_seconds = 0.0  # Of the pass before the one that was launched last.
        self._size: int | None = None
        self._launched = 0.0

    def start(self) -> None:
        if self._timed:
            self._events.reverse()
            self._events[0][0].record(self.stream)

    def stop(self, graph_size: int) -> None:
        """Call once the pass is launched, with 0 if it replays no graph."""
        self._launched = time.perf_counter()
        if not self._timed:
            return
        (_, end), (last_start, last_end) = self._events
        end.record(self.stream)
        if self._size is not None and last_end.query():
            self.last_seconds = last_start.elapsed_time(last_end) / 1e3
            if self._size:
                self.graph_seconds[self._size] = self.last_seconds
        self._size = graph_size

    def time_left(self, missing_share: float) -> float:
        """The seconds to wait before asking again, or none, while this share of the rows lacks its mask.

        The pass itself is free time. After it, a wait costs every row, and going on costs the missing ones a pass.
        """
        elapsed = time.perf_counter() - self._launched
        if not self._timed:
            return _GRACE_S - elapsed
        if self._size and (seconds := self.graph_seconds.get(self._size)):
            return (_WAITING_SHARE + missing_share) * seconds - elapsed
        if not self._events[0][1].query():
            return _POLL_S
        return missing_share * _GRACE_S - elapsed
