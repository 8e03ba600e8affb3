"""Walks a value space and writes a rule for each term."""

import json
import math
from collections.abc import Sequence

from structgen_grammars.schema.emit.lark import Lark, literal, times
from structgen_grammars.schema.emit.number_lexemes import listed_numbers, needs_graph, number_lexeme, plainest
from structgen_grammars.schema.emit.punctuation import Brackets, punctuation
from structgen_grammars.schema.emit.string_forms import StringForms
from structgen_grammars.schema.emit.string_lexemes import StringLexemes, quoted
from structgen_grammars.schema.emit.unordered import MAX_BITS, ListEntries, ListEntry, UnorderedWriter
from structgen_grammars.schema.ir import numbers
from structgen_grammars.schema.ir.shapes import Arrays, Constants, Numbers, Scalar, Strings
from structgen_grammars.schema.ir.terms import NEVER, Term, followed
from structgen_grammars.schema.layout.layouts import Extra, Layout, Member, RecordLayout, SeriesLayout
from structgen_grammars.schema.layout.space import ValueSpace

_WORDS: dict[object, str] = {value: literal(json.dumps(value)) for value in (True, False, None)}


class RuleWriter:
    """With `canonical`, every string has one spelling, so that the guard can compare strings by their bytes."""

    def __init__(self, space: ValueSpace, prefix: str, canonical: bool) -> None:
        self.lark = Lark(prefix)
        self.verbatim: list[Strings] = []
        # What the grammar leaves to the guard, by the id of the layout.
        self.open_records: dict[int, RecordLayout] = {}
        self.crowded_records: set[int] = set()
        self.unique_series: set[int] = set()
        self.narrowed: set[Numbers | Strings] = set()  # Shapes that are written in part, to keep the lexer small
        self._space = space
        self._canonical = canonical
        self._flexible = space.options.whitespace == "flexible"
        self._marks = punctuation(space.options.whitespace, self.lark, space.options.max_whitespace)
        self._strings = StringLexemes(self.lark)
        self._forms = StringForms(space.normaliser.automata, self.narrowed)
        self._graphs: dict[Term, list[Numbers]] = {}  # The shapes with a graph of remainders that are written
        self._num_rivals: dict[Numbers, int] = {}
        self.terms: dict[Term, str] = {}  # The rule or terminal of each
        self._lexemes: dict[tuple[Numbers | Strings, bool], str] = {}
        self._unwritten: list[tuple[str, Term]] = []

    def write(self) -> str:
        """Write all rules, and return the Lark text that matches the root."""
        start = self._value(self._space.root)
        self.finish()
        return start

    def finish(self) -> None:
        """Write the rules that have been referred to."""
        while self._unwritten:
            name, term = self._unwritten.pop()
            options = dict.fromkeys(self._layout(layout, term) for layout in self._space.choices(term))
            self.lark.define(name, " | ".join(options))

    def _value(self, term: Term) -> str:
        term = followed(term)
        if term not in self.terms:
            choices = self._space.choices(term)
            if len(choices) == 1 and not isinstance(choices[0], RecordLayout | SeriesLayout):
                self.terms[term] = self._layout(choices[0], term)
            else:
                self.terms[term] = self.lark.reserve()
                self._unwritten.append((self.terms[term], term))
        return self.terms[term]

    def _layout(self, layout: Layout, term: Term) -> str:
        layout = self._among_rivals(layout, term)
        if isinstance(layout, RecordLayout):
            return self._record(layout)
        if isinstance(layout, SeriesLayout):
            return self._series(layout)
        return self._scalar(layout, self._canonical, term.pointer)

    def _among_rivals(self, shape: Layout, term: Term) -> Layout:
        """The shape as it is written, given that the lexer must follow all the term's choices at once."""
        if isinstance(shape, Numbers) and needs_graph(shape):
            if term not in self._graphs:
                rivals = [s for s in self._space.choices(term) if isinstance(s, Numbers) and needs_graph(s)]
                kept = self._graphs[term] = plainest(rivals)
                self._num_rivals.update(dict.fromkeys(kept, len(kept)))
                self.narrowed.update(set(rivals).difference(kept))
            return shape if shape in self._graphs[term] else self._graphs[term][0]
        if isinstance(shape, Strings) and (shape.patterns or shape.barred):
            return self._forms.choose(shape, self._space.choices(term), term.pointer)
        return shape

    def _scalar(self, shape: Scalar, canonical: bool, pointer: str = "#") -> str:
        if isinstance(shape, Constants):
            if shape.kind == "number":
                texts = listed_numbers(shape, self._flexible)
            else:
                texts = [quoted(v) if isinstance(v, str) else _WORDS[v] for v in shape.values]
            return texts[0] if len(texts) == 1 else self.lark.terminal(" | ".join(texts))
        if (shape, canonical) not in self._lexemes:
            if isinstance(shape, Numbers):
                num_rivals = self._num_rivals.get(shape, 1)
                lexeme, is_narrowed = number_lexeme(shape, self._flexible, self.lark, pointer, num_rivals)
                self._lexemes[shape, canonical] = lexeme
                self.narrowed.update([shape] * is_narrowed)
            else:
                self._lexemes[shape, canonical] = self._strings.lexeme(shape, canonical)
                if shape.verbatim:
                    self.verbatim.append(shape)
        return self._lexemes[shape, canonical]

    def _record(self, record: RecordLayout) -> str:
        entries = ListEntries(
            ordered=list(map(self._member, record.ordered)),
            unordered=list(map(self._member, record.unordered)),
            repeatable=self._extras(record.extras),
            witnesses=list(map(self._extras, record.witnesses)),
            joint_witness=self._extras(record.joint_witnesses),
            min_optional=record.min_optional,
            max_optional=record.max_optional,
            max_early=record.max_early_extras,
        )
        is_crowded = entries.is_crowded
        if record.extras or is_crowded:
            self.open_records[id(record)] = record
        if is_crowded:
            self.crowded_records.add(id(record))
        has_required = any(entry.required for entry in entries.ordered)
        is_counted = record.max_optional < math.inf or record.min_optional > (not has_required)
        if record.unordered or record.witnesses or is_counted:
            return UnorderedWriter(entries, self.lark, self._marks.comma, self._marks.braces).write()
        listed = list(entries.ordered)
        if entries.repeatable:
            listed.append(ListEntry(f"{entries.repeatable} ({self._marks.comma} {entries.repeatable})*", False))
        return _enclose(self._marks.braces, self._in_order(listed), not has_required and not record.min_optional)

    def _member(self, member: Member) -> ListEntry:
        return ListEntry(f"{quoted(member.name)} {self._marks.colon} {self._value(member.value)}", member.required)

    def _extras(self, extras: Sequence[Extra]) -> str:
        options = [
            f"{self._key(key, extra)} {self._marks.colon} {self._value(extra.value)}"
            for extra in extras
            for key in extra.keys
        ]
        return self.lark.rule(" | ".join(options)) if options else ""

    def _key(self, key: Constants | Strings, extra: Extra) -> str:
        if isinstance(key, Strings) and (key.patterns or key.barred):
            key = self._forms.choose(key, extra.keys, extra.value.pointer)
        return self._scalar(key, canonical=True)

    def _in_order(self, entries: Sequence[ListEntry]) -> str:
        """At least one of the entries, and all that are required."""
        comma = self._marks.comma
        anchor = next((index for index, entry in enumerate(entries) if entry.required), None)
        if anchor is None:
            return self._some_of([entry.text for entry in entries])
        before = [f"({entry.text} {comma})?" for entry in entries[:anchor]]
        after = [f"{comma} {text}" if required else f"({comma} {text})?" for text, required in entries[anchor + 1 :]]
        return " ".join([*before, entries[anchor].text, *after])

    def _some_of(self, texts: list[str]) -> str:
        """One or more, in their order. The rules nest only as deep as the logarithm of their number."""
        if len(texts) <= 1:
            return "".join(texts)
        middle = len(texts) // 2
        second = self._some_of(texts[middle:])
        second = self.lark.rule(second) if len(texts) - middle == 1 else second
        return self.lark.rule(f"{self._some_of(texts[:middle])} ({self._marks.comma} {second})? | {second}")

    def _series(self, series: SeriesLayout) -> str:
        shape, comma = series.shape, self._marks.comma
        if shape.unique and not shape.prefix and not series.stages and (listed := self._listed_items(shape.rest)):
            most = shape.max_items if shape.max_items < len(listed) else math.inf
            entries = ListEntries(unordered=listed, min_optional=shape.min_items, max_optional=most)
            if not entries.is_crowded:
                return UnorderedWriter(entries, self.lark, comma, self._marks.brackets).write()
        if shape.unique:
            self.unique_series.add(id(series))
        if series.stages:
            return self._counted_series(series)
        return _enclose(self._marks.brackets, self._items(shape), shape.min_items == 0)

    def _items(self, shape: Arrays) -> str:
        """One item or more."""
        comma, leading = self._marks.comma, shape.prefix or (shape.rest,)
        if shape.max_items == 0:
            return ""
        tail = ""
        if shape.rest is not NEVER and shape.max_items > len(leading):
            count = times(max(0, shape.min_items - len(leading)), shape.max_items - len(leading))
            tail = f"({comma} {self._value(shape.rest)}){count}"
        num_required = max(1, shape.min_items)
        for item in reversed(leading[num_required:]):
            tail = self.lark.rule(f"{comma} {self._value(item)} {tail}") + "?"
        return f" {comma} ".join(map(self._value, leading[:num_required])) + f" {tail}"

    def _counted_series(self, series: SeriesLayout) -> str:
        """A rule for each stage, whose parameter is the number of items so far."""
        shape, stages, brackets = series.shape, series.stages, self._marks.brackets
        names = [self.lark.reserve() for _ in stages]
        first = [brackets.closing_at_once] * (stages[0].fewest == 0 == shape.min_items)
        for name, stage in zip(names, stages, strict=True):
            options = [f"{brackets.closing} %if ge(_, {shape.min_items})"] * (stage.fewest == 0)
            for item, target in stage.moves:
                least = int(max(0, shape.min_items - 1 - stages[target].most))
                most = int(min(shape.max_items, 2**40) - 1 - stages[target].fewest)
                step = f"{self._value(item)} {self._way_back(name) if names[target] == name else names[target]}"
                if least <= most:
                    options.append(f"{self._marks.comma} {step}::incr(_) %if and(ge(_, {least}), le(_, {most}))")
                if name == names[0] and least == 0 <= most:
                    first.append(f"{self._value(item)} {names[target]}::1")
            self.lark.define(name, " | ".join(options) or f"{brackets.closing} %if lt(_, 0)", parametric=True)
        return f"{brackets.opening} ({' | '.join(first)})"

    def _way_back(self, name: str) -> str:
        """Another name for a parametric rule. llguidance cannot change the parameter of a rule that it is loading."""
        alias = self.lark.reserve()
        self.lark.define(alias, f"{name}::_ %if ge(_, 0)", parametric=True)
        return alias

    def _listed_items(self, term: Term) -> list[ListEntry]:
        """An entry for each value of a term, if they are few and scalar."""
        texts = []
        for choice in self._space.choices(term):
            if isinstance(choice, Numbers) and choice.step == 1:
                choice = Constants("number", tuple(numbers.examples(choice, MAX_BITS + 1)), choice.bare_integers)
            if not isinstance(choice, Constants) or len(choice.values) > MAX_BITS:
                return []
            texts += [((choice.kind, value), choice._replace(values=(value,))) for value in choice.values]
        return [ListEntry(self._scalar(single, canonical=True), False) for single in dict(texts).values()]


def _enclose(brackets: Brackets, inside: str, may_be_empty: bool) -> str:
    options = [f"{inside} {brackets.closing}"] * bool(inside) + [brackets.closing_at_once] * may_be_empty
    return f"{brackets.opening} ({' | '.join(options)})" if len(options) > 1 else f"{brackets.opening} {options[0]}"
