"""Sets of characters, as sorted tuples of inclusive code point ranges. Surrogates are in none of them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, lru_cache

import regex

CharSet = tuple[tuple[int, int], ...]

ANY: CharSet = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def of(ranges: Iterable[tuple[int, int]]) -> CharSet:
    """The union of any ranges."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(part for low, high in ANY for part in within(merged, low, high))


def of_text(chars: str) -> CharSet:
    return of((ord(char), ord(char)) for char in chars)


def within(chars: Iterable[tuple[int, int]], low: int, high: int) -> CharSet:
    """The part of a set from `low` to `high`."""
    return tuple((max(first, low), min(last, high)) for first, last in chars if first <= high and last >= low)


def invert(chars: CharSet) -> CharSet:
    starts = [0, *(high + 1 for _, high in chars)]
    ends = [*(low - 1 for low, _ in chars), 0x10FFFF]
    return of((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def contains(chars: CharSet, code: int) -> bool:
    for low, high in chars:
        if code <= high:
            return code >= low
    return False


DIGIT = of([(0x30, 0x39)])
WORD = of([*DIGIT, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)])
SPACE = of([(9, 13), (0x2000, 0x200A), *of_text(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")])
DOT = invert(of_text("\n\r\u2028\u2029"))


@lru_cache(maxsize=64)
def unicode_property(name: str, negated: bool) -> CharSet | None:
    """The characters of \\p{name} or \\P{name}, or None for an unknown name."""
    if not regex.fullmatch(r"\w+(=\w+)?", name):
        return None
    try:
        runs = regex.compile(rf"\{'P' if negated else 'p'}{{{name}}}+")
    except regex.error:
        return None
    return of((run.start(), run.end() - 1) for run in runs.finditer(_every_character()))


@cache
def _every_character() -> str:
    return "".join(map(chr, range(0x110000)))
