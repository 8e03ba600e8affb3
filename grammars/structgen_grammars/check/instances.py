"""Finds the character at which a mask rejects a text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from structgen_grammars.check.draft import END, Draft, own_source
from structgen_grammars.grammar import Grammar
from structgen_grammars.jsontext.lexer import lexemes_of

_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|.")


@dataclass(frozen=True, slots=True)
class Rejection:
    """`offset` counts characters of the text from 0; `line` and `column` count from 1.

    `expected` holds the ASCII characters that the mask allowed there. `valid` is an independent validator's verdict
    on the whole text: True means that the schema admits the value, but the mask never writes it this way.
    """

    offset: int
    line: int
    column: int
    character: str  # Empty where the text ends too soon.
    expected: str
    valid: bool


def find_rejection(grammar: Grammar, text: str) -> Rejection | None:
    """None if the mask admits the text. Needs a byte vocabulary.

    Under a schema the text's own spacing and escapes do not matter, and any string counts as verbatim.
    """
    constraint = grammar.lowered.constraint
    length = len(text.rstrip() if constraint.kind == "json_schema" else text)
    pieces = list(enumerate(text[:length]))
    if constraint.kind == "json_schema":
        with suppress(ValueError, RecursionError):
            json.loads(text)
            pieces = list(_respell(text, compact=constraint.whitespace == "compact"))
    draft = Draft(grammar, None)
    steps = [(offset, byte) for offset, piece in pieces for byte in piece.encode(errors="surrogatepass")]
    for offset, byte in [*steps, (length, END)]:
        allowed = draft.allowed()
        if byte not in allowed:
            line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
            expected = "".join(chr(code) for code in allowed if 32 < code < 127)
            character = "" if byte == END else text[offset]
            valid = constraint.kind == "json_schema" and grammar.check(text, own_source(text))
            return Rejection(offset, line, column, character, expected, valid)
        if byte != END:
            draft.write(byte)
    return None


def _respell(text: str, compact: bool) -> Iterator[tuple[int, str]]:
    """Valid JSON as the mask would spell it, in pieces, each with the offset that it comes from."""
    for lexeme, start, end in lexemes_of(text):
        if lexeme in (b",", b":"):
            yield start, text[start] if compact else text[start] + " "
            continue
        for unit in _CHARACTER.finditer(text, start, end):
            escaped = unit[0].startswith("\\")
            yield unit.start(), json.dumps(json.loads(f'"{unit[0]}"'), ensure_ascii=False)[1:-1] if escaped else unit[0]
