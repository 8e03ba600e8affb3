"""Running a server as the whole of a process."""

import asyncio
import contextlib
import gc
import resource
import signal
import sys

import uvicorn

from structgen.engine.async_engine import AsyncEngine
from structgen.engine.config import EngineConfig
from structgen.ray_cluster import require_ray
from structgen.server.backend import Backend
from structgen.server.config import ServerConfig
from structgen.server.lifecycle import Server

# The event loop gives up the GIL at every write, and would wait 5 ms to get it back from a busy text thread.
_SWITCH_INTERVAL_S = 0.0002


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    """Serve until SIGTERM or SIGINT, and then drain. Raises ConfigError, ModelError or EngineError."""
    server = Server(_backend(engine_config, config), config)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    with contextlib.suppress(ValueError, OSError):  # The usual soft limit of 1,024 would cap the connections.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with asyncio.Runner(loop_factory=uvicorn.Config(app="", log_config=None).get_loop_factory()) as runner:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            runner.get_loop().add_signal_handler(signal_number, server.stop)
        # A full collection over transformers' modules would stall every stream for a quarter of a second.
        runner.run(server.run(on_ready=gc.freeze))


def _backend(engine_config: EngineConfig, config: ServerConfig) -> Backend:
    if config.dp_size == 1 and config.ray_address is None:
        return AsyncEngine(engine_config)
    require_ray("dp_size" if config.dp_size > 1 else "ray_address")
    from structgen.server.replicas.replica_set import ReplicaSet

    return ReplicaSet(engine_config, config)
