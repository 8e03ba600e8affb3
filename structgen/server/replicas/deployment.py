"""The replicas' life on Ray: starting it, deploying them, watching them, and clearing up."""

import asyncio
import contextlib
import logging
import os
import socket
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from structgen.engine.config import EngineConfig
from structgen.engine.errors import ConfigError, EngineError
from structgen.host.cores import usable_cores
from structgen.ray_cluster import gpus_for, ray_cluster
from structgen.server.config import ServerConfig
from structgen.server.replicas.replica import Replica

logger = logging.getLogger(__name__)

T = TypeVar("T")

_START_POLL_S = 1.0
_WATCH_POLL_S = 10.0
# Each engine has a queue and a limit of its own. A second limit in Serve would make aborts and probes wait too.
_NO_LIMIT = 1_000_000
_LEAST_QUEUE = 1024  # Even with --max-queued-requests 0, every request must pass through Serve's queue.
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


class Deployment:
    """One Serve application."""

    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        self._engine_config = engine_config
        self._config = config
        # Named for its address, so that a restart replaces the replicas that a killed server left on a cluster.
        self._name = f"structgen-{socket.gethostname()}-{config.host}-{config.port or uuid.uuid4().hex[:8]}"
        self._thread = ThreadPoolExecutor(1, "structgen-ray")  # A local Ray dies with the thread that started it.
        self._cleanup = contextlib.ExitStack()
        self.address: str | None = None

    async def start(self) -> Any:
        """A handle on the replicas, once all have loaded the model. Raises ConfigError or EngineError."""
        handle = await self._run(self._deploy)
        while (status := await self._run(self._status)).status != "RUNNING":
            if status.status == "DEPLOY_FAILED":
                report = "".join(one.message for one in status.deployments.values()) or status.message
                raise EngineError(report.rpartition(f"{EngineError.__name__}: ")[2].strip())
            await asyncio.sleep(_START_POLL_S)
        return handle

    async def wait_ended(self) -> str:
        """Wait until nothing is left that would replace a replica, and say why."""
        try:
            while True:
                await asyncio.sleep(_WATCH_POLL_S)
                await self._run(self._status)
        except EngineError as error:
            return str(error)

    async def close(self) -> None:
        """Remove the replicas, and Ray too if it is ours."""
        await self._run(self._cleanup.close)
        self._thread.shutdown()

    async def _run(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(function))
        except (RayError, RayServeException) as error:
            raise EngineError(f"Ray failed: {error}") from error

    def _deploy(self) -> Any:
        config, is_local = self._config, self._config.ray_address is None
        if is_local:
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // config.dp_size)))
        self._cleanup.enter_context(ray_cluster(config.ray_address))
        self.address = ray.get_runtime_context().gcs_address
        resources = self._resources(is_local)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        if not is_local:
            serve.delete(self._name)
            self._cleanup.callback(serve.delete, self._name)
        replicas = serve.deployment(
            Replica,
            num_replicas=config.dp_size,
            ray_actor_options=resources,
            max_ongoing_requests=_NO_LIMIT,
            max_queued_requests=max(self._engine_config.max_queued_requests, _LEAST_QUEUE),
            max_constructor_retry_count=1,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=10,
            logging_config=_QUIET,
        ).bind(self._engine_config, logger.getEffectiveLevel())
        target = serve.RunTarget(replicas, name=self._name, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        self._cleanup.callback(handle.shutdown)
        return handle

    def _resources(self, is_local: bool) -> dict[str, int]:
        """What one replica reserves. Ray gives it a thread for each CPU, unless the node sets OMP_NUM_THREADS."""
        count, gpus = self._config.dp_size, gpus_for(self._engine_config.device, self._engine_config.tp_size)
        threads = os.environ.get("OMP_NUM_THREADS", "")
        cpus = 0 if is_local else int(threads) if threads.isdecimal() else 1
        free = ray.cluster_resources() if is_local else ray.available_resources()
        for kind, each in (("GPU", gpus), ("CPU", cpus)):
            if count * each > free.get(kind, 0):
                lack = f"{count} replicas need {count * each} {kind}s, but Ray has {free.get(kind, 0):g} free"
                if is_local:
                    raise ConfigError(f"dp_size: {lack}")
                logger.warning("%s. Waiting for the cluster to find more.", lack)
        return {"num_cpus": cpus, "num_gpus": gpus}

    def _status(self) -> Any:
        status = serve.status().applications.get(self._name)
        if status is None:
            raise EngineError(f"the Serve application {self._name} is gone")
        return status
