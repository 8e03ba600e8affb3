"""An output that is written a byte at a time under a mask."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace

import numpy as np

from structgen_grammars.grammar import Grammar

END = 256  # The end-of-sequence token of the byte vocabulary.
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def own_source(text: str) -> str:
    """A source of which every string in the JSON text is a piece."""
    try:
        return "\0".join(map(json.loads, _STRING.findall(text)))
    except ValueError:
        return ""


class MaskError(Exception):
    """The matcher contradicts its own mask, or leaves no way on."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where in the JSON syntax an output stands."""

    open_brackets: bytes = b""
    last: bytes = b""  # The last byte outside strings that is not whitespace.
    string: bytes | None = None  # What the open string holds so far.
    escaped: bool = False

    @property
    def at_key(self) -> bool:
        """Whether the string that is open, or opens next, is a key."""
        return self.open_brackets.endswith(b"{") and self.last in (b"{", b",")

    def after(self, byte: bytes) -> Place:
        """The place one byte on."""
        if self.string is not None:
            if byte == b'"' and not self.escaped:
                return Place(self.open_brackets, byte)
            return Place(self.open_brackets, self.last, self.string + byte, byte == b"\\" and not self.escaped)
        if byte == b'"':
            return replace(self, string=b"")
        if byte in b"{[":
            return Place(self.open_brackets + byte, byte)
        if byte in b"}]":
            return Place(self.open_brackets[:-1], byte)
        return self if byte.isspace() else Place(self.open_brackets, byte)


class Draft:
    """Needs a grammar over `Vocabulary.of_bytes()`, whose token ids are the bytes.

    Without a source, any string counts as verbatim.
    """

    def __init__(self, grammar: Grammar, source: str | None) -> None:
        self.source = source
        self.data = bytearray()
        self.place = Place()
        self._vocabulary = grammar.vocabulary
        self._matcher = grammar.unsourced_matcher() if source is None else grammar.matcher(source)
        self._row = np.empty(self._matcher.num_words, dtype=np.int32)

    def allowed(self) -> list[int]:
        """The bytes that the mask allows, and END where the output may end."""
        self._matcher.fill_mask(self._row)
        return self._vocabulary.tokens_in(self._row)

    def fits(self, text: bytes) -> bool:
        """Whether the matcher would take the text. Changes nothing."""
        taken = next((index for index, byte in enumerate(text) if not self._matcher.accept(byte)), len(text))
        self._matcher.rollback(taken)
        return taken == len(text)

    def write(self, byte: int) -> None:
        """Add a byte that the mask allows."""
        self.data.append(byte)
        self.place = self.place.after(bytes([byte]))
        if not self._matcher.accept(byte):
            raise MaskError("the mask allowed its last byte, which the matcher then refused")
