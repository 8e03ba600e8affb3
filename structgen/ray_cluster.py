"""Starting or joining Ray, without the calls to outside addresses that it makes by default."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from unittest import mock

import psutil

from structgen.engine.errors import ConfigError, EngineError

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On every system, this makes a node's address loopback. Ray would find one by a socket aimed at a public DNS
    # server. A process that joins a cluster takes the address of the node that it runs on, either way.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A call that came after the shutdown would start a Ray with its defaults.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It prints a stack trace for an ordinary SIGTERM.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process would all but stop the engines.
}
_EXIT_WAIT_S = 5.0


def require_ray(setting: str) -> None:
    """Raise a ConfigError that names what needs Ray, if it is missing."""
    if importlib.util.find_spec("ray") is None:
        remedy = "In structgen's source folder, run: pip install '.[ray]'"
        raise ConfigError(f"{setting}: needs Ray, which is not installed. {remedy}")


@contextlib.contextmanager
def ray_cluster(address: str | None = None) -> Iterator[None]:
    """Join the cluster at `address`, or else run a Ray on loopback, of which no process is left afterwards.

    A local Ray dies with the thread that entered.
    """
    require_ray("ray_cluster")
    import ray
    from ray._private import auto_init_hook, ray_constants

    os.environ.update(_SWITCHES)
    # This process read these when it imported Ray.
    ray_constants.ENABLE_RAY_CLUSTER = auto_init_hook.enable_auto_connect = False
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    if ray.is_initialized():
        raise ConfigError("ray_address: this process is connected to Ray already")
    ours: set[psutil.Process] = set()
    try:
        if address is None:
            _start(ours)
        else:
            _join(address)
        yield
    finally:
        _shut_down(ours)


def gpus_for(device: str | None, tp_size: int) -> int:
    """The GPUs that Ray must reserve for one engine. With no device named, it gets some if the cluster has any."""
    import ray

    if device not in (None, "auto", "cpu", "cuda"):
        raise ConfigError(f"device: must be cpu or cuda where Ray assigns the GPUs, got {device!r}")
    return tp_size if device == "cuda" or (device != "cpu" and ray.cluster_resources().get("GPU")) else 0


def keep_replica_on_loopback() -> None:
    """Call this in a Serve replica's constructor. Serve then opens a gRPC port on all interfaces, on any node."""
    import ray
    from ray.serve._private import replica

    host, add_port = ray.util.get_node_ip_address(), replica.add_port_to_grpc_server
    if host in ("127.0.0.1", "::1"):
        address = "[::1]:0" if ":" in host else f"{host}:0"
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def _start(started: set[psutil.Process]) -> None:
    """Add Ray's processes to `started`, even if it fails."""
    import ray

    before = set(psutil.Process().children())
    with (
        # Even with the dashboard and usage statistics off, the dashboard's process starts and asks the clouds'
        # metadata addresses where it runs. No option prevents that.
        mock.patch("ray._private.node.Node.start_api_server"),
        # The node's agent then loads none of the dashboard's modules, for which a busy machine is too slow.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        try:  # Detecting a TPU would ask a metadata address too.
            ray.init("local", include_dashboard=False, resources={"TPU": 0}, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises plain ones.
            raise EngineError(f"Ray did not start: {error}") from error
        finally:
            started.update(set(psutil.Process().children()) - before)


def _join(address: str) -> None:
    import ray

    if "://" in address:
        raise ConfigError(
            f"ray_address: must be HOST:PORT or auto, on a node of the cluster, since Ray Client cannot stream; "
            f"got {address!r}"
        )
    if address == "local":
        raise ConfigError("ray_address: leave it out to start a local Ray")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"ray_address: cannot join the cluster at {address!r}: {error}") from None


def _shut_down(roots: set[psutil.Process]) -> None:
    """Ray waits neither for its workers nor for their children."""
    import ray

    processes = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += root.children(recursive=True)
    ray.shutdown()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _EXIT_WAIT_S)
