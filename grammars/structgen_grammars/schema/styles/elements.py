"""Writes the rules of a style that is markup."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from structgen_grammars.errors import UnsupportedSchemaError
from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.schema.emit.lark import literal
from structgen_grammars.schema.emit.punctuation import Brackets, Punctuation, blanks
from structgen_grammars.schema.emit.string_lexemes import ANY_BYTES
from structgen_grammars.schema.emit.unordered import ListEntry
from structgen_grammars.schema.emit.writer import RuleWriter
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Constants, Numbers, Pattern, Scalar, Strings
from structgen_grammars.schema.ir.terms import ALWAYS, Term, followed
from structgen_grammars.schema.layout.layouts import Extra, Layout, Member, RecordLayout, SeriesLayout
from structgen_grammars.schema.styles.base import StyledWriter
from structgen_grammars.schema.styles.lexemes import Fixed
from structgen_grammars.schema.styles.literals import PythonWriter, with_python_words
from structgen_grammars.schema.styles.space import StyledSpace, may_hold
from structgen_grammars.schema.styles.table import BLANKS, GAP, KEY, TYPE, pieces

_NOTHING = Brackets("", '""', '""')
_NEWLINE_AT_AN_END = r"/\n(?s:.*)|(?s:.*)\n/"
_BLANKS = rx.repeat(rx.one_of(charsets.of_text(BLANKS)), 0, math.inf)
_LIKE_JSON = rx.sequence(_BLANKS, rx.one_of(charsets.of_text("[{")), rx.ANYTHING)


class _InnerJsonWriter(RuleWriter):
    """JSON inside an element. What is barred from a string is barred from its spelling, so escapes stay allowed."""

    _space: StyledSpace

    def _scalar(self, shape: Scalar, canonical: bool, pointer: str = "#") -> str:
        (barred,) = self._space.anything.barred
        if not isinstance(shape, Strings) or barred not in shape.barred or canonical or shape.verbatim:
            return super()._scalar(shape, canonical, pointer)
        free = super()._scalar(shape._replace(barred=tuple(p for p in shape.barred if p != barred)), False, pointer)
        return self.lark.terminal(f"{free} & ~(/(?s:.*)/ ({' | '.join(map(literal, self._space.barred))}) {ANY_BYTES})")


class _InnerPythonWriter(_InnerJsonWriter, PythonWriter):
    """The same for Python's literals."""


class ElementWriter(StyledWriter):
    """Objects and arrays as runs of elements. Whitespace after the root's last element is left to what follows."""

    def __init__(self, space: StyledSpace, prefix: str, canonical: bool, tokens: Mapping[str, int]) -> None:
        super().__init__(space, prefix, canonical, tokens)
        has_literals = self._style.python and not _may_be_guarded_inside(space)  # There the guard reads only JSON.
        self._json = (_InnerPythonWriter if has_literals else _InnerJsonWriter)(space, prefix, canonical)
        self._share_tables(self._json)
        self._marks = Punctuation("", "", _NOTHING, _NOTHING)
        self._gap = self.lark.terminal(blanks(space.options.max_whitespace))
        self._seen: dict[Term, None] = {space.root: None}
        self._contents: dict[int, str] = {}  # The rule for what is inside an array or object, by the layout's id
        self._unfilled: list[tuple[str, Layout, Term]] = []

    def write(self) -> str:
        root = self._space.root
        if not (self._style.types or self._style.item):
            self._find_json_keys([layout for layout in self._space.choices(root) if isinstance(layout, RecordLayout)])
        start = " | ".join(self._run(layout, root) for layout in self._space.choices(root))
        while self._unfilled:
            name, layout, term = self._unfilled.pop()
            self.lark.define(name, self._run(layout, term) if self._style.item else self._json._layout(layout, term))
        self._json.finish()
        self.terms.update({term: "" for term in self._seen if term not in self.terms})
        return start

    def _run(self, layout: Layout, term: Term) -> str:
        """The elements of an array or object."""
        if not self._style.closes_by_name:
            return self._layout(layout, term)
        if isinstance(layout, RecordLayout):
            layout = self._named_only(layout, term)
        body = self._layout(layout, term)
        if self.unique_series:
            cause = "this style enforces uniqueItems only on a few listed values"
            raise UnsupportedSchemaError(cause, term.pointer, "uniqueItems", "Drop it, or give the items an enum.")
        if self.open_records:
            cause = "this style cannot keep so many keys in any order from repeating"
            raise UnsupportedSchemaError(cause, term.pointer, "properties", 'Use key_order "schema".')
        return body

    def _named_only(self, record: RecordLayout, term: Term) -> RecordLayout:
        """No grammar can make a free key close as it opened. That is refused where such keys are all there is."""
        is_short = record.min_optional > sum(not member.required for member in record.members)
        is_any_call = term is self._space.root and all(extra.value is ALWAYS for extra in record.extras)
        is_map = record.extras and not record.members and len(self._space.choices(term)) == 1 and not is_any_call
        if record.witnesses or is_short or is_map:
            cause = "this style repeats a key where its element closes, so it cannot enforce keys that have no name"
            raise UnsupportedSchemaError(cause, term.pointer, "additionalProperties", "List them under properties.")
        return record._replace(extras=())

    def _member(self, member: Member) -> ListEntry:
        key, holds_json = self._keys.listed(member.name), self.json_keys.get(member.name, False)
        return ListEntry(self._element(self._style.opening, key, member.value, holds_json=holds_json), member.required)

    def _extras(self, extras: Sequence[Extra]) -> str:
        opening, holds_json = self._style.opening, self.json_keys.get("", False)
        options = [self._element(opening, self._any_key(extra), extra.value, holds_json=holds_json) for extra in extras]
        return self.lark.rule(" | ".join(options)) if options else ""

    def _find_json_keys(self, records: list[RecordLayout]) -> None:
        """Neither the lexer nor the guard knows which branch it is in, so a bracket means the same in all of them."""

        def needs_json(entry: Member | Extra) -> bool:
            choices = self._space.choices(entry.value)
            return self._space.anything not in choices and any(map(_is_compound, choices))

        named = {member.name for record in records for member in record.members if needs_json(member)}
        extras = [[*record.extras, *chain(*record.witnesses), *record.joint_witnesses] for record in records]
        # The names of each record that takes other keys too
        open_names = [{m.name for m in record.members} for record, own in zip(records, extras, strict=True) if own]
        in_extras = any(map(needs_json, chain(*extras))) or not all(named <= names for names in open_names)
        never_extra = set.intersection(*open_names) if open_names else set()
        for member in (member for record in records for member in record.members):
            self.json_keys[member.name] = member.name in named or (in_extras and member.name not in never_extra)
        self.json_keys[""] = in_extras

    def _value(self, term: Term) -> str:
        """An item."""
        return self._element(self._style.item, self._keys.listed(self._style.item_key), term)

    def _scalar(self, shape: Scalar, canonical: bool, pointer: str = "#") -> str:
        """One of the listed items of a unique array."""
        return self._element(self._style.item, self._keys.listed(self._style.item_key), ALWAYS, [shape])

    def _element(
        self, opening: str, key: str, term: Term, choices: Sequence[Layout] = (), *, holds_json: bool = False
    ) -> str:
        term = followed(term)
        if not choices:
            self._seen[term] = None
        by_type = defaultdict(list)
        for layout in choices or self._space.choices(term):
            by_type[self._style.types.get(layout.kind, "")].append(layout)
        options = []
        for name, layouts in by_type.items():
            slots: dict[str, Fixed | str] = {KEY: key, TYPE: Fixed(name), GAP: self._gap}
            head, closing = ([slots.get(p, Fixed(p)) for p in pieces(text)] for text in (opening, self._style.closing))
            layouts = [self._among_rivals(layout, term) for layout in layouts]
            endings = dict.fromkeys(self._ending(layout, term, closing) for layout in self._apart(layouts, holds_json))
            options.append(f"{self._markup.lexeme(self._gap, *head)} {self.lark.rule(' | '.join(endings))}")
        return self.lark.rule(" | ".join(options))

    def _apart(self, layouts: list[Layout], holds_json: bool) -> list[Layout]:
        """Where nothing marks a string as one, the lexer would read an array or object as the start of a string."""
        if holds_json:
            return [self._unlike_json(layout) if isinstance(layout, Strings) else layout for layout in layouts]
        if self._space.anything in layouts:  # Every other value's text is a string too.
            return [self._space.anything, *(layout for layout in layouts if self._style.item and _is_compound(layout))]
        return layouts

    def _unlike_json(self, shape: Strings) -> Strings:
        narrow = shape._replace(barred=(*shape.barred, Pattern(_LIKE_JSON, _LIKE_JSON)))
        return shape if shape.verbatim or strings.is_empty(narrow, self._space.normaliser.automata) else narrow

    def _ending(self, layout: Layout, term: Term, closing: list[Fixed | str]) -> str:
        """A value, and the closing after it."""
        gap, lexeme = self._gap, self._markup.lexeme
        if isinstance(layout, RecordLayout | SeriesLayout):
            if id(layout) not in self._contents:
                self._contents[id(layout)] = self.lark.reserve()
                self._unfilled.append((self._contents[id(layout)], layout, term))
            return f"{'' if self._style.item else gap} {self._contents[id(layout)]} {lexeme(gap, *closing)}"
        if isinstance(layout, Numbers) or layout.kind != "string":
            gap = "" if self._style.is_tight else gap
            word = self._json._scalar(layout, self._canonical, term.pointer)
            return lexeme(
                gap, with_python_words(word, layout, self.lark) if self._style.python else word, gap, *closing
            )
        pad = [Fixed("\n")] * self._style.newlines
        quick = [lexeme(*pad, text, *pad, *closing) for text in self._quick(layout)]
        return " | ".join([lexeme(self._string(layout), *closing), *quick])

    def _string(self, shape: Constants | Strings) -> str:
        text = self._raw(shape, self._texts)
        if not self._style.newlines or shape == self._space.anything:
            return text
        if not may_hold(shape, "\n"):
            return rf'"\n"? {text} "\n"?'
        inner = self.lark.terminal(f"{text} & ~{_NEWLINE_AT_AN_END}")
        return self.lark.terminal(rf'"\n" {text} "\n" | "\n"? {inner} "\n"?')


def _may_be_guarded_inside(space: StyledSpace) -> bool:
    """Whether an array or object below the root may have keys or items that the guard must compare."""
    pending, seen = [space.root], set()
    while pending:
        term = followed(pending.pop())
        for layout in () if term in seen else space.choices(term):
            if isinstance(layout, RecordLayout):
                if term is not space.root and (layout.unordered or layout.extra_values()):
                    return True
                pending += layout.values()
            elif isinstance(layout, SeriesLayout):
                if layout.shape.unique or layout.stages:
                    return True
                pending += [*layout.shape.prefix, layout.shape.rest]
        seen.add(term)
    return False


def _is_compound(layout: Layout) -> bool:
    return isinstance(layout, RecordLayout | SeriesLayout)
