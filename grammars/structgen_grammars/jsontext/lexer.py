"""Cuts JSON text into lexemes as it arrives, in pieces that may end anywhere.

A lexeme is a mark (one of `{}[]:,`), a string with its quotes, or a word: a number, true, false or null. Whitespace is
skipped. Nothing is validated, since a grammar does that: `tru` is a word, and any other byte is a lexeme by itself.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

Lexeme = tuple[bytes, int, int]  # Its text, start and end

# Where a text ends: between lexemes, in a string, just after a backslash in a string, or in a word.
BETWEEN, STRING, ESCAPE, WORD = range(4)

# A group matches only in an unfinished lexeme, and its number is that lexeme's mode.
_LEXEME = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|(\Z)|(\\\Z))|[\w.+-]++(\Z)?|[^ \t\r\n]', re.DOTALL)
# For each mode, a shortest text that ends in it. It stands in for what was begun, so that no byte is scanned twice.
_STAND_INS = (b"", b'"', b'"\\', b"0")
_MAX_TOKEN_BYTES = 32


class Lexer(NamedTuple):
    """The state after some text. It is immutable and hashable, so it can be kept, compared and fed more than once."""

    mode: int = BETWEEN
    begun: bytes = b""  # The unfinished word, or string with its opening quote

    def feed(self, data: bytes) -> tuple[Sequence[Lexeme], Lexer]:
        """The lexemes that `data` finishes, and the state after it. A word is finished by the byte that follows it.

        Offsets count from the start of `data`, so a lexeme that an earlier piece began has a negative start.
        """
        mode, begun = self
        lexemes, after = (_scan_token if len(data) <= _MAX_TOKEN_BYTES else _scan)(mode, data)
        if not begun:
            return lexemes, after
        if not lexemes:
            return lexemes, Lexer(after.mode, begun + data)
        end = lexemes[0][2]
        return ((begun + data[:end], -len(begun), end), *lexemes[1:]), after


START = Lexer()


def one_byte_each(text: str) -> bytes:
    """The text with `?` for all that is not ASCII: it has the same lexemes, at offsets that count characters."""
    return text.encode("ascii", "replace")


def lexemes_of(text: str, start: int = 0) -> list[Lexeme]:
    """The lexemes of `text[start:]`, but for a string that is not closed. Offsets count the characters of `text`."""
    lexemes, _ = START.feed(b" " * start + one_byte_each(text[start:]) + b" ")
    return [(text[begin:end].encode(errors="surrogatepass"), begin, end) for _, begin, end in lexemes]


def _scan(mode: int, data: bytes) -> tuple[Sequence[Lexeme], Lexer]:
    lexemes: list[Lexeme] = []
    shift = len(_STAND_INS[mode])
    for found in _LEXEME.finditer(_STAND_INS[mode] + data):
        if found.lastindex:
            return tuple(lexemes), Lexer(found.lastindex, found[0])
        lexemes.append((found[0], found.start() - shift, found.end() - shift))
    return tuple(lexemes), START


_scan_token = lru_cache(maxsize=8192)(_scan)  # The guard tries the same few hundred tokens for mask after mask.
