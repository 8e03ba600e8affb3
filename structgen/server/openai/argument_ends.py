"""Finding where a call's arguments end, as their text arrives. Each `take` is given what the last one left."""

import re
from functools import cache

import regex

from structgen.server.openai.call_syntax import CallSyntax
from structgen.server.openai.markup import usual_text
from structgen_grammars.jsontext.lexer import START, Lexer, one_byte_each
from structgen_grammars.schema.styles.table import STYLES


class JsonEnd:
    def __init__(self) -> None:
        self._lexer, self._depth = START, 0

    def take(self, text: str) -> tuple[int, bool]:
        """How many characters belong to the arguments, and whether those are the last."""
        lexemes, after = self._lexer.feed(one_byte_each(text))
        self._lexer = Lexer(after.mode)  # Without the string that was begun, which it would copy for each token.
        for lexeme, _, end in lexemes:
            self._depth += (lexeme == b"{") - (lexeme == b"}")
            if lexeme == b"}" and self._depth == 0:
                return end, True
        return len(text), False


class StyledEnd:
    """Passes over elements and strings, inside which the text that ends the arguments does not count."""

    def __init__(self, syntax: CallSyntax) -> None:
        style = STYLES[syntax.style]
        self._is_call = style.is_call
        self._end = ")" if style.is_call else usual_text(syntax.after_arguments)
        self._closings = {"'": "'", '"': '"'} if style.is_call else {style.lead or style.closing: style.closing}
        self._awaited: str | None = None  # The closing of what is open

    def take(self, text: str) -> tuple[int, bool]:
        """As for JSON. What may be the beginning of a marker is left."""
        at = 0
        while True:
            marks = (self._awaited,) if self._awaited else (*self._closings, self._end)
            found = _any_mark(marks, self._is_call).search(text, at, partial=True)
            if found is None or found.partial:
                return found.start() if found else len(text), False
            mark, at = found[0], found.end()
            if self._awaited:
                self._awaited = None if mark == self._awaited else self._awaited
            elif mark == self._end:
                return at if self._is_call else found.start(), True
            else:
                self._awaited = self._closings.get(mark)


@cache
def _any_mark(marks: tuple[str, ...], with_escapes: bool) -> regex.Pattern[str]:
    return regex.compile("|".join([*map(re.escape, marks), *[r"\\."] * with_escapes]))
