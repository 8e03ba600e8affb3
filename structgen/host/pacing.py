"""Long loops on an event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_TURN_S = 0.002


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn for the loop's other work whenever they have taken two milliseconds."""
    turn_ends = time.perf_counter() + _TURN_S
    for item in items:
        if time.perf_counter() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.perf_counter() + _TURN_S
        yield item
