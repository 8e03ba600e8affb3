"""The language between the clients' logic and their I/O.

All logic is written once, as generators ("flows") that yield these steps. `Client` and `AsyncClient` carry each
step out and send back its outcome, or throw the transport's exception into the flow.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

T = TypeVar("T")

MOST_UNREAD = 4  # Messages that wait for `Receive`. Beyond them, a slow reader slows the flows that it started.
_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.05


@dataclass(frozen=True, slots=True)
class Send:
    """Close the last response and send a request. The outcome is the response, with its body unread."""

    request: httpx.Request


@dataclass(frozen=True, slots=True)
class Read:
    """The outcome is the next bytes of the response, or None at its end."""


@dataclass(frozen=True, slots=True)
class Pause:
    """Wait."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Emit:
    """Hand an item to the caller."""

    item: Any


@dataclass(frozen=True, slots=True)
class Start:
    """Close the last response, and run another flow beside this one. It is abandoned when this one ends."""

    flow: Flow[Any]


@dataclass(frozen=True, slots=True)
class Receive:
    """Close the last response. The outcome is the next `Emit` or `Ended` of a started flow, or None after `seconds`.

    If one of them raises, the others are abandoned and its error is raised here.
    """

    seconds: float | None


@dataclass(slots=True)
class Ended:
    """A started flow has returned, and given up its connection."""

    value: Any = None

    def awaiting(self, flow: Flow[Any]) -> Flow[None]:
        self.value = yield from flow


Step = Send | Read | Pause | Emit | Start | Receive
Flow = Generator[Step, Any, T]


def emitting(flow: Flow[Any]) -> Flow[None]:
    """Make a flow's return value its last item."""
    yield Emit((yield from flow))


def on_a_thread(work: Callable[[], T]) -> Flow[T]:
    """Make a call that blocks. If the flow is abandoned, nothing waits for it, not even the program's exit."""
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    pause_s = _FIRST_POLL_S
    while not outcome.done():
        yield Pause(pause_s := min(1.5 * pause_s, _LONGEST_POLL_S))
    return outcome.result()


def advance(flow: Flow[None], outcome: Any) -> Step | None:
    """Give a flow the outcome of its last step, and return its next step, or None at its end."""
    try:
        return flow.throw(outcome) if isinstance(outcome, BaseException) else flow.send(outcome)
    except StopIteration:
        return None
