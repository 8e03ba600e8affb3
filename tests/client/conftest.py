"""The command against a fake server, and both clients behind one blocking face so that each test runs on the two."""

import asyncio
import inspect
import shutil

import pytest

from structgen import AsyncClient, Client
from structgen.client.http import protocol
from tests.client.command import Command
from tests.client.fake_server import FakeServer


class Blocking:
    """An AsyncClient whose methods block."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return self._runner.run(result) if inspect.iscoroutine(result) else self._iterate(result)

        return call

    def _iterate(self, items):
        async def wait_for(awaitable):
            return await awaitable

        try:
            while (item := self._runner.run(wait_for(anext(items, None)))) is not None:
                yield item
        finally:
            self._runner.run(wait_for(items.aclose()))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes a client of a FakeServer, a URL or an engine."""
    clients = []

    def make(target, **options):
        if hasattr(target, "transport"):
            target, options = "http://fake", {"transport": target.transport, **options}
        is_sync = request.param == "sync"
        clients.append(Client(target, **options) if is_sync else Blocking(AsyncClient(target, **options), runner))
        return clients[-1]

    with asyncio.Runner() as runner:
        yield make
        for client in clients:
            client.close()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(protocol, "_FIRST_BACKOFF_S", 0.001)
    monkeypatch.delenv("STRUCTGEN_API_KEY", raising=False)


@pytest.fixture
def server():
    return FakeServer()


@pytest.fixture
def command(server, tmp_path):
    with server.serving() as url:
        yield Command(tmp_path, url)


@pytest.fixture(scope="module")
def browser():
    """Chromium, for one module: while Playwright runs, no test can start an event loop in this thread."""
    sync_api = pytest.importorskip("playwright.sync_api", reason="the browser tests need the playwright package")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("the browser tests need Chromium on the PATH")
    sync_api.expect.set_options(timeout=60_000)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
