"""One request in flight: its samples, and the events that its reader has yet to take."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from structgen.engine.inflight.sample import Mark, Sample

T = TypeVar("T")

# A reader that is this many events behind gets fewer, longer ones. So a slow reader costs its text and no more.
MAX_BACKLOG = 256


class InflightRequest:
    """Lives on the event loop. The registry writes to it, and the request's own task waits on it."""

    def __init__(self, samples: list[Sample], names: list[str]) -> None:
        self.samples = samples
        self.names = names  # The ids that /abort_request knows it by: any that others derive from, then the samples'.
        self.unfinished = len(samples)
        self.error: Exception | None = None
        self.stream_intervals: list[int] | None = None  # One a sample, if the request streams.
        self.events: deque[tuple[Sample, Mark | None]] = deque()  # No mark: the sample's last event.
        self._unheard = {sample.index for sample in samples}
        self._changed = asyncio.Event()
        self._ended: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def note_progress(self, sample: Sample) -> None:
        """A sample has news and goes on. Queue a stream event if one is due."""
        self._unheard.discard(sample.index)
        if self.stream_intervals is None:
            return
        mark, interval = sample.mark(), self.stream_intervals[sample.index]
        due = mark.tokens >= sample.marked_tokens + (interval if sample.marked_tokens else 1)
        if due and len(self.events) < MAX_BACKLOG:
            sample.marked_tokens = mark.tokens
            self.events.append((sample, mark))
        if self.events:
            self._changed.set()

    def named(self, name: str) -> list[Sample]:
        """The sample of this id, or all those whose ids were derived from it."""
        place, num_parents = self.names.index(name), len(self.names) - len(self.samples)
        if place >= num_parents:
            return [self.samples[place - num_parents]]
        share = len(self.samples) // num_parents
        return self.samples[place * share : (place + 1) * share]

    def note_end(self, samples: list[Sample]) -> None:
        self.unfinished -= len(samples)
        self._unheard.difference_update(sample.index for sample in samples)
        self.events.extend((sample, None) for sample in samples)
        self._changed.set()
        if not self.unfinished:
            self._ended.set_result(None)

    async def unless_ended(self, work: Coroutine[Any, Any, T]) -> T | None:
        """The result of some work, or None if the request is aborted or fails first, which cancels the work."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self._ended], return_when=asyncio.FIRST_COMPLETED)
            return task.result() if task.done() and not task.cancelled() else None
        finally:
            task.cancel()

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Return once the condition holds, or raise the request's error."""
        while self.error is None and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self.error is not None:
            raise self.error

    def each_prompt_started(self, n: int) -> bool:
        """Whether the core has accepted the first of each prompt's `n` samples."""
        return self._unheard.isdisjoint(range(0, len(self.samples), n))
