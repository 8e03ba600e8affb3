"""The listening socket, and the limits on connections and headers, which come before any middleware runs."""

import asyncio
import errno
import resource
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from structgen.engine.errors import ConfigError, UnavailableError
from structgen.server.config import ServerConfig
from structgen.server.responses import error_reply

MAX_HEAD_BYTES = 1 << 16
MAX_HEADERS = 256
_MOST_PIPELINED = 16
_SPARE_DESCRIPTORS = 256  # For workers, files and images, or a quarter of all if that is less.
_BACKLOG = 4096


def listen(config: ServerConfig) -> socket.socket:
    """Take the port, or raise a ConfigError. Connections inherit the socket's options."""
    host, port = config.host, config.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port: {port} is already in use on {host}; stop that program or choose another"
            ) from None
        raise ConfigError(f"host: cannot listen on {host}:{port}: {error.strerror or error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Have the kernel drop a client that vanished without closing, or that leaves a finished reply unread.
        seconds = min(max(1, round(config.client_timeout)), 3600)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * seconds)
    return listener


def _most_connections(config: ServerConfig) -> int:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors == resource.RLIM_INFINITY:
        return config.max_connections
    return min(config.max_connections, descriptors - min(_SPARE_DESCRIPTORS, descriptors // 4))


def _overload_bytes(config: ServerConfig) -> bytes:
    limit = f"--max-connections {config.max_connections}, or the system's limit on open files"
    reply = error_reply(UnavailableError(f"too many connections are open ({limit})"), headers={"Connection": "close"})
    lines = [b"HTTP/1.1 503 Service Unavailable", *map(b": ".join, reply.raw_headers), b"", reply.body]
    return b"\r\n".join(lines)


def bounded_protocol(config: ServerConfig) -> type[asyncio.Protocol]:
    """uvicorn's httptools protocol, plus the limits that it lacks: on connections, and on headers and their time.

    A connection too many takes the place of the one that has waited longest for a whole request. So it is itself
    refused only while all the others are being answered.
    """
    timeout_s, most, overload = config.client_timeout, _most_connections(config), _overload_bytes(config)
    admitted: set[Any] = set()
    waiting: dict[Any, None] = {}  # The oldest first.

    class BoundedProtocol(HttpToolsProtocol):
        _head_timer: asyncio.TimerHandle | None = None
        _head_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._begin_head()
            admitted.add(self)
            waiting[self] = None
            if len(admitted) > most:
                next(iter(waiting))._turn_away()

        def connection_lost(self, exc: Exception | None) -> None:
            self._end_head()
            admitted.discard(self)
            waiting.pop(self, None)
            super().connection_lost(exc)

        def on_message_complete(self) -> None:
            if not self.cycle.response_complete:
                waiting.pop(self, None)
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if self in admitted and not self.pipeline:
                waiting[self] = None
            super().on_response_complete()

        def _turn_away(self) -> None:
            admitted.discard(self)
            del waiting[self]
            if self._head_timer is not None or not self.cycle.response_started:
                self.transport.write(overload)
            self.transport.close()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._head_timer is not None:
                self._head_bytes += len(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    self.send_400_response(f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.")

        def on_message_begin(self) -> None:
            if len(self.pipeline) >= _MOST_PIPELINED:
                raise ValueError("too many requests wait on one connection")
            super().on_message_begin()
            self._begin_head()

        def on_header(self, name: bytes, value: bytes) -> None:
            if len(self.headers) >= MAX_HEADERS:
                raise ValueError("too many headers")  # The parser stops, and uvicorn answers 400.
            super().on_header(name, value)

        def on_headers_complete(self) -> None:
            self._end_head()
            super().on_headers_complete()

        def _begin_head(self) -> None:
            self._end_head()
            self._head_timer, self._head_bytes = self.loop.call_later(timeout_s, self.transport.close), 0

        def _end_head(self) -> None:
            if self._head_timer is not None:
                self._head_timer.cancel()
                self._head_timer = None

    return BoundedProtocol
