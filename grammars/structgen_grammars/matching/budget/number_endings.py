"""Ways to finish a JSON number."""

import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain

from structgen_grammars.matching.budget.work import Work
from structgen_grammars.schema.ir import numbers
from structgen_grammars.schema.ir.shapes import Bound, Exact, Numbers

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_DECIMAL_BEGINNING = re.compile(r"-?([0-9]+\.?[0-9]*)?")
_MAX_EXPONENT = 324
_EXAMPLE_STEPS = 100


def number_value(text: str) -> Exact | None:
    """None unless the text is a whole, finite number."""
    if not _NUMBER.fullmatch(text) or math.isinf(float(text)):
        return None
    return numbers.exact(json.loads(text))


def number_endings(shape: Numbers, begun: str, work: Work) -> Iterator[bytes]:
    """The endings that give a number of the shape, roughly the short ones first."""
    seen = set()
    for ending in _guesses(shape, begun, work):
        work.spend(5)
        value = number_value(begun + ending)
        is_minus_zero = value == 0 and begun.startswith("-") and shape != Numbers()  # Bounded sets do not spell it.
        if value is not None and ending not in seen and not is_minus_zero and numbers.contains(shape, value):
            seen.add(ending)
            yield ending.encode()


def _guesses(shape: Numbers, begun: str, work: Work) -> Iterator[str]:
    yield from ("", *"0123456789")
    if _DECIMAL_BEGINNING.fullmatch(begun):
        for count in (1, 16, 1024):
            for part in _reachable(shape, begun):
                work.spend(_EXAMPLE_STEPS + 5 * count)
                yield from (_rest(number, begun) for number in numbers.examples(part, count))
    if begun.strip("-"):
        marks = [""] if "e" in begun.lower() else ["e", "0e"]
        signed = chain.from_iterable((str(power), f"-{power}") for power in range(_MAX_EXPONENT))
        yield from (mark + exponent for exponent in signed for mark in marks)


def _reachable(shape: Numbers, begun: str) -> Iterator[Numbers]:
    """The parts of the shape whose plain decimals begin so."""
    digits, sign = begun.removeprefix("-"), -1 if begun.startswith("-") else 1
    if not digits:
        yield _between(shape, None, Bound(0, exclusive=True)) if sign < 0 else shape
        return
    size, unit = Fraction(digits.removesuffix(".")), Fraction(1, 10 ** len(digits.partition(".")[2]))
    limit = shape.high if sign > 0 else shape.low
    for shift in range(1 if "." in digits or not size else _MAX_EXPONENT):
        near, far = Bound(sign * size * 10**shift), Bound(sign * (size + unit) * 10**shift, exclusive=True)
        if limit and sign * near.value > sign * limit.value:
            return
        part = _between(shape, *((near, far) if sign > 0 else (far, near)))
        if part.low and part.high and part.low.value <= part.high.value:
            yield part


def _between(shape: Numbers, low: Bound | None, high: Bound | None) -> Numbers:
    return shape._replace(low=numbers.tightest_low(shape.low, low), high=numbers.tightest_high(shape.high, high))


def _rest(number: Exact, begun: str) -> str:
    places = max(numbers.places(number), len(begun.partition(".")[2]), begun.endswith("."))
    whole, fraction = divmod(int(abs(number) * 10**places), 10**places)
    text = "-" * (number < 0) + str(whole) + (f".{fraction:0{places}}" if places else "")
    return text[len(begun) :]
