"""HTTP connections, lent one to each call in flight."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from structgen.client.errors import InputError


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

    def retire(self) -> list[Any]:
        """Lend no more, and give the httpx clients for the caller to close."""
        self._is_closed = True
        return self._all
