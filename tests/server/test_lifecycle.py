"""`structgen serve` as a real process: how it starts, stops and dies."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.server.launched import LaunchedServer
from tests.server.live import events_of, wait_until
from tests.server.scripted import slow

FLAGS = ["--max-total-tokens", "4096", "--logit-processors", "script=tests.server.scripted:script"]


@pytest.fixture(scope="module")
def spares(tiny_model_dir):
    """Two servers that load side by side, for two tests to end."""
    with LaunchedServer(tiny_model_dir, *FLAGS) as first, LaunchedServer(tiny_model_dir, *FLAGS) as second:
        yield [first, second]


def assert_gone(processes):
    wait_until(lambda: not any(_is_alive(process) for process in processes))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sigterm_drains_and_leaves_no_child(spares, says):
    server = spares[0].wait_ready()
    children = server.children()
    own = {child.cmdline()[3]: child for child in children if child.ppid() == server.process.pid}
    assert {"structgen.engine.verdict.worker", "structgen.server.extract.worker"} <= own.keys()
    nursery = own["structgen.engine.compile.worker"]
    assert nursery.num_threads() == 1  # Or it could not fork safely.
    assert not any("libtorch" in mapped.path for mapped in nursery.memory_maps())
    assert server.generate(text="a", sampling_params={"regex": "yes|no"})["meta_info"]["valid"]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.generate, **says(" one" * 20, delay=0.1))
        wait_until(lambda: server.state()["running"])
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert "shutting down" in server.refusal(503, text="a")["message"]
        assert reply.result()["text"] == " one" * 20
    assert server.process.wait(60) == 0
    assert len(children) >= 2
    assert_gone(children)
    assert "Traceback" not in server.log()


def test_engine_death_fails_every_caller_and_the_process(spares):
    server = spares[1].wait_ready()
    children = server.children()
    with ThreadPoolExecutor() as pool:
        plain, streamed = (pool.submit(server.http.post, "/generate", json=slow(stream=s)) for s in (False, True))
        wait_until(lambda: server.state()["running"] == 2)
        server.core().kill()
        assert plain.result().status_code == 503
        assert "the engine died" in events_of(streamed.result())[-1]["error"]["message"]
    assert server.http.get("/health").status_code == 503
    assert server.process.wait(60) == 1
    assert "the engine's process was killed" in server.log()
    assert_gone(children)


def test_health_is_503_while_loading_and_the_core_dies_with_its_parent(tiny_model_dir):
    with LaunchedServer(tiny_model_dir) as server:
        assert "still loading" in server.http.get("/health").text
        core = wait_until(server.core)
        server.process.kill()
        assert_gone([core])
