"""Running the parts of a document at the same time, within the caller's bound on requests. No I/O."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from structgen.client.errors import InputError
from structgen.client.http.steps import Emit, Ended, Flow, Pause, Receive, Start

T = TypeVar("T")

_POLL_S = 0.05


class Lanes:
    """A bound on the requests in flight. Threads and tasks may share one.

    Each document runs in one lane. Its parts borrow only lanes that no other document is waiting for, so a long or
    stuck one holds up nothing.
    """

    def __init__(self, size: int) -> None:
        if size < 1:
            raise InputError(f"concurrency must be 1 or more, got {size}")
        self.size = self._free = size
        self._expected = 0
        self._lock = threading.Lock()

    def expect(self, documents: int) -> Self:
        """Keep lanes for so many more calls of `holding`."""
        with self._lock:
            self._expected += documents
        return self

    def holding(self, flow: Flow[T]) -> Flow[T]:
        """Run the flow of an expected document in a lane of its own."""
        while not self._take(is_expected=True):
            yield Pause(_POLL_S)
        try:
            return (yield from flow)
        finally:
            self._give_back(1)

    def side_by_side(self, flows: Iterable[Flow[T]], on_end: Callable[[T], None]) -> Flow[None]:
        """From within `holding`, begin flows in order as lanes allow. `on_end` gets their values as they come."""
        waiting, running = deque(flows), 0
        if len(waiting) == 1:
            return on_end((yield from waiting[0]))
        try:
            while waiting or running:
                while waiting and (not running or self._take(is_expected=False)):
                    running += 1
                    yield Start(waiting.popleft())
                match (yield Receive(_POLL_S if waiting and running < self.size else None)):
                    case Emit() as passed_on:
                        yield passed_on
                    case Ended(value):
                        running -= 1
                        self._give_back(min(running, 1))
                        on_end(value)
        finally:
            self._give_back(max(running - 1, 0))

    def _take(self, *, is_expected: bool) -> bool:
        with self._lock:
            if self._free <= (0 if is_expected else self._expected):
                return False
            self._free -= 1
            self._expected -= is_expected
            return True

    def _give_back(self, count: int) -> None:
        with self._lock:
            self._free += count
