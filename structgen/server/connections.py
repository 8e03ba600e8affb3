"""The listening socket, and the limits on a request's headers, which arrive before any middleware runs."""

import asyncio
import errno
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from structgen.engine.errors import ConfigError
from structgen.server.config import ServerConfig

MAX_HEAD_BYTES = 1 << 20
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


def bounded_protocol(timeout_s: float) -> type[asyncio.Protocol]:
    """uvicorn's httptools protocol, plus the limits that it lacks: on the headers' size and their time to arrive."""

    class BoundedProtocol(HttpToolsProtocol):
        _head_timer: asyncio.TimerHandle | None = None
        _head_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._begin_head()

        def connection_lost(self, exc: Exception | None) -> None:
            self._end_head()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._head_timer is not None:
                self._head_bytes += len(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    self.send_400_response(f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._begin_head()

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
