"""What `^`, `$` and `\\b` can see: the kinds of character before and after a position.

A set of (before, after) contexts is an integer with one bit for each pair.
"""

from __future__ import annotations

import re
from collections.abc import Callable

# EDGE is the start of the text before a position, and its end after one. `$` also holds before a LAST_NEWLINE.
EDGE, NEWLINE, LAST_NEWLINE, ASCII_WORD, OTHER_WORD, OTHER = KINDS = range(6)


def kind_of(char: str) -> int:
    """The kind of a character that is not the text's last newline."""
    if char.isalnum() or char == "_":
        return ASCII_WORD if char.isascii() else OTHER_WORD
    return NEWLINE if char == "\n" else OTHER


def context(before: int, after: int) -> int:
    """The set that holds one context."""
    return 1 << (before * len(KINDS) + after)


def _where(holds: Callable[[int, int], bool]) -> int:
    pairs = ((before, after) for before in KINDS for after in KINDS if before != LAST_NEWLINE or after == EDGE)
    return sum(context(*pair) for pair in pairs if holds(*pair))


def _behind(kind: int) -> int:
    return _where(lambda before, _: before == kind)


def _ahead(kind: int) -> int:
    return _where(lambda _, after: after == kind)


ANYWHERE = _where(lambda before, after: True)
BEHIND = tuple(map(_behind, KINDS))  # By kind, the contexts with such a character before the position.
AHEAD = tuple(map(_ahead, KINDS))


def contexts_of(anchor: str, flags: int) -> int:
    """Where an anchor holds, by the name that `re`'s parser gives it."""
    if anchor.startswith("AT_BEGINNING"):
        at_lines = anchor == "AT_BEGINNING" and flags & re.MULTILINE
        return BEHIND[EDGE] | (BEHIND[NEWLINE] | BEHIND[LAST_NEWLINE] if at_lines else 0)
    if anchor == "AT_END_STRING":
        return AHEAD[EDGE]
    if anchor == "AT_END":
        return AHEAD[EDGE] | AHEAD[LAST_NEWLINE] | (AHEAD[NEWLINE] if flags & re.MULTILINE else 0)
    word = (ASCII_WORD,) if flags & re.ASCII else (ASCII_WORD, OTHER_WORD)
    return _where(lambda before, after: ((before in word) != (after in word)) == (anchor == "AT_BOUNDARY"))
