"""A server's life: listen, load, serve, and drain or die."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import uvicorn

from structgen.client.files.workers import WORKERS as FILE_WORKERS
from structgen.engine.async_engine import AsyncEngine
from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError
from structgen.host.memory import keep_tidy, map_large_blocks
from structgen.ray_cluster import require_ray
from structgen.server.app import create_app
from structgen.server.backend import Backend
from structgen.server.config import ServerConfig
from structgen.server.connections import bounded_protocol, listen
from structgen.server.extract.workers import SHARED as EXTRACT_WORKER

logger = logging.getLogger(__name__)

_READY = (
    "Ready: %(served_model_name)s on %(device)s in %(dtype)s; context %(context_length)d tokens, KV cache "
    "%(max_total_tokens)d tokens, %(max_running_requests)d requests at once. Serving at %(url)s"
)
_POLL_S = 0.05
_YOUNG_OBJECTS = 20_000  # At Python's 700, one reply's logprobs set off a collection through all requests in flight.
_DEATH_NOTICE_S = 1.0  # How long a dead engine's server still answers, so that callers learn why.
_KEEP_ALIVE_S = 75  # Above clients' and proxies' idle limits, so that none reuses a connection as we close it.
# The event loop gives up the GIL at every write, and would wait 5 ms to get it back from a busy text thread.
_SWITCH_INTERVAL_S = 0.0002


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    """Serve as the whole process until SIGTERM or SIGINT, and drain. Raises ConfigError, ModelError or EngineError."""
    server = Server(_backend(engine_config, config), config)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    map_large_blocks()
    with contextlib.suppress(ValueError, OSError):  # The usual soft limit of 1,024 would cap the connections.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if not engine_config.is_embedding:
        EXTRACT_WORKER.get()  # It starts while the model loads, so the first /extract does not wait for it.
    with asyncio.Runner(loop_factory=uvicorn.Config(app="", log_config=None).get_loop_factory()) as runner:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            runner.get_loop().add_signal_handler(signal_number, server.stop)
        try:
            runner.run(server.run(on_ready=_keep_tidy))
        finally:
            EXTRACT_WORKER.close()
            FILE_WORKERS.close()  # Or the exit would wait for a file that /convert is stuck on.


def _backend(engine_config: EngineConfig, config: ServerConfig) -> Backend:
    if config.dp_size == 1 and config.ray_address is None:
        return AsyncEngine(engine_config)
    require_ray("dp_size" if config.dp_size > 1 else "ray_address")
    from structgen.server.replicas.replica_set import ReplicaSet

    return ReplicaSet(engine_config, config)


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would close the port at once, and /health must answer while we drain.


class Server:
    """Takes the port at once, so that a busy one is an error before the model loads."""

    def __init__(self, backend: Backend, config: ServerConfig) -> None:
        self._backend = backend
        self._socket = listen(config)
        self._config = dataclasses.replace(config, port=self._socket.getsockname()[1])
        self.url = f"http://{f'[{config.host}]' if ':' in config.host else config.host}:{self._config.port}"
        self._app = create_app(backend, self._config)
        self._stopping = asyncio.Event()
        self._drain_s = config.drain_timeout

    def stop(self) -> None:
        """Begin to drain. A second call stops without waiting for the requests in flight."""
        if self._stopping.is_set():
            self._drain_s = 0
        self._stopping.set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until stopped. Raises if the model cannot be loaded or the engine dies."""
        settings = uvicorn.Config(
            self._app,
            http=bounded_protocol(self._config),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
        )
        http = _Uvicorn(settings)
        serving = asyncio.ensure_future(http.serve([self._socket]))
        serving.add_done_callback(lambda _: self.stop())  # If it has failed, its error is raised below.
        try:
            await self._live(on_ready)
        finally:
            await self._backend.close()
            http.should_exit = True
            await serving

    async def _live(self, on_ready: Callable[[], None]) -> None:
        logger.info("Loading the model. %s/health answers 503 until it is ready.", self.url)
        await self._unless_stopped(self._backend.start())
        if self._stopping.is_set():
            return
        logger.info(_READY, {**await self._backend.server_info(), "url": self.url})
        on_ready()
        cause = await self._unless_stopped(self._backend.wait_ended())
        if cause is not None:
            await asyncio.sleep(_DEATH_NOTICE_S)
            raise EngineError(cause)
        await self._drain()

    async def _unless_stopped(self, work: Awaitable[Any]) -> Any:
        task, stopped = asyncio.ensure_future(work), asyncio.ensure_future(self._stopping.wait())
        try:
            await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            stopped.cancel()
            await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def _drain(self) -> None:
        gate, loop = self._app.state.gate, asyncio.get_running_loop()
        gate.draining = True
        start = loop.time()
        logger.info("Stopping. %d requests in flight have %g s to finish.", gate.in_flight, self._drain_s)
        while gate.in_flight and loop.time() - start < self._drain_s:
            await asyncio.sleep(_POLL_S)


def _keep_tidy() -> None:
    gc.set_threshold(_YOUNG_OBJECTS, 1, 1)
    keep_tidy()
