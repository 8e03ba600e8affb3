"""One engine as a Ray Serve replica, and the messages that reach and leave it."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from ray import serve

from structgen.engine.async_engine import AsyncEngine
from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError
from structgen.host.logs import log_to_stderr
from structgen.host.memory import keep_tidy
from structgen.ray_cluster import keep_replica_on_loopback
from structgen.server.replicas.affinity import NUM_GROUPS

logger = logging.getLogger(__name__)

# Serve's streams have no back-pressure. So the reader confirms each time it has read this many events, and the replica
# sends at most twice as many unconfirmed.
EVENTS_PER_RECEIPT = 64


@dataclass(frozen=True)
class Answer:
    """A call's value or error. Errors are not raised, since Serve would log them and they may quote the prompt."""

    replica: int
    value: Any = None
    error: EngineError | None = None

    def unwrap(self) -> Any:
        """The value, or the error raised."""
        if self.error is not None:
            raise self.error
        return self.value


class Replica:
    """Its process exits when its engine dies, which makes Serve start a new one."""

    async def __init__(self, config: EngineConfig, log_level: int) -> None:  # type: ignore[misc]
        log_to_stderr(log_level)
        keep_replica_on_loopback()
        self._windows: dict[str, asyncio.Semaphore] = {}
        self._watcher: asyncio.Future[None] | None = None
        self._engine: AsyncEngine | None = None
        try:
            self._engine = AsyncEngine(config)
            await self._engine.start()
        except Exception as error:
            raise EngineError(str(error)) from None
        self._watcher = asyncio.ensure_future(self._exit_with(self._engine))
        keep_tidy()

    async def __del__(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
        if self._engine is not None:
            await self._engine.close()

    async def call(self, call: methodcaller) -> Answer:
        """Call the engine. Ray pickles `call`; bare arguments would go by msgpack, which fails on some JSON."""
        try:
            return self._answer(await self._run(call))
        except EngineError as error:
            return await self._failure(error)

    async def stream(self, call: methodcaller, stream_id: str) -> AsyncIterator[Answer]:
        """An empty answer once the request has passed every check, and then its events."""
        window = self._windows[stream_id] = asyncio.Semaphore(2 * EVENTS_PER_RECEIPT)
        try:
            async with contextlib.aclosing(await self._run(call)) as events:
                yield self._answer()
                async for event in events:
                    yield self._answer(event)
                    await window.acquire()
        except EngineError as error:
            yield await self._failure(error)
        finally:
            del self._windows[stream_id]

    async def confirm(self, stream_id: str) -> None:
        """Let a stream go on, if it is this replica's."""
        if window := self._windows.get(stream_id):
            for _ in range(EVENTS_PER_RECEIPT):
                window.release()

    @serve.multiplexed(max_num_models_per_replica=NUM_GROUPS)
    async def _adopt(self, group: str) -> str:
        """Serve takes the group for a model that is loaded here, and sends its requests here from now on."""
        return group

    async def _run(self, call: methodcaller) -> Any:
        if group := serve.get_multiplexed_model_id():
            await self._adopt(group)
        return await call(self._engine)

    def _answer(self, value: Any = None, error: EngineError | None = None) -> Answer:
        return Answer(serve.get_replica_context().rank.rank, value, error)

    async def _failure(self, error: EngineError) -> Answer:
        await asyncio.sleep(0)  # If the engine has died, the exit comes first, and the request is sent elsewhere.
        return self._answer(error=error)

    async def _exit_with(self, engine: AsyncEngine) -> None:
        logger.error("Replacing this replica: %s", await engine.wait_ended())
        os._exit(1)  # The engine's processes end with their pipes.
