"""Python's literals as JSON, a byte at a time, and back again. It relies on the grammar for syntax."""

import re
from typing import NamedTuple

from structgen_grammars.jsontext.lexer import START
from structgen_grammars.jsontext.strings import spelt
from structgen_grammars.schema.styles.spelling import for_single_quotes
from structgen_grammars.schema.styles.table import BLANKS

_BLANKS = BLANKS.encode()
_FIRST_LETTERS = {b"T": b"t", b"F": b"f"}
_REST_OF_STRING = re.compile(rb'((?:[^"\\]|\\.)*+)"', re.DOTALL)


class Place(NamedTuple):
    """Where a text ends. The places of a call, `(key=literal, …)`, count its depth."""

    quote: bytes = b""  # That of the open string
    is_escaped: bool = False  # A backslash is held back, since JSON has no `\'`.
    of_none: int = 0  # How many letters of `None` there are
    depth: int | None = None
    awaits_key: bool = False
    in_key: bool = False

    def after(self, byte: bytes) -> tuple[bytes, "Place"]:
        """The JSON for one more byte, and the place after it. Equal strings give equal JSON, if they have no `\\u`."""
        if self.is_escaped:
            return byte if byte == b"'" else b"\\" + byte, self._replace(is_escaped=False)
        if self.quote:
            if byte == b"\\":
                return b"", self._replace(is_escaped=True)
            if byte == self.quote:
                return b'"', self._replace(quote=b"")
            return spelt(byte.decode()) if byte.isascii() else byte, self
        if self.in_key:
            return (b'": ', self._replace(in_key=False)) if byte == b"=" else (byte, self)
        if self.awaits_key and byte not in _BLANKS + b")":
            return b'"' + byte, self._replace(awaits_key=False, in_key=True)
        if self.of_none or byte == b"N":
            return b"null"[self.of_none :][:1], self._replace(of_none=(self.of_none + 1) % 4)
        if byte in b"'\"":
            return b'"', self._replace(quote=byte)
        if self.depth is None or byte not in b"([{}]),":
            return _FIRST_LETTERS.get(byte, byte), self
        depth = self.depth + (byte in b"([{") - (byte in b")]}")
        return {b"(": b"{", b")": b"}"}.get(byte, byte), Place(depth=depth, awaits_key=depth == 1 and byte in b"(,")

    def respelt(self, rest: bytes) -> bytes:
        """A text that goes on from here, given with JSON in place of the open literal or of the rest of a call."""
        head = b""
        if self.of_none:
            head, rest = b"None"[self.of_none :], rest[4 - self.of_none :]
        elif (self.quote or self.in_key) and (found := _REST_OF_STRING.match(rest)):
            inside, rest = found[1], rest[found.end() :]
            if self.quote == b"'":
                inside = for_single_quotes(inside.decode("latin-1")).encode("latin-1")
            head, rest = inside + (self.quote or b"="), rest.lstrip(b": ") if self.in_key else rest
        return head + (rest if self.depth is None else _rest_of_call(rest, self.depth))


OUTSIDE, BEFORE_CALL = Place(), Place(depth=0)


def _rest_of_call(json_text: bytes, depth: int) -> bytes:
    lexemes, at = START.feed(json_text + b" ")[0], 0
    parts: list[bytes] = []
    for index, (lexeme, start, end) in enumerate(lexemes):
        gap, at = json_text[at:start] * (parts[-1:] != [b"="]), end
        outer = min(depth, depth := depth + (lexeme in b"[{") - (lexeme in b"]}"))
        if outer == 0:
            lexeme = b"(" if depth else b")"
        elif depth == 1 and lexeme == b":":
            lexeme = b"="
        elif depth == 1 and index + 1 < len(lexemes) and lexemes[index + 1][0] == b":":
            lexeme = lexeme[1:-1]
        parts += [gap, lexeme]
    return b"".join(parts)
