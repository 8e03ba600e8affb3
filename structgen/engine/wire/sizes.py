"""How much work a request's data makes, found without going through more of it than the answer needs."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from structgen.host.threads import run_aside

T = TypeVar("T")

_LARGE = 100_000  # Data of this weight takes a few milliseconds to validate, split or write as text.
_VALUE_WEIGHT = 32
_SEQUENCES = (list, tuple)


def outweighs(data: Any, most: int, value_weight: int = 1) -> bool:
    """Whether data weighs more than `most`. A character weighs 1, and a member of a list or object `value_weight`."""
    pending = [data]
    for value in pending:
        if most < 0:
            break
        if isinstance(value, str):
            most -= len(value)
        elif value is None:
            continue
        elif isinstance(value, dict):
            if (most := most - value_weight * len(value)) >= 0:
                pending += value
                pending += value.values()
        elif isinstance(value, _SEQUENCES):
            if (most := most - value_weight * len(value)) >= 0:
                pending += value
        elif isinstance(value, int):
            most -= value.bit_length() ** 2 >> 12  # The time to write its digits is quadratic.
        elif isinstance(value, BaseModel):
            pending += (value.__dict__, value.model_extra)
    return most < 0


def is_large(data: Any) -> bool:
    """Whether going through this data would keep the event loop, or a thread that small requests need, too long."""
    return outweighs(data, _LARGE, _VALUE_WEIGHT)


async def by_size(data: Any, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function whose work grows with `data`: at once if that is small, and else off the event loop."""
    return await aside_if(is_large(data), function, *arguments)


async def aside_if(large: bool, function: Callable[..., T], *arguments: Any) -> T:
    """As `by_size`, for data that has been weighed already."""
    return await run_aside(function, *arguments) if large else function(*arguments)
