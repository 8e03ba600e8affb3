"""One request in flight: its samples, and the events that its reader has yet to take."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from structgen.engine.errors import EngineError, RequestError
from structgen.engine.inflight.sample import Mark, Sample
from structgen.engine.ipc.messages import Update

__all__ = ["InflightRequest"]

# A reader that is this many events behind gets fewer, longer ones. So a slow reader costs its text and no more.
MAX_BACKLOG = 256


class InflightRequest:
    """Lives on the event loop. Every way in which a sample ends passes through `_finish`."""

    def __init__(self, samples: list[Sample], on_finish: Callable[[Sample, str, bool], None]) -> None:
        """`on_finish(sample, outcome, still_in_core)` is called once for each sample."""
        self.samples = samples
        self.unfinished = len(samples)
        self.error: Exception | None = None
        self.stream_intervals: list[int] | None = None  # One a sample, if the request streams.
        self._preparation: asyncio.Future[None] | None = None
        self.events: deque[tuple[Sample, Mark | None]] = deque()  # No mark: the sample's last event.
        self._unheard = {sample.index for sample in samples}
        self._on_finish = on_finish
        self._changed = asyncio.Event()

    def take(self, sample: Sample, update: Update) -> None:
        """Apply the core's news about one sample."""
        finish = update.finish
        if finish is not None and finish.kind == "error":
            kind = RequestError if finish.status < 500 else EngineError
            param = sample.prepared.item.locate(finish.param) if sample.prepared and finish.param else None
            self.fail(kind(finish.message, param, max(finish.status, 400)))
            return
        if sample.first_token_at is None:
            sample.first_token_at = time.perf_counter()
            self._unheard.discard(sample.index)
        sample.embedding = update.embedding
        reason = sample.output.add(update) if sample.output else finish and {"type": "stop"}
        if reason:
            self._finish(sample, reason, reason["type"], still_in_core=finish is None)
        elif finish is not None:
            self.abort([sample], finish.message or "Aborted")
        elif self.stream_intervals is not None:
            self._mark(sample, self.stream_intervals[sample.index])

    def abort(self, samples: list[Sample], message: str, outcome: str = "abort") -> None:
        """End samples with the text that they have."""
        for sample in samples:
            if sample.finish_reason is None:
                if sample.output:
                    sample.output.close()
                reason = {"type": "abort", "message": message, "status_code": None, "err_type": None}
                self._finish(sample, reason, outcome, still_in_core=True)

    def hang_up(self) -> None:
        """The reader is gone."""
        self.abort(self.samples, "The reader hung up", "disconnect")
        self.events.clear()

    def fail(self, error: Exception) -> None:
        """End the whole request with an error, unless it is over."""
        if self.unfinished:
            self.error = error
            self.abort(self.samples, str(error), "error")

    async def prepare(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the work that comes before the core, unless the request ends first."""
        self._preparation = task = asyncio.ensure_future(work)
        task.add_done_callback(self._prepared)
        await self.wait_for(lambda: self._preparation is None)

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

    def _prepared(self, task: asyncio.Future[None]) -> None:
        self._preparation = None
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.fail(error)
        elif task.cancelled():
            self.abort(self.samples, "Aborted")
        self._changed.set()

    def _mark(self, sample: Sample, interval: int) -> None:
        mark = sample.mark()
        due = mark.tokens >= sample.marked_tokens + (interval if sample.marked_tokens else 1)
        if due and len(self.events) < MAX_BACKLOG:
            sample.marked_tokens = mark.tokens
            self.events.append((sample, mark))
        if self.events:
            self._changed.set()

    def _finish(self, sample: Sample, reason: dict[str, Any], outcome: str, *, still_in_core: bool) -> None:
        sample.finish_reason = reason
        sample.finished_at = time.perf_counter()
        self.unfinished -= 1
        self._unheard.discard(sample.index)
        self.events.append((sample, None))
        self._on_finish(sample, outcome, still_in_core)
        if not self.unfinished and self._preparation is not None:
            self._preparation.cancel()
        self._changed.set()
