"""Sets of characters, as sorted tuples of inclusive code point ranges. Surrogates are in none of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache

import numpy as np
import regex

CharSet = tuple[tuple[int, int], ...]

ANY: CharSet = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def invert(ranges: Iterable[tuple[int, int]]) -> CharSet:
    """The characters in none of the ranges, which may overlap and come in any order."""
    gaps, start = [], 0
    for low, high in sorted((*ranges, (0xD800, 0xDFFF), (0x110000, 0x110000))):
        if start < low:
            gaps.append((start, low - 1))
        if start <= high:
            start = high + 1
    return tuple(gaps)


def of(ranges: Iterable[tuple[int, int]]) -> CharSet:
    """The union of any ranges."""
    return invert(invert(ranges))


def union(sets: Iterable[CharSet]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(span for chars in sets for span in chars):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def without(chars: CharSet, others: CharSet) -> CharSet:
    return invert([*invert(chars), *others])


def common(left: CharSet, right: CharSet) -> CharSet:
    return without(left, invert(right))


def of_text(chars: str) -> CharSet:
    return of((ord(char), ord(char)) for char in chars)


def within(chars: Iterable[tuple[int, int]], low: int, high: int) -> CharSet:
    """The part of a set from `low` to `high`."""
    return tuple((max(first, low), min(last, high)) for first, last in chars if first <= high and last >= low)


def codes(ranges: Iterable[tuple[int, int]]) -> Iterator[int]:
    return (code for low, high in ranges for code in range(low, high + 1))


def contains(chars: CharSet, code: int) -> bool:
    for low, high in chars:
        if code <= high:
            return code >= low
    return False


def escape(code: int) -> str:
    """A character as Rust's regexes write it, in a class or outside one."""
    return chr(code) if code < 0x80 and chr(code).isalnum() else rf"\x{code:02x}" if code < 0x80 else rf"\x{{{code:x}}}"


def spell(chars: CharSet, escape: Callable[[int], str] = escape) -> str:
    """A class such as `[a-z_]`, for a set that is not empty."""
    return "[" + "".join(escape(low) + f"-{escape(high)}" * (low < high) for low, high in chars) + "]"


# The classes of ECMA-262
DIGIT = of([(0x30, 0x39)])
WORD = of([*DIGIT, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)])
SPACE = of([(9, 13), (0x2000, 0x200A), *of_text(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")])
DOT = invert(of_text("\n\r\u2028\u2029"))


@lru_cache(maxsize=64)
def unicode_property(escape: str) -> CharSet | None:
    """The characters of an escape such as `\\p{Lu}` or `\\PL`, or None for an unknown property."""
    try:
        return _runs(regex.compile(escape + "+"), 0x110000)
    except regex.error:
        return None


@cache
def python_class(letter: str, ascii_only: bool) -> CharSet:
    """The characters of Python's `\\d`, `\\s` or `\\w`."""
    return _runs(re.compile(rf"\{letter}+", re.ASCII if ascii_only else 0), 128 if ascii_only else 0x110000)


def fold_case(ranges: Iterable[tuple[int, int]], ignoring_case: re.Pattern[str]) -> CharSet:
    """The ranges when case is ignored. Python's test for one character decides on each that has another case."""
    cased_text, cased = _cased()
    uncased = invert([*invert(ranges), *cased])
    return of([*uncased, *((code, code) for code in map(ord, ignoring_case.findall(cased_text)))])


@lru_cache(maxsize=1024)
def with_other_cases(chars: CharSet, ascii_only: bool, turkish: bool) -> CharSet:
    """The set under Unicode's simple case folding. With `turkish`, all four of i, dotted or not, are one letter."""
    groups = _case_groups(ascii_only, turkish)
    met = common(chars, within(_cased()[1], 0, 127 if ascii_only else 0x10FFFF))
    return union([chars, *(groups[code] for code in codes(met))])


@cache
def _case_groups(ascii_only: bool, turkish: bool) -> dict[int, CharSet]:
    letters: dict[str, str] = defaultdict(str)
    for char in filter(str.isascii, _cased()[0]) if ascii_only else _cased()[0]:
        letters["i" if turkish and char in "\u0130\u0131" else char.casefold()] += char
    return {ord(char): of_text(cases) for cases in letters.values() for char in cases}


@cache
def _cased() -> tuple[str, CharSet]:
    text = "".join(char for char in characters_below(0x20000) if char.lower() != char or char.upper() != char)
    return text, of_text(text)


def _runs(pattern: re.Pattern[str], limit: int) -> CharSet:
    return of((run.start(), run.end() - 1) for run in pattern.finditer(characters_below(limit)))


def characters_below(limit: int) -> str:
    """Each at the index of its code point."""
    return np.arange(limit, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
