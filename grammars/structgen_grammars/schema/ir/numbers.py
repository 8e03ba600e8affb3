"""Exact arithmetic on sets of numbers."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, islice

from structgen_grammars.schema.ir.shapes import Bound, Exact, Numbers

SAFE_DIGITS = 15  # A decimal with no more significant digits than this survives a trip through a double.
_LARGEST = int(sys.float_info.max)
_MAX_MISSES = 1_000


def exact(number: int | float) -> Exact:
    """The decimal that a schema's number was written as."""
    return int(number) if isinstance(number, int) or number.is_integer() else Fraction(repr(number))


def tightest_low(*bounds: Bound | None) -> Bound | None:
    return max(filter(None, bounds), default=None)


def tightest_high(*bounds: Bound | None) -> Bound | None:
    return min(filter(None, bounds), key=lambda bound: (bound.value, not bound.exclusive), default=None)


def common_step(first: Exact | None, second: Exact | None) -> Exact | None:
    if first is None or second is None:
        return first or second
    return Fraction(math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator))


def places(number: Exact) -> int:
    """How many digits a decimal has after the point."""
    return next(n for n in count() if 10**n % number.denominator == 0)


def contains(shape: Numbers, number: Exact) -> bool:
    low, high = shape.low, shape.high
    if low and (number < low.value or (number == low.value and low.exclusive)):
        return False
    if high and (number > high.value or (number == high.value and high.exclusive)):
        return False
    return not (shape.step and number % shape.step) and all(number % step for step in shape.off_steps)


def multiples(shape: Numbers, step: Exact) -> tuple[int, int]:
    """The first and last k for which k * step is within the bounds and a finite double."""
    low, high = shape.low or Bound(-_LARGEST), shape.high or Bound(_LARGEST)
    first = low.value // step + 1 if low.exclusive else -(-low.value // step)
    last = -(-high.value // step) - 1 if high.exclusive else high.value // step
    return max(first, -(_LARGEST // step)), min(last, _LARGEST // step)


def doubles(shape: Numbers) -> tuple[float, float]:
    """The least and greatest double within the bounds. A decimal between those two is in bounds once it is parsed."""
    low = _double_above(shape.low) if shape.low else -sys.float_info.max
    high = -_double_above(Bound(-shape.high.value, shape.high.exclusive)) if shape.high else sys.float_info.max
    return low, high


def _double_above(bound: Bound) -> float:
    nearest = float(max(-_LARGEST, min(bound.value, _LARGEST)))
    fits = exact(nearest) > bound.value if bound.exclusive else exact(nearest) >= bound.value
    return nearest if fits else math.nextafter(nearest, math.inf)


def is_empty(shape: Numbers) -> bool:
    """True only if no number at all is in the set."""
    if shape.low and shape.high and shape.low.value >= shape.high.value:
        return not contains(shape, shape.low.value)
    if shape.step is None:
        return False
    if any(shape.step % step == 0 for step in shape.off_steps):
        return True
    first, last = multiples(shape, shape.step)
    return last - first < _MAX_MISSES and not any(contains(shape, k * shape.step) for k in range(first, last + 1))


def examples(shape: Numbers, limit: int) -> list[Exact]:
    """Up to `limit` numbers of the set that can be written, the short ones first."""
    steps = [shape.step] if shape.step else (Fraction(1, 10**n) for n in range(SAFE_DIGITS))
    found: dict[Exact, None] = {}
    for step in steps:
        for k in islice(_outwards(*multiples(shape, step)), 4 * limit + _MAX_MISSES * bool(shape.step) + 20):
            number = k * step
            short = number.denominator == 1 or max(number, -number, 1) * 10 ** places(step) < 10**SAFE_DIGITS
            if short and contains(shape, number):
                found[number] = None
                if len(found) >= limit:
                    return list(found)
    low, high = doubles(shape)
    if not found and not shape.step and not shape.off_steps and low <= high:
        return [exact(low)]
    return list(found)


def _outwards(first: int, last: int) -> Iterator[int]:
    """The integers from `first` to `last`, beginning nearest to zero."""
    start = max(first, min(0, last))
    for distance in range(max(last - start, start - first) + 1 if first <= last else 0):
        yield from (k for k in dict.fromkeys((start + distance, start - distance)) if first <= k <= last)
