"""HTTP connections, lent one to each call in flight."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx

from structgen.client.errors import InputError

ON_ABANDON = "structgen.on_abandon"  # In a request's extensions: a transport may pass it a way to abort the request.


class Connections:
    """Keeps an httpx client for each concurrent call.

    One shared client would do, but its pool looks at every connection several times a request, so that a request
    costs more CPU the more there are in flight.
    """

    def __init__(self, http_type: type[httpx.Client | httpx.AsyncClient], transport: Any) -> None:
        self._http_type = http_type
        self._options = {"transport": transport} if transport else {"verify": httpx.create_ssl_context()}
        self._all: list[Any] = []
        self._idle: list[Any] = []
        self._sockets: dict[httpx.Client, socket.socket] = {}
        self._is_closed = False

    @contextmanager
    def borrow(self) -> Iterator[Any]:
        """An httpx client that nothing else is using. Safe among threads."""
        if self._is_closed:
            raise InputError("the client is closed")
        try:
            http = self._idle.pop()
        except IndexError:
            http = self._http_type(**self._options)
            self._all.append(http)
        try:
            yield http
        finally:
            self._idle.append(http)

    def make_abortable(
        self, http: httpx.Client, request: httpx.Request, on_abandon: Callable[[Callable[[], None]], None]
    ) -> None:
        """Have `on_abandon` given a function with which another thread can abort a blocking request."""

        def trace(event: str, info: dict[str, Any]) -> None:
            if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
                self._sockets[http] = info["return_value"].get_extra_info("socket")
            elif event.endswith(".send_request_headers.started"):
                on_abandon(partial(_hang_up, self._sockets[http]))

        # A caller's transport has one pool for all, so its sockets cannot be told apart.
        request.extensions.update({ON_ABANDON: on_abandon} if "transport" in self._options else {"trace": trace})

    def retire(self) -> list[Any]:
        """Lend no more, and give the httpx clients for the caller to close."""
        self._is_closed = True
        return self._all


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # It has been closed already.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # A TLS socket's own method is not safe beside a read.
