"""An output that is written a byte at a time under a mask."""

import json

import numpy as np

from structgen_grammars.grammar import Grammar
from structgen_grammars.jsontext.lexer import START, lexemes_of
from structgen_grammars.jsontext.paths import Steps, after_lexeme

END = 256  # The end-of-sequence token of the byte vocabulary.


def own_source(text: str) -> str:
    """A source of which every string in the JSON text is a piece."""
    try:
        return "\0".join(json.loads(lexeme) for lexeme, _, _ in lexemes_of(text) if lexeme.startswith(b'"'))
    except ValueError:
        return ""


class MaskError(Exception):
    """The matcher contradicts its own mask, or leaves no way on."""


class Draft:
    """Needs a grammar over `Vocabulary.of_bytes()`, whose token ids are the bytes.

    Without a source, any string counts as verbatim.
    """

    def __init__(self, grammar: Grammar, source: str | None) -> None:
        self.source = source
        self.data = bytearray()
        self.lexer = START
        self.path: Steps = ()
        self.last_lexeme = b""
        self._vocabulary = grammar.vocabulary
        self._matcher = grammar.unsourced_matcher() if source is None else grammar.matcher(source)
        self._row = np.empty(self._matcher.num_words, dtype=np.int32)

    @property
    def open_string(self) -> bytes | None:
        """What the string that is being written holds so far, or None outside strings."""
        return self.lexer.begun[1:] if self.lexer.begun.startswith(b'"') else None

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
        lexemes, self.lexer = self.lexer.feed(bytes([byte]))
        for lexeme, _, _ in lexemes:
            self.path, self.last_lexeme = after_lexeme(self.path, lexeme), lexeme
        if not self._matcher.accept(byte):
            raise MaskError("the mask allowed its last byte, which the matcher then refused")
