"""Terminals for JSON numbers. Whatever they match is finite, and is still in its set once parsed to a double."""

import json
from bisect import bisect_right
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

from structgen_grammars.schema.emit import digit_ranges
from structgen_grammars.schema.emit.digit_ranges import either
from structgen_grammars.schema.emit.divisors import MultiplesGraph, decimal_places, num_remainders
from structgen_grammars.schema.emit.lark import Lark, literal
from structgen_grammars.schema.ir import numbers
from structgen_grammars.schema.ir.numbers import SAFE_DIGITS
from structgen_grammars.schema.ir.shapes import Constants, Exact, Numbers
from structgen_grammars.schema.limits import MAX_DIGITS, MAX_DIVISOR_STATES, MAX_NUMBER_DIGITS, MAX_REMAINDERS, exceeded

_DIGITS = f"[0-9]{{1,{MAX_DIGITS}}}"
_ANY_NUMBER = (
    rf"-?((0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}})(\.{_DIGITS})?([eE][+-]?[0-9]{{1,2}})?"
    rf"|[1-9](\.{_DIGITS})?[eE][+-]?([12][0-9][0-9]|30[0-7]))"
)
_DIGITS_OF_MULTIPLES = 19
_MAX_LISTED = 1_000
_REMAINDERS_OF_A_TOKEN = 100  # Tokens have about three digits, so a mask leaves no more states than this.
_WHOLE_FROM = 10**16  # Every double this large is an integer.


def listed_numbers(shape: Constants, flexible: bool) -> list[str]:
    """The Lark literals of listed numbers."""
    texts = []
    for value in shape.values:
        is_small_integer = value == int(value) and abs(value) <= 2**53
        if is_small_integer and (flexible or shape.bare_integers):
            texts += [str(int(value)), f"{int(value)}.0"][: 2 - shape.bare_integers]
        else:
            texts.append(json.dumps(value))
    return list(map(literal, texts))


def number_lexeme(shape: Numbers, flexible: bool, lark: Lark, pointer: str, num_rivals: int = 1) -> tuple[str, bool]:
    """The terminal of a shape, and whether it leaves out numbers far from zero to stay small.

    `flexible` admits more spellings, such as 1.0 for an integer. `num_rivals` shapes share the allowance of states.
    """
    step = shape.step or 1
    if (shape.step or shape.off_steps) and _num_digits(shape) > MAX_NUMBER_DIGITS:
        raise exceeded("the number needs too many digits", "MAX_NUMBER_DIGITS", pointer, "Use a string for it.")
    if step == 1 and not shape.off_steps:
        return lark.terminal(f"/{_in_range(shape, flexible, MAX_DIGITS)}/"), False
    if _are_few(shape) and (found := numbers.examples(shape, _MAX_LISTED)):
        return lark.terminal(f"/{either([_spellings(number, shape, flexible) for number in found])}/"), False
    # There are no exponents from here on.
    example = numbers.examples(shape, 1)[0]
    width = max(_DIGITS_OF_MULTIPLES, _width(example) + 1, _width(step) + 3)
    if shape.low and shape.high:
        width = min(width, max(_width(shape.low.value), _width(shape.high.value)))
    places = decimal_places(shape)
    if _is_power_of_ten(shape):
        zeros = _width(step) - 1
        whole = f"(0|[0-9]+0{{{zeros}}})" if zeros else "[0-9]+"
        return lark.terminal(rf"/{_in_range(shape, flexible, width)}/ & /-?{whole}(\.[0-9]{{0,{places}}}0*)?/"), False
    graph = MultiplesGraph(shape, flexible, width, MAX_DIVISOR_STATES // num_rivals)
    options = [graph.terminal(lark)]
    if graph.is_narrowed and not options[0]:
        hint = "Add a minimum and maximum, or use fewer or smaller values of multipleOf."
        raise exceeded("the multiples have too many remainders", "MAX_DIVISOR_STATES", pointer, hint)
    if not shape.step:
        finer = rf"/-?[0-9]+\.[0-9]{{{places}}}0*[1-9][0-9]*/"
        options.append(f"/{_in_range(shape, flexible, width)}/ & {_far_from_multiples(shape, lark)} & {finer}")
    return lark.terminal(" | ".join(filter(None, options))), graph.is_narrowed


def needs_graph(shape: Numbers) -> bool:
    """Whether the shape's numbers are told by their remainders."""
    return not (_is_power_of_ten(shape) or _are_few(shape))


def plainest(shapes: list[Numbers]) -> list[Numbers]:
    """As many of the shapes that need a graph as one mask can follow, those with the fewest remainders first."""
    counts = {shape: min(num_remainders(shape), _REMAINDERS_OF_A_TOKEN) for shape in shapes}
    ranked = sorted(shapes, key=num_remainders)
    return ranked[: bisect_right(list(accumulate(map(counts.__getitem__, ranked))), MAX_REMAINDERS)]


def _is_power_of_ten(shape: Numbers) -> bool:
    step = shape.step or 1
    return not shape.off_steps and (step == 1 or step * 10 ** numbers.places(step) == 10 ** (_width(step) - 1))


def _are_few(shape: Numbers) -> bool:
    if not shape.step:
        return False
    first, last = numbers.multiples(shape, shape.step)
    return last - first < _MAX_LISTED


def _width(number: Exact) -> int:
    return len(str(abs(int(number))))


def _num_digits(shape: Numbers) -> int:
    steps = [shape.step or 1, *shape.off_steps]
    smallest = max(shape.low.value if shape.low else 0, -shape.high.value if shape.high else 0, *steps)
    return _width(smallest) + max(map(numbers.places, steps))


def _spellings(number: Exact, shape: Numbers, flexible: bool) -> str:
    sign, size = "-" * (number < 0), abs(Fraction(number))
    if size.denominator > 1:
        return sign + digit_ranges.decimals(size, size, numbers.places(shape.step or size))
    may_have_point = size < 10**SAFE_DIGITS and not shape.bare_integers and (flexible or (shape.step or 1) % 1 != 0)
    return f"{sign}{size}" + rf"(\.0{{1,{max(1, numbers.places(shape.step or 1))}}})?" * may_have_point


def _far_from_multiples(shape: Numbers, lark: Lark) -> str:
    """Numbers with too few digits for rounding to make a multiple of them."""
    short = rf"/-?([0-9.]{{1,{SAFE_DIGITS + 1}}}|[0-9]+)/"
    if any(step.denominator > 1 for step in shape.off_steps):
        return lark.terminal(short)
    return lark.terminal(rf"{short} | /-?[0-9]{{1,9}}\./ (/[0-9]{{6}}/ & ~/0+|9+/) /[0-9]*/")


@lru_cache(maxsize=1024)
def _in_range(shape: Numbers, flexible: bool, width: int) -> str:
    """The numbers within the bounds, with no more decimal places than the step has."""
    if not (shape.low or shape.high or shape.step or shape.off_steps):
        return _ANY_NUMBER
    first, last = numbers.multiples(shape, 1)
    width = max(width, min(MAX_NUMBER_DIGITS, _width(max(first, -last, 0)) + (width == MAX_DIGITS)))
    low, high = (Fraction(repr(double)) for double in numbers.doubles(shape))
    positive = _unsigned(shape, flexible, width, (max(first, 0), last), (max(low, Fraction(0)), high))
    negative = _unsigned(shape, flexible, width, (max(-last, 1), -first), (max(-high, Fraction(1, 10**400)), -low))
    return either([positive, negative and f"-{negative}"])


def _unsigned(shape: Numbers, flexible: bool, width: int, whole: tuple[int, int], sizes: tuple[Exact, Exact]) -> str:
    """`whole` bounds the integers, which are parsed exactly, and `sizes` the rest."""
    low, high = sizes
    options = [digit_ranges.integers(whole[0], min(whole[1], 10**width - 1))]
    is_plain = (shape.step or 1) == 1 and not shape.off_steps
    if shape.step and shape.step.denominator == 1:
        if flexible and not shape.bare_integers:
            small = digit_ranges.integers(whole[0], min(whole[1], 10 ** min(width, SAFE_DIGITS) - 1))
            options.append(small and rf"{small}\.0{{1,{MAX_DIGITS}}}")
            options.append(digit_ranges.scientific(max(low, _WHOLE_FROM), high, 16) if is_plain else "")
        return either(options)
    places = numbers.places(shape.step) if shape.step else MAX_DIGITS
    end = Fraction(10) ** (min(width, SAFE_DIGITS - places) if shape.step else width) - Fraction(1, 10**places)
    options.append(digit_ranges.decimals(low, min(high, end), places))
    # Otherwise a model that wants 7.5 where the maximum is 5 would be led on to 7.5e-1.
    mantissas_fit = low <= 1 and high >= 10
    if is_plain and not shape.step and (flexible or mantissas_fit or not any(options)):
        options.append(digit_ranges.scientific(low, high, MAX_DIGITS))
    return either(options)
