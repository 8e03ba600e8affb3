"""From a schema's text to the Lark rules and guard plan that enforce it."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple, TypedDict

from structgen_grammars.errors import GrammarError, GrammarLimitError
from structgen_grammars.matching.guard.plan import GuardPlan, make_plan
from structgen_grammars.schema import limits
from structgen_grammars.schema.emit.lengths import check_lengths
from structgen_grammars.schema.emit.punctuation import WHITESPACE
from structgen_grammars.schema.emit.writer import RuleWriter
from structgen_grammars.schema.ir.shapes import Quoting, Strings
from structgen_grammars.schema.layout.layouts import Options
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.read.document import SchemaDocument


class SchemaRules(TypedDict):
    """A lowered schema. It is JSON data."""

    start: str  # The rule for one value. Every other name begins with it, a terminal's in upper case.
    lark: str
    guard: GuardPlan | None
    is_partial: bool  # Its negations were too many to multiply out, so some valid values are never written
    quotings: list[Quoting]  # The kinds of verbatim string in it, whose terminals a source must define
    needed_chars: float  # The most that any one value takes at its shortest


class Blueprint(NamedTuple):
    """What a schema's rules were written from, so that they can be written again for one source."""

    space: ValueSpace
    name: str
    padded: bool
    verbatim: list[Strings]
    counts_pieces: bool  # With uniqueItems, it also matters how many pieces there are.


def lower_schema(text: str, options: Options, name: str, *, padded: bool) -> tuple[SchemaRules, Blueprint]:
    """Lower a schema, or refuse it. If negations multiply out past a limit, only their plainest cases are kept."""
    document, first = SchemaDocument(text), Budget()

    def attempt(budget: Budget, is_partial: bool) -> tuple[SchemaRules, Blueprint]:
        try:
            return write_rules(ValueSpace(document, options, is_partial=is_partial, budget=budget), name, padded)
        except RecursionError:
            raise limits.exceeded("the schema's required parts are nested too deeply", "MAX_NESTING", "#") from None

    try:
        return attempt(first, is_partial=False)
    except GrammarLimitError:
        if first.could_keep_fewer:
            with suppress(GrammarError):
                return attempt(Budget(), is_partial=True)
        raise


def write_rules(space: ValueSpace, name: str, padded: bool) -> tuple[SchemaRules, Blueprint]:
    """With `padded`, flexible whitespace may also stand before and after the value."""
    writer = RuleWriter(space, name, canonical=False)
    value = writer.write()
    if writer.unique_series:
        writer = RuleWriter(space, name, canonical=True)
        value = writer.write()
    needed_chars = check_lengths(space, writer.terms)
    if padded and space.options.whitespace == "flexible":
        value = f"{WHITESPACE}? {value} {WHITESPACE}?"
    rules = SchemaRules(
        start=name,
        lark=writer.lark.text(value),
        guard=make_plan(space, writer),
        is_partial=space.normaliser.is_partial,
        quotings=list(dict.fromkeys(shape.verbatim for shape in writer.verbatim)),
        needed_chars=needed_chars,
    )
    return rules, Blueprint(space, name, padded, writer.verbatim, bool(writer.verbatim and writer.unique_series))
