"""A connection straight to a server that speaks plain HTTP, for a fraction of the CPU that httpx's own takes.

Each stands in for an httpx client with one call at a time: it takes httpx's requests, and gives its responses and
errors. TLS, proxies and passwords are left to httpx.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from urllib.request import getproxies

import httpx

from structgen.client.http.framing import ReplyReader, request_bytes
from structgen.client.http.sockets import Readiness, hang_up
from structgen.client.http.vigil import VIGIL

# In a request's extensions:
ON_ABANDON = "structgen.on_abandon"  # A transport may pass it a way to abort the request.
RUN = "structgen.run"  # Runs a flow to its end, as the checks of the request's vigil need.

_LONGEST_IDLE_S = 5.0  # As in httpx. A server may be about to close a connection that has been idle for longer.
_READ_BYTES = 1 << 16


def is_direct(server: httpx.URL) -> bool:
    """Whether the way to a server needs nothing of what is left to httpx."""
    proxies = getproxies()
    is_exempt = not {server.host, "*"}.isdisjoint(map(str.strip, proxies.get("no", "").split(",")))
    has_proxy = bool(proxies.get("http") or proxies.get("all")) and not is_exempt
    return server.scheme == "http" and not server.userinfo and not has_proxy


class _Connection:
    """What is known of the socket, if there is one. It is opened by the first call that finds none fit for use."""

    def __init__(self) -> None:
        self._reply = ReplyReader()
        self._readiness: Readiness | None = None
        self._idle_since: float | None = 0.0  # None during a call.
        self._is_retired = False

    def _is_reusable(self) -> bool:
        is_fresh = self._idle_since is not None and time.monotonic() - self._idle_since < _LONGEST_IDLE_S
        return is_fresh and self._readiness is not None and not self._readiness.wait(0)

    def release(self) -> None:
        """End a call. Unless its reply has all come, the socket is closed, which aborts the request."""
        self._idle_since = time.monotonic()
        if self._is_retired or not self._reply.keeps_connection:
            self._drop()

    def _drop(self) -> None:
        raise NotImplementedError


class DirectConnection(_Connection):
    """For `Client`. Its socket does not block, since each change of a timeout would be a system call."""

    _socket: socket.socket | None = None

    def send(self, request: httpx.Request, *, stream: bool = True) -> httpx.Response:
        """The response, with its body unread."""
        timeouts, on_abandon = request.extensions["timeout"], request.extensions[ON_ABANDON]
        if not self._is_reusable():
            self._connect(request.url, timeouts["connect"])
        self._idle_since = None
        connection, readiness = self._socket, self._readiness
        if connection is None or readiness is None:  # Another thread has just closed the client.
            raise httpx.ConnectError("the connection has been closed")
        abort = partial(hang_up, connection)
        self._reply.begin()
        try:
            on_abandon(abort)
            self._write(connection, request_bytes(request), timeouts["write"])
            if vigil := request.extensions.get(VIGIL):
                vigil.note_life()
                while not readiness.wait(vigil.interval_s):
                    request.extensions[RUN](vigil.check())
                    on_abandon(abort)  # The check's own request had taken its place.
                self._receive()
            while not self._reply.status:
                self._read(timeouts["read"])
        except BaseException:
            self.release()
            raise
        return httpx.Response(self._reply.status, headers=self._reply.headers, stream=_Body(self, timeouts["read"]))

    def body(self, timeout_s: float | None) -> Iterator[bytes]:
        while True:
            if data := self._reply.take():
                yield data
            if self._reply.has_ended:
                return
            self._read(timeout_s)

    def close(self) -> None:
        """A call in flight fails, and its own thread closes the socket."""
        self._is_retired = True
        if self._idle_since is not None:
            self._drop()
        elif connection := self._socket:
            hang_up(connection)

    def _connect(self, url: httpx.URL, timeout_s: float | None) -> None:
        self._drop()
        try:
            self._socket = socket.create_connection((url.raw_host.decode(), url.port or 80), timeout_s)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setblocking(False)
        except (OSError, UnicodeError) as error:
            kind = httpx.ConnectTimeout if isinstance(error, TimeoutError) else httpx.ConnectError
            raise kind(str(error)) from error
        self._reply, self._readiness = ReplyReader(), Readiness(self._socket)

    @staticmethod
    def _write(connection: socket.socket, data: bytes, timeout_s: float | None) -> None:
        try:
            sent = 0
            with suppress(BlockingIOError):
                sent = connection.send(data)
            if sent < len(data):
                connection.settimeout(timeout_s)
                while sent < len(data):
                    sent += connection.send(memoryview(data)[sent:])
                connection.setblocking(False)
        except TimeoutError as error:
            raise httpx.WriteTimeout(str(error)) from error
        except OSError:
            pass  # A server that refuses a body may close before it has all of it. Its reply can still be read.

    def _read(self, timeout_s: float | None) -> None:
        if self._readiness and not self._readiness.wait(timeout_s):
            raise httpx.ReadTimeout("timed out")
        self._receive()

    def _receive(self) -> None:
        if self._socket is None:
            raise httpx.ReadError("the connection has been closed")
        try:
            self._reply.feed(self._socket.recv(_READ_BYTES))
        except BlockingIOError:
            pass
        except OSError as error:
            raise httpx.ReadError(str(error)) from error

    def _drop(self) -> None:
        connection, self._socket, self._readiness = self._socket, None, None
        if connection:
            connection.close()


class AsyncDirectConnection(_Connection):
    """For `AsyncClient`."""

    _loop: asyncio.AbstractEventLoop | None = None
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter | None = None

    async def send(self, request: httpx.Request, *, stream: bool = True) -> httpx.Response:
        """The response, with its body unread."""
        timeouts = request.extensions["timeout"]
        is_open = self._writer is not None and not self._writer.is_closing()
        if not (is_open and self._loop is asyncio.get_running_loop() and self._is_reusable()):
            await self._connect(request.url, timeouts["connect"])
        assert self._writer is not None
        self._idle_since = None
        self._reply.begin()
        try:
            self._writer.write(request_bytes(request))  # The loop sends the rest while the reply is waited for.
            if vigil := request.extensions.get(VIGIL):
                vigil.note_life()
                while not await self._receive(vigil.interval_s):
                    await request.extensions[RUN](vigil.check())
            while not self._reply.status:
                await self._read(timeouts["read"])
        except BaseException:
            self.release()
            raise
        body = _AsyncBody(self, timeouts["read"])
        return httpx.Response(self._reply.status, headers=self._reply.headers, stream=body)

    async def body(self, timeout_s: float | None) -> AsyncIterator[bytes]:
        while True:
            if data := self._reply.take():
                yield data
            if self._reply.has_ended:
                return
            await self._read(timeout_s)

    async def aclose(self) -> None:
        """A call in flight fails."""
        self._is_retired = True
        self._drop()
        await asyncio.sleep(0)  # The loop closes the socket in its next turn.

    async def _connect(self, url: httpx.URL, timeout_s: float | None) -> None:
        self._drop()
        try:
            async with asyncio.timeout(timeout_s):
                self._reader, self._writer = await asyncio.open_connection(url.raw_host.decode(), url.port or 80)
        except (OSError, UnicodeError) as error:
            kind = httpx.ConnectTimeout if isinstance(error, TimeoutError) else httpx.ConnectError
            raise kind(str(error)) from error
        self._loop = asyncio.get_running_loop()
        self._reply, self._readiness = ReplyReader(), Readiness(self._writer.get_extra_info("socket"))

    async def _read(self, timeout_s: float | None) -> None:
        if not await self._receive(timeout_s):
            raise httpx.ReadTimeout("timed out")

    async def _receive(self, within_s: float | None) -> bool:
        """Whether anything came in time."""
        try:
            async with asyncio.timeout(within_s) as limit:
                data = await self._reader.read(_READ_BYTES)
        except OSError as error:
            if limit.expired():
                return False
            raise httpx.ReadError(str(error)) from error
        self._reply.feed(data)
        return True

    def _drop(self) -> None:
        writer, self._writer, self._readiness = self._writer, None, None
        if writer:
            with suppress(RuntimeError):  # Its loop has been closed.
                writer.transport.abort()


class _Body(httpx.SyncByteStream):
    def __init__(self, connection: DirectConnection, timeout_s: float | None) -> None:
        self._connection, self._timeout_s = connection, timeout_s

    def __iter__(self) -> Iterator[bytes]:
        return self._connection.body(self._timeout_s)

    def close(self) -> None:
        self._connection.release()


class _AsyncBody(httpx.AsyncByteStream):
    def __init__(self, connection: AsyncDirectConnection, timeout_s: float | None) -> None:
        self._connection, self._timeout_s = connection, timeout_s

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._connection.body(self._timeout_s)

    async def aclose(self) -> None:
        self._connection.release()
