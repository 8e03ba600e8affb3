"""HTTP connections, lent one to each call in flight."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx

from structgen.client.errors import InputError
from structgen.client.http.direct import ON_ABANDON, RUN, AsyncDirectConnection, DirectConnection
from structgen.client.http.sockets import Readiness, hang_up
from structgen.client.http.steps import Flow
from structgen.client.http.vigil import VIGIL


class Connections:
    """Keeps a direct connection, or else an httpx client, for each concurrent call.

    One shared client would do, but its pool looks at every connection several times a request, so that a request
    costs more CPU the more there are in flight.
    """

    def __init__(self, http_type: type[httpx.Client | httpx.AsyncClient], transport: Any, *, is_direct: bool) -> None:
        self._new: Callable[[], Any]
        if is_direct:
            self._new = DirectConnection if http_type is httpx.Client else AsyncDirectConnection
        elif transport:
            self._new = partial(http_type, transport=transport)
        else:
            self._new = partial(http_type, verify=httpx.create_ssl_context())
        # A caller's transport has one pool for all, so its sockets cannot be told apart.
        self._is_traced = not (is_direct or transport)
        self._all: list[Any] = []
        self._idle: list[Any] = []
        self._sockets: dict[httpx.Client, socket.socket] = {}
        self._is_closed = False

    @contextmanager
    def borrow(self) -> Iterator[Any]:
        """One that nothing else is using. Safe among threads."""
        if self._is_closed:
            raise InputError("the client is closed")
        try:
            http = self._idle.pop()
        except IndexError:
            http = self._new()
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
        if not self._is_traced:
            return request.extensions.update({ON_ABANDON: on_abandon, RUN: run})

        def trace(event: str, info: dict[str, Any]) -> None:
            if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
                self._sockets[http] = info["return_value"].get_extra_info("socket")
            elif event.endswith(".send_request_headers.started"):
                on_abandon(partial(hang_up, self._sockets[http]))
            elif event.endswith(".receive_response_headers.started") and (vigil := request.extensions.get(VIGIL)):
                vigil.note_life()
                while not Readiness(self._sockets[http]).wait(vigil.interval_s):
                    run(vigil.check())
                    on_abandon(partial(hang_up, self._sockets[http]))  # The check's own request had taken its place.

        request.extensions["trace"] = trace

    def retire(self) -> list[Any]:
        """Lend no more, and give them all for the caller to close."""
        self._is_closed = True
        return self._all
