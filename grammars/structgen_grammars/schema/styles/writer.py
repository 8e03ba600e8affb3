"""Writes a styled space's rules. Which members and items there are, and in what order, is left to `RuleWriter`."""

from collections.abc import Mapping, Sequence

from structgen_grammars.schema.emit.punctuation import Brackets, blanks, punctuation
from structgen_grammars.schema.emit.unordered import ListEntry
from structgen_grammars.schema.ir.shapes import Numbers, Scalar
from structgen_grammars.schema.ir.terms import Term
from structgen_grammars.schema.layout.layouts import Extra, Member
from structgen_grammars.schema.styles.base import StyledWriter
from structgen_grammars.schema.styles.elements import ElementWriter
from structgen_grammars.schema.styles.lexemes import Fixed
from structgen_grammars.schema.styles.literals import PythonWriter, with_python_words
from structgen_grammars.schema.styles.space import StyledSpace

__all__ = ["StyledWriter", "styled_writer"]


def styled_writer(space: StyledSpace, prefix: str, canonical: bool, tokens: Mapping[str, int]) -> StyledWriter:
    """`tokens` are the style's markers that are tokens of their own."""
    kind = ElementWriter if space.style.is_markup else CallWriter if space.style.is_call else BareKeyWriter
    return kind(space, prefix, canonical, tokens)


class BareKeyWriter(StyledWriter):
    """JSON with other strings and keys. Its standard spelling has no spaces."""

    def __init__(self, space: StyledSpace, prefix: str, canonical: bool, tokens: Mapping[str, int]) -> None:
        super().__init__(space, prefix, canonical, tokens)
        if not self._flexible:
            self._marks = punctuation("compact", self.lark)

    def _scalar(self, shape: Scalar, canonical: bool, pointer: str = "#") -> str:
        if isinstance(shape, Numbers) or shape.kind != "string":
            terminal = super()._scalar(shape, canonical, pointer)
            is_widened = self._style.python and not self._canonical  # The guard would tell `None` from `null`.
            return with_python_words(terminal, shape, self.lark) if is_widened else terminal
        quote, lexeme = Fixed(self._style.closing), self._markup.lexeme
        endings = (lexeme(text, quote) for text in (self._raw(shape, self._texts), *self._quick(shape)))
        return self.lark.rule(f"{lexeme(quote)} ({' | '.join(endings)})")

    def _member(self, member: Member) -> ListEntry:
        return ListEntry(self._pair(self._keys.listed(member.name), member.value), member.required)

    def _extras(self, extras: Sequence[Extra]) -> str:
        return self.lark.rule(" | ".join(self._pair(self._any_key(e), e.value) for e in extras)) if extras else ""

    def _pair(self, key: str, value: Term) -> str:
        return f"{self._markup.lexeme(key, self._marks.colon)} {self._value(value)}"


class CallWriter(StyledWriter):
    """Keyword arguments in parentheses, whose values are Python's literals."""

    def __init__(self, space: StyledSpace, prefix: str, canonical: bool, tokens: Mapping[str, int]) -> None:
        super().__init__(space, prefix, canonical, tokens)
        self._literals = PythonWriter(space, prefix, canonical)
        self._share_tables(self._literals)
        gap = blanks(space.options.max_whitespace) * self._flexible
        parentheses = Brackets(self.lark.terminal(f'"(" {gap}'), self.lark.terminal(f'{gap} ")"'), '")"')
        self._marks = self._marks._replace(braces=parentheses)

    def write(self) -> str:
        root = self._space.root
        start = " | ".join(self._layout(layout, root) for layout in self._space.choices(root))
        self._literals.finish()
        self.terms[root] = ""
        return start

    def _member(self, member: Member) -> ListEntry:
        return ListEntry(self._keyword(self._keys.listed(member.name), member.value), member.required)

    def _extras(self, extras: Sequence[Extra]) -> str:
        return self.lark.rule(" | ".join(self._keyword(self._any_key(e), e.value) for e in extras)) if extras else ""

    def _keyword(self, key: str, value: Term) -> str:
        return f"{self._markup.lexeme(key, Fixed('='))} {self._literals._value(value)}"
