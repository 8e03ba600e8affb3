"""From a schema's text to the Lark rules and guard plan that enforce it."""

from __future__ import annotations

from contextlib import suppress
from typing import TypedDict

from structgen_grammars.errors import GrammarError, GrammarLimitError
from structgen_grammars.matching.guard.plan import GuardPlan, make_plan
from structgen_grammars.schema import limits
from structgen_grammars.schema.emit.lengths import check_lengths
from structgen_grammars.schema.emit.punctuation import WHITESPACE
from structgen_grammars.schema.emit.writer import Writer
from structgen_grammars.schema.ir.shapes import Quoting
from structgen_grammars.schema.layout.layouts import Options
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.read.document import Document
from structgen_grammars.schema.source import Source


class SchemaRules(TypedDict):
    """A lowered schema. It is JSON data."""

    start: str  # The rule for one value. Every other name begins with it, a terminal's in upper case.
    lark: str
    guard: GuardPlan | None
    is_partial: bool  # Its negations were too many to multiply out, so some valid values are never written
    quotings: list[Quoting]  # The kinds of verbatim string in it, whose terminals a source must define
    # The rules hold for any source that has a piece no longer than this. With None, they depend on the source more.
    quote_length: int | None


def lower_schema(text: str, options: Options, name: str, *, padded: bool, source: Source | None = None) -> SchemaRules:
    """Lower a schema, or refuse it. With `padded`, flexible whitespace may also stand before and after the value."""
    return _lower(Document(text), options, name, padded, source)[1]


def written_space(text: str, options: Options, source: Source | None = None) -> ValueSpace:
    """The value space that `lower_schema` writes its rules from."""
    return _lower(Document(text), options, "json", False, source)[0]


def _lower(
    document: Document, options: Options, name: str, padded: bool, source: Source | None
) -> tuple[ValueSpace, SchemaRules]:
    """Exactly, or if negations multiply out past a limit, with only the plainest ways to satisfy them."""

    def attempt(budget: Budget, is_partial: bool) -> tuple[ValueSpace, SchemaRules]:
        try:
            space = ValueSpace(document, options, source, is_partial=is_partial, budget=budget)
            return space, _rules(space, name, padded)
        except RecursionError:
            raise limits.exceeded("the schema's required parts are nested too deeply", "MAX_NESTING", "#") from None

    first = Budget()
    try:
        return attempt(first, is_partial=False)
    except GrammarLimitError:
        if first.could_keep_fewer:
            with suppress(GrammarError):
                return attempt(Budget(), is_partial=True)
        raise


def _rules(space: ValueSpace, name: str, padded: bool) -> SchemaRules:
    writer = Writer(space, name, canonical=False)
    value = writer.write()
    if writer.unique_series:
        writer = Writer(space, name, canonical=True)
        value = writer.write()
    check_lengths(space, writer.terms)
    if padded and space.options.whitespace == "flexible":
        value = f"{WHITESPACE}? {value} {WHITESPACE}?"
    return SchemaRules(
        start=name,
        lark=writer.lark.text(value),
        guard=make_plan(space, writer),
        is_partial=space.normaliser.is_partial,
        quotings=list(dict.fromkeys(shape.verbatim for shape in writer.verbatim)),
        quote_length=_quote_length(writer),
    )


def _quote_length(writer: Writer) -> int | None:
    shapes = writer.verbatim
    if writer.unique_series or any(s.patterns or s.barred or s.excluded or s.min_length > 1 for s in shapes):
        return None
    return int(min([2**31, *(shape.max_length for shape in shapes)]))
