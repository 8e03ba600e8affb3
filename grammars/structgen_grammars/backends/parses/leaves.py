"""Reads characters and free text a byte at a time. A set of bytes is an int, with a bit for each."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.syntax.nodes import FreeText

# For UTF-8's first bytes: their range, how many bytes follow, and the least code that needs so many.
_FIRST_BYTES = [
    (range(0x80), 0, 0),
    (range(0xC0, 0xE0), 1, 0x80),
    (range(0xE0, 0xF0), 2, 0x800),
    (range(0xF0, 0xF8), 3, 0x10000),
]
_MAX_KEPT_TAILS = 4096
_SHORT_TAIL = 16


def byte_set(codes: Iterable[int]) -> int:
    """The set of these bytes."""
    return sum(1 << code for code in set(codes))


class Character:
    """The rest of one character. Once it has begun, `ranges` are of the bits in the `pending` bytes."""

    def __init__(self, ranges: CharSet, pending: int) -> None:
        self._ranges, self._pending = ranges, pending

    @cached_property
    def moves(self) -> dict[Character | None, int]:
        """The bytes that lead to each rest, or to None at the character's end."""
        moves: dict[Character | None, int] = defaultdict(int)
        for codes, following, least in [(range(0x80, 0xC0), self._pending - 1, 0)] if self._pending else _FIRST_BYTES:
            size = 64**following
            for code in codes:
                base = (code - codes.start) * size
                if max(base, least) < base + size and (
                    kept := charsets.within(self._ranges, max(base, least), base + size - 1)
                ):
                    shifted = tuple((low - base, high - base) for low, high in kept)
                    moves[character(shifted, following) if following else None] |= 1 << code
        return dict(moves)


@lru_cache(maxsize=8192)
def character(ranges: CharSet, pending: int = 0) -> Character:
    """Equal rests are one object, which keeps an automaton small."""
    return Character(ranges, pending)


class Reading(NamedTuple):
    """How far free text has been read."""

    tail: bytes  # The longest ending that an excluded string begins with
    rest: Character | None
    chars_left: float
    tokens_left: float
    is_paid: bool = False  # The present token has been counted.


class FreeLeaf:
    """Free text. A character that the last of its tokens begins may be finished."""

    def __init__(self, node: FreeText) -> None:
        self.start = Reading(b"", None, node.max_chars, node.max_tokens)
        self._excludes = sorted(text.encode() for text in node.excludes)
        self._endings = tuple(text.encode() for text in node.barred_endings)
        self._alphabet = set(b"".join(self._excludes))
        self._tails_after: dict[bytes, dict[bytes, int]] = {}

    def may_end(self, reading: Reading) -> bool:
        return reading.rest is None and not reading.tail.endswith(self._endings)

    def count_steps(self, reading: Reading) -> int:
        """The work of `moves` beyond the usual, which grows with the tail."""
        return max(0, len(reading.tail) - _SHORT_TAIL) * len(self._alphabet)

    def moves(self, reading: Reading) -> dict[Reading, int]:
        """The bytes that lead to each further reading."""
        tail, rest, chars_left, tokens_left, is_paid = reading
        if rest is None:
            if not chars_left or not (tokens_left or is_paid):
                return {}
            rest, chars_left = character(charsets.ANY), chars_left - 1
        if not is_paid and tokens_left != math.inf:
            tokens_left, is_paid = max(0, tokens_left - 1), True
        return {
            Reading(next_tail, next_rest, chars_left, tokens_left, is_paid): both
            for next_tail, codes in self._after(tail).items()
            for next_rest, well_formed in rest.moves.items()
            if (both := codes & well_formed)
        }

    def _after(self, tail: bytes) -> dict[bytes, int]:
        if tail not in self._tails_after:
            tails = defaultdict(int, {b"": (1 << 256) - 1 - byte_set(self._alphabet)})
            for code in self._alphabet:
                if (next_tail := self._tail_of(tail + bytes([code]))) is not None:
                    tails[next_tail] |= 1 << code
            if len(self._tails_after) >= _MAX_KEPT_TAILS:
                self._tails_after.clear()
            self._tails_after[tail] = tails
        return self._tails_after[tail]

    def _tail_of(self, text: bytes) -> bytes | None:
        """None if the text ends with an excluded string."""
        longest = b""
        for cut in reversed(range(len(text))):
            at = bisect_left(self._excludes, ending := text[cut:])
            if at < len(self._excludes) and self._excludes[at].startswith(ending):
                if self._excludes[at] == ending:
                    return None
                longest = ending
        return longest
