"""The front end's hold on the core: starting it, calling it, and knowing whether it lives."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from structgen.engine.config import EngineConfig
from structgen.engine.errors import UnavailableError
from structgen.engine.ipc.links import CoreLink, News, ProcessLink, ThreadLink, describe_failure
from structgen.engine.ipc.messages import Call, CallResult, Command, CoreInfo, CoreStats, Update
from structgen.host.threads import run_on_own_thread
from structgen.models.errors import ModelError

_HEARTBEAT_S = 1.0
_STATS_WAIT_S = 2.0
_STUCK_SHARE = 0.1  # Of the watchdog's timeout: health checks fail well before the server gives up.


class CoreClient:
    """Lives on the event loop."""

    def __init__(self, config: EngineConfig, *, own_process: bool) -> None:
        self.ending: str | None = None  # Why the core is gone.
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._info: CoreInfo | None = None
        self._updates: asyncio.Queue[list[Update] | None] = asyncio.Queue()
        self._settled = asyncio.Event()
        self._ended = asyncio.Event()
        self._call_ids = map(str, itertools.count())
        self._calls: dict[str, asyncio.Future[Any]] = {}
        self._stats = CoreStats()
        self._heard_at = time.monotonic()
        self._watchdog = asyncio.ensure_future(self._watch()) if own_process else None
        self._link: CoreLink = (ProcessLink if own_process else ThreadLink)(config, self._report)

    def send(self, command: Command) -> None:
        """Never blocks."""
        self._link.send(command)

    async def started(self) -> CoreInfo:
        """Wait for the model to load, or raise a ModelError."""
        await self._settled.wait()
        if self._info is None or self.ending is not None:
            raise ModelError(self.ending)
        return self._info

    async def updates(self) -> AsyncIterator[list[Update]]:
        """The updates of each step, for one reader, until the core ends."""
        while (updates := await self._updates.get()) is not None:
            yield updates

    async def ended(self) -> str:
        """Wait for the core to end, and say why it did."""
        await self._ended.wait()
        return self.ending or ""

    @property
    def stuck(self) -> bool:
        """Whether one step has been running for too long."""
        patience = _HEARTBEAT_S + _STUCK_SHARE * self._config.watchdog_timeout
        return self._watchdog is not None and time.monotonic() - self._heard_at > patience

    async def call(self, action: Any, function: Callable[[Any], Any] | None = None) -> Any:
        """Run an action between two steps."""
        if self.ending is not None:
            raise UnavailableError(self.ending)
        call_id = next(self._call_ids)
        self._calls[call_id] = answer = self._loop.create_future()
        try:
            self.send(Call(call_id, action, function))
            result: CallResult = await answer
        finally:
            del self._calls[call_id]
        if result.error is not None:
            raise result.error
        return result.value

    async def stats(self) -> CoreStats:
        """Fresh figures, or the last ones if the core is in a long step."""
        with contextlib.suppress(TimeoutError, UnavailableError):
            await self._refresh_stats(_STATS_WAIT_S)
        return self._stats

    def give_up(self, cause: str) -> None:
        """End the engine because a part of the front end has failed. The updates that are still unread are dropped."""
        self._end(f"the engine died: {cause}")
        while not self._updates.empty():
            self._updates.get_nowait()
        self._updates.put_nowait(None)

    async def close(self) -> None:
        """Stop the core and wait for it."""
        self._end("the engine is closed")
        await run_on_own_thread(self._link.close)

    def _report(self, news: News) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is left to tell.
            self._loop.call_soon_threadsafe(self._receive, news)

    def _receive(self, news: News) -> None:
        self._heard_at = time.monotonic()
        if isinstance(news, list):
            self._updates.put_nowait([event for event in news if isinstance(event, Update)])
            for event in news:
                if isinstance(event, CallResult):
                    self._answer(event)
        elif isinstance(news, CoreInfo):
            self._info = news
            self._settled.set()
        else:
            self._end(news if self._info is None else f"the engine died: {news}")

    def _answer(self, result: CallResult) -> None:
        answer = self._calls.get(result.id)
        if answer is not None and not answer.done():
            answer.set_result(result)

    def _end(self, cause: str) -> None:
        if self.ending is not None:
            return
        self.ending = cause
        if self._watchdog is not None:
            self._watchdog.cancel()
        for call_id in self._calls:
            self._answer(CallResult(call_id, error=UnavailableError(cause)))
        self._updates.put_nowait(None)
        self._settled.set()
        self._ended.set()

    async def _refresh_stats(self, timeout_s: float) -> None:
        async with asyncio.timeout(timeout_s):
            self._stats = await self.call("stats")

    async def _watch(self) -> None:
        await self._settled.wait()
        timeout = self._config.watchdog_timeout
        try:
            while True:
                await self._refresh_stats(timeout)
                await asyncio.sleep(_HEARTBEAT_S)
        except TimeoutError:
            self._end(f"the engine is stuck: one step took longer than --watchdog-timeout ({timeout:g} s)")
        except Exception as error:
            self._end(f"the engine died: {describe_failure(error)}")
