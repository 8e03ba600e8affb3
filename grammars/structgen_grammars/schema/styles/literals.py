"""Writes rules for Python's literals: JSON, but also with `True`, `False`, `None` and strings in single quotes."""

from collections.abc import Sequence

from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.schema.emit.characters import spellings
from structgen_grammars.schema.emit.lark import Lark, literal
from structgen_grammars.schema.emit.string_lexemes import quoted
from structgen_grammars.schema.emit.unordered import ListEntry
from structgen_grammars.schema.emit.writer import RuleWriter
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Constants, Numbers, Scalar, Strings
from structgen_grammars.schema.layout.layouts import Member
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.styles.lexemes import CharacterLexemes
from structgen_grammars.schema.styles.spelling import single_quoted

_BEYOND_JSON = {"'": "\\'", "\n": "\n", "\r": "\r", "\t": "\t"}  # How a character may also be spelt


class PythonWriter(RuleWriter):
    """A verbatim string is only JSON's, since that is how its source is spelt."""

    def __init__(self, space: ValueSpace, prefix: str, canonical: bool) -> None:
        super().__init__(space, prefix, canonical)
        self._quoted: dict[str, _QuotedLexemes] = {}

    def _scalar(self, shape: Scalar, canonical: bool, pointer: str = "#") -> str:
        if isinstance(shape, Numbers) or (isinstance(shape, Strings) and shape.verbatim):
            return super()._scalar(shape, canonical, pointer)
        if isinstance(shape, Strings):
            lexemes = [self._quoted.setdefault(quote, _QuotedLexemes(self.lark, quote)) for quote in "'\""]
            return self.lark.terminal(" | ".join(one.lexeme(shape, canonical) for one in lexemes))
        if shape.kind == "string":
            return self._listed(shape.values)
        return with_python_words(super()._scalar(shape, canonical, pointer), shape, self.lark)

    def _member(self, member: Member) -> ListEntry:
        key = self._listed([member.name])
        return ListEntry(f"{key} {self._marks.colon} {self._value(member.value)}", member.required)

    def _listed(self, texts: Sequence[str]) -> str:
        return self.lark.terminal(" | ".join(f"{quoted(text)} | {literal(single_quoted(text))}" for text in texts))


def with_python_words(terminal: str, shape: Scalar, lark: Lark) -> str:
    """The terminal of a shape in JSON, widened by Python's words if it is for booleans or null."""
    if not isinstance(shape, Constants) or shape.kind not in ("boolean", "null"):
        return terminal
    return lark.terminal(" | ".join([terminal, *(literal(repr(value)) for value in shape.values)]))


class _QuotedLexemes(CharacterLexemes):
    """Without `\\u` escapes, a character has the same spellings in every set. So a complement is one of strings."""

    def __init__(self, lark: Lark, quote: str) -> None:
        super().__init__(lark)
        self._quote = quote

    def lexeme(self, shape: Strings, canonical: bool) -> str:
        regex, quote = strings.language(shape), literal(self._quote)
        parts = self._conjuncts(regex, canonical or bool(shape.excluded) or not regex.plain, quote)
        if shape.excluded:
            parts.append(f"~({quote} {self._terminal(rx.either(*map(rx.literal, shape.excluded)), True)} {quote})")
        return self._lark.terminal(" & ".join(parts))

    def _characters(self, chars: CharSet, canonical: bool) -> str:
        as_json, beyond = chars, _BEYOND_JSON
        if self._quote == "'":
            as_json, beyond = charsets.without(chars, charsets.of_text("'")), {**beyond, '"': '"'}
        options = [literal(text) for char, text in beyond.items() if charsets.contains(chars, ord(char))]
        return " | ".join([f"/{spellings(as_json, canonical)}/", *options] if as_json else options)
