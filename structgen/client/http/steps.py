"""The language between the clients' logic and their I/O.

All logic is written once, as generators ("flows") that yield these steps. `Client` and `AsyncClient` carry each
step out and send back its outcome, or throw the transport's exception into the flow.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

T = TypeVar("T")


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


Step = Send | Read | Pause | Emit
Flow = Generator[Step, Any, T]


def emitting(flow: Flow[Any]) -> Flow[None]:
    """Make a flow's return value its last item."""
    yield Emit((yield from flow))


def advance(flow: Flow[None], outcome: Any) -> Step | None:
    """Give a flow the outcome of its last step, and return its next step, or None at its end."""
    try:
        return flow.throw(outcome) if isinstance(outcome, httpx.RequestError) else flow.send(outcome)
    except StopIteration:
        return None
