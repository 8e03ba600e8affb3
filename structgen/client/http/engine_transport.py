"""An httpx transport that answers from an in-process engine, so that one code path serves both targets."""

from __future__ import annotations

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import httpx

from structgen.client.http.connections import ON_ABANDON

if TYPE_CHECKING:
    from structgen.engine.engine import Engine

_MOST_THREADS = 1024  # Each async request in flight holds one. They are started as needed.


class EngineTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Calls the engine's method of the route's name. Its errors become the replies that a server would send."""

    def __init__(self, engine: Engine) -> None:
        from structgen.engine.errors import EngineError

        self._engine = engine
        self._error_type = EngineError
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "engine-client")

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        body, abort = self._abortable(request)
        if on_abandon := request.extensions.get(ON_ABANDON):
            on_abandon(abort)
        return self._answer(request.url.path, body)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        body, abort = self._abortable(request)
        try:
            return await asyncio.wrap_future(self._threads.submit(self._answer, request.url.path, body))
        except asyncio.CancelledError:
            abort()
            raise

    async def aclose(self) -> None:
        self._threads.shutdown(wait=False)

    def _abortable(self, request: httpx.Request) -> tuple[dict[str, Any], Callable[[], None]]:
        """A request's body, and a function that aborts it."""
        body = json.loads(request.content or "{}")
        rid = body.setdefault("rid", uuid.uuid4().hex) if request.url.path == "/generate" else []

        def abort() -> None:
            for one in [rid] if isinstance(rid, str) else rid:
                self._threads.submit(self._engine.abort, one)

        return body, abort

    def _answer(self, path: str, body: dict[str, Any]) -> httpx.Response:
        try:
            reply = getattr(self._engine, path.lstrip("/"))(**body)
        except self._error_type as error:
            return httpx.Response(error.status, content=json.dumps(error.to_dict()))
        if isinstance(reply, Iterator):
            return httpx.Response(200, stream=_Events(reply, self._error_type, self._threads))
        return httpx.Response(200, content=json.dumps(reply))


class _Events(httpx.SyncByteStream, httpx.AsyncByteStream):
    """The engine's events as server-sent events. Closing them aborts the request."""

    def __init__(self, events: Any, error_type: Any, threads: ThreadPoolExecutor) -> None:
        self._events = events
        self._error_type = error_type
        self._threads = threads

    def __iter__(self) -> Iterator[bytes]:
        try:
            for event in self._events:
                yield f"data: {json.dumps(event)}\n\n".encode()
        except self._error_type as error:
            yield f"data: {json.dumps(error.to_dict())}\n\n".encode()
        yield b"data: [DONE]\n\n"

    async def __aiter__(self) -> AsyncIterator[bytes]:
        lines = iter(self)
        while line := await asyncio.wrap_future(self._threads.submit(next, lines, b"")):
            yield line

    def close(self) -> None:
        self._events.close()

    async def aclose(self) -> None:
        self.close()
