"""HTTP connections, lent one to each call in flight."""

from __future__ import annotations

import selectors
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx

from structgen.client.errors import InputError
from structgen.client.http.steps import Flow
from structgen.client.http.vigil import VIGIL

ON_ABANDON = "structgen.on_abandon"  # In a request's extensions: a transport may pass it a way to abort the request.

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # The default one opens a descriptor.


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

    def supervise(
        self,
        http: httpx.Client,
        request: httpx.Request,
        on_abandon: Callable[[Callable[[], None]], None],
        run: Callable[[Flow[None]], None],
    ) -> None:
        """Have `on_abandon` given a function with which another thread can abort a blocking request.

        If the request has a vigil, its checks are `run` until the reply begins.
        """

        def trace(event: str, info: dict[str, Any]) -> None:
            if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
                self._sockets[http] = info["return_value"].get_extra_info("socket")
            elif event.endswith(".send_request_headers.started"):
                on_abandon(partial(_hang_up, self._sockets[http]))
            elif event.endswith(".receive_response_headers.started") and (vigil := request.extensions.get(VIGIL)):
                vigil.note_life()
                while not _is_readable(self._sockets[http], vigil.interval_s):
                    run(vigil.check())
                    on_abandon(partial(_hang_up, self._sockets[http]))  # The check's own request had taken its place.

        # A caller's transport has one pool for all, so its sockets cannot be told apart.
        request.extensions.update({ON_ABANDON: on_abandon} if "transport" in self._options else {"trace": trace})

    def retire(self) -> list[Any]:
        """Lend no more, and give the httpx clients for the caller to close."""
        self._is_closed = True
        return self._all


def _is_readable(connection: socket.socket, within_s: float) -> bool:
    with suppress(ValueError), _Selector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(within_s))
    return True  # It has been closed, which the read will report.


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # It has been closed already.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # A TLS socket's own method is not safe beside a read.
