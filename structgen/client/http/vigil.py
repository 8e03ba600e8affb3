"""Waiting for a reply for as long as its server lives. No I/O."""

import time
from collections.abc import Callable
from contextlib import suppress

import httpx

from structgen.client.errors import UnreachableError
from structgen.client.http.steps import Ended, Flow, Receive, Send, Start, T

VIGIL = "structgen.vigil"  # In a request's extensions: the client is to check on the server until the reply begins.

_CHECKS_IN_A_SILENCE = 20  # How often a server is asked for a sign of life before it is given up.


class Vigil:
    """One call's watch on its server. `health` makes a request for a sign of life, with a timeout."""

    def __init__(self, address: str, health: Callable[[httpx.Timeout], httpx.Request], patience_s: float) -> None:
        self.interval_s = patience_s / _CHECKS_IN_A_SILENCE
        self.has_given_up = False
        self._address = address
        self._health = health
        self._patience_s = patience_s
        self._heard = time.monotonic()

    def note_life(self) -> None:
        self._heard = time.monotonic()

    def check(self) -> Flow[None]:
        """For each interval without news. Raises once the server has been silent for too long."""
        with suppress(httpx.RequestError):
            yield Send(self._health(httpx.Timeout(self.interval_s)))
            self.note_life()
        if time.monotonic() - self._heard > self._patience_s:
            self.has_given_up = True
            silence = f"no answer from {self._address}, nor from its /health, for {self._patience_s:g} s"
            raise UnreachableError(silence) from TimeoutError()

    def beside(self, flow: Flow[T]) -> Flow[T]:
        """Run a flow on a task or thread of its own, and check on the server until it ends."""
        yield Start(flow)
        while not isinstance(message := (yield Receive(self.interval_s)), Ended):
            if message is None:
                yield from self.check()
            else:
                yield message  # An item of a stream, for the caller.
                self.note_life()
        return message.value
