"""Regexes for the unsigned decimals between two bounds."""

import math
from fractions import Fraction
from os.path import commonprefix

from structgen_grammars.schema.ir.shapes import Exact

_SMALLEST_EXPONENT = -324


def either(options: list[str]) -> str:
    """The empty string if there is no option."""
    options = [option for option in options if option]
    return f"({'|'.join(options)})" if len(options) > 1 else "".join(options)


def integers(low: int, high: int) -> str:
    """Without leading zeros."""
    if low > high:
        return ""
    first, last = str(low), str(high)
    if len(first) == len(last):
        return _same_width(first, last)
    options, fewest, most = [], len(first), len(last)
    if low != 10 ** (fewest - 1):
        options.append(_same_width(first, "9" * fewest))
        fewest += 1
    if last.strip("9"):
        options.append(_same_width("1".ljust(most, "0"), last))
        most -= 1
    if fewest <= most:
        options.append(f"[1-9][0-9]{{{fewest - 1},{most - 1}}}")
    return either(options)


def decimals(low: Exact, high: Exact, places: int) -> str:
    """With a point and from one to `places` digits after it."""
    first, last = math.ceil(low * 10**places), math.floor(high * 10**places)
    if first > last:
        return ""
    (start, above), (end, below) = divmod(first, 10**places), divmod(last, 10**places)
    after_start = str(above).zfill(places).rstrip("0")
    after_end = None if below == 10**places - 1 else str(below).zfill(places).rstrip("0")
    if start == end:
        return rf"{start}\.{_fraction(after_start, after_end, places, 1)}"
    options = []
    if after_start:
        options.append(rf"{start}\.{_fraction(after_start, None, places, 1)}")
        start += 1
    if after_end is not None:
        options.append(rf"{end}\.{_fraction('', after_end, places, 1)}")
        end -= 1
    if start <= end:
        options.append(rf"{integers(start, end)}\.[0-9]{{1,{places}}}")
    return either(options)


def scientific(low: Exact, high: Exact, places: int) -> str:
    """With one digit before the point, and an exponent."""
    low = max(low, Fraction(5, 10**-_SMALLEST_EXPONENT))
    if low > high:
        return ""
    first, last = _exponent(low), _exponent(high)
    options = []
    for low_power, high_power in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        if low_power <= high_power:
            least = max(Fraction(1), low / Fraction(10) ** low_power)
            most = min(10 - Fraction(1, 10**places), high / Fraction(10) ** high_power)
            mantissa = either([integers(math.ceil(least), math.floor(most)), decimals(least, most, places)])
            options.append(mantissa and f"{mantissa}[eE]{_exponents(low_power, high_power)}")
    return either(options)


def _exponent(number: Exact) -> int:
    guess = len(str(number.numerator)) - len(str(number.denominator))
    return guess if number >= Fraction(10) ** guess else guess - 1


def _exponents(low: int, high: int) -> str:
    signed = ((r"\+?", integers(max(low, 0), high)), ("-", integers(max(-high, 1), -low)))
    return either([f"{sign}0?{digits}" for sign, digits in signed if digits])


def _digits(low: int, high: int) -> str:
    return str(low) if low == high else f"[{low}-{high}]"


def _same_width(low: str, high: str) -> str:
    shared = len(commonprefix([low, high]))  # noqa: RUF071 - these are digits, not paths
    if shared == len(low):
        return low
    first, last, width = int(low[shared]), int(high[shared]), len(low) - shared - 1
    options = []
    if low[shared + 1 :].strip("0"):
        options.append(f"{first}{_same_width(low[shared + 1 :], '9' * width)}")
        first += 1
    if high[shared + 1 :].strip("9"):
        options.append(f"{last}{_same_width('0' * width, high[shared + 1 :])}")
        last -= 1
    if first <= last:
        options.append(_digits(first, last) + f"[0-9]{{{width}}}" * bool(width))
    return low[:shared] + either(options)


def _fraction(low: str, high: str | None, room: int, fewest: int = 0) -> str:
    """Up to `room` digits d with 0.low <= 0.d <= 0.high. The bounds end in no zero; None is no bound."""
    if not low and not high:
        return f"{'[0-9]' if high is None else '0'}{{{fewest},{room}}}" if room else ""
    first, last = int(low[:1] or 0), 10 if high is None else int(high[0])
    if high and first == last:
        options = [f"{first}{_fraction(low[1:], high[1:], room - 1)}"]
    else:
        options = []
        if low[1:]:
            options.append(f"{first}{_fraction(low[1:], None, room - 1)}")
            first += 1
        if first < last:
            options.append(_digits(first, last - 1) + _fraction("", None, room - 1))
        if high:
            options.append(f"{last}{_fraction('', high[1:], room - 1)}")
    return either(options) if low or fewest else f"({'|'.join(options)})?"
