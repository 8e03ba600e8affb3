"""Real servers on a loopback port, for any area's tests.

@pytest.fixture(scope="module")
def server(tiny_model_dir):
    with live_server(tiny_model_dir, api_key="k") as server:
        yield server
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import json
import socket
import threading
import time

import httpx

from structgen.engine.async_engine import AsyncEngine
from structgen.engine.config import EngineConfig, configure
from structgen.server.config import ServerConfig
from structgen.server.lifecycle import Server
from tests.server.scripted import PROCESSORS

SMALL = {"max_total_tokens": 16384, "max_running_requests": 16, "compile_workers": 1, "compile_timeout": 60}


def wait_until(condition, timeout_s=60):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def events_of(response):
    """The JSON events of a stream, which must end with [DONE]."""
    *events, done = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


class LiveServer:
    """A server's `url`, and `http`, an httpx client that knows the URL and the key."""

    def __init__(self, url, api_key=None):
        self.url = url
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)

    def generate(self, **body):
        response = self.http.post("/generate", json=body)
        assert response.status_code == 200, response.text
        return events_of(response) if body.get("stream") else response.json()

    def refusal(self, status=400, path="/generate", **body):
        """The error object of a request that must fail."""
        response = self.http.post(path, json=body)
        assert response.status_code == response.json()["error"]["code"] == status, response.text
        return response.json()["error"]

    def open_request(self, body, path="/generate", length=None):
        """A socket on which a request has been sent and nothing has been read. Closing it hangs up."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        key = self.http.headers.get("Authorization", "")
        head = (
            f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: {key}\r\nContent-Length: {length or len(data)}\r\n\r\n"
        )
        connection.sendall(head.encode() + data)
        return connection

    def state(self):
        return self.http.get("/server_info").json()["internal_states"][0]

    def wait_idle(self):
        wait_until(lambda: not any(map(self.state().get, ("in_flight", "running", "waiting", "used_pages"))))

    def metric(self, name):
        """The value of one line of /metrics, named with its labels but without the prefix."""
        lines = dict(line.rsplit(" ", 1) for line in self.http.get("/metrics").text.splitlines())
        return float(lines.get(f"structgen:{name}", 0))


@contextlib.contextmanager
def live_server(model, *, backend=None, **flags):
    """Serve a model from threads of this process, which takes a second where a new process takes ten.

    `flags` are the launch flags of engine and server. The processors of `tests.server.scripted` are registered.
    """
    server_flags = {f.name: flags.pop(f.name) for f in dataclasses.fields(ServerConfig) if f.name in flags}
    config = configure(ServerConfig, {"port": 0, "drain_timeout": 0, **server_flags})
    settings = {"model_path": model, "logit_processors": PROCESSORS, **SMALL, **flags}
    server = Server(backend or AsyncEngine(configure(EngineConfig, settings), own_process=False), config)
    ready = concurrent.futures.Future()

    async def run():
        try:
            await server.run(on_ready=lambda: ready.set_result(asyncio.get_running_loop()))
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=(run(),), daemon=True)
    thread.start()
    loop = ready.result()
    live = LiveServer(server.url, config.api_key)
    try:
        yield live
    finally:
        live.http.close()
        if thread.is_alive():
            loop.call_soon_threadsafe(server.stop)
        thread.join()
