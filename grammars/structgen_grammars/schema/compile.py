"""From a schema's text to the Lark rules and guard plan that enforce it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, NotRequired, TypedDict

from structgen_grammars.errors import GrammarError, GrammarLimitError
from structgen_grammars.matching.guard.plan import GuardPlan, make_plan
from structgen_grammars.schema import limits
from structgen_grammars.schema.emit.lengths import check_lengths
from structgen_grammars.schema.emit.punctuation import blanks
from structgen_grammars.schema.emit.writer import RuleWriter
from structgen_grammars.schema.ir.shapes import Quoting, Strings
from structgen_grammars.schema.layout.layouts import Options
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.read.document import SchemaDocument
from structgen_grammars.schema.styles.excluding import ExcludingSpace
from structgen_grammars.schema.styles.space import StyledSpace
from structgen_grammars.schema.styles.table import STYLES
from structgen_grammars.schema.styles.writer import StyledWriter, styled_writer


class StyleNotes(TypedDict):
    """What the guard needs to know of a value that is not JSON."""

    name: str
    json_keys: dict[str, bool]
    tokens: list[int]  # The style's markers that are tokens of their own


class SchemaRules(TypedDict):
    """A lowered schema. It is JSON data."""

    start: str  # The rule for one value. Every other name begins with it, a terminal's in upper case.
    lark: str
    guard: GuardPlan | None
    is_partial: bool  # Its negations, multiples or patterns were too many, so some valid values are never written
    quotings: list[Quoting]  # The kinds of verbatim string in it, whose terminals a source must define
    needed_chars: float  # The most that any one value takes at its shortest
    style: NotRequired[StyleNotes]


class Blueprint(NamedTuple):
    """What a schema's rules were written from, so that they can be written again for one source."""

    space: ValueSpace
    name: str
    padded: bool
    verbatim: list[Strings]
    counts_pieces: bool  # With uniqueItems, it also matters how many pieces there are.
    tokens: Mapping[str, int]


def lower_schema(
    text: str,
    options: Options,
    name: str,
    *,
    padded: bool,
    style: str = "json",
    markers: Mapping[str, int] | None = None,
) -> tuple[SchemaRules, Blueprint]:
    """Lower a schema, or refuse it. If negations multiply out past a limit, only their plainest cases are kept.

    `markers` are the vocabulary's, which a style may write as tokens.
    """
    document, first = SchemaDocument(text), Budget()

    def attempt(budget: Budget, is_partial: bool) -> tuple[SchemaRules, Blueprint]:
        try:
            if style == "json":
                kind = ExcludingSpace if options.excludes else ValueSpace
                return write_rules(kind(document, options, is_partial=is_partial, budget=budget), name, padded, {})
            space = StyledSpace(document, options, style, is_partial=is_partial, budget=budget)
            return write_rules(space, name, padded, STYLES[style].tokens(markers or {}))
        except RecursionError:
            raise limits.exceeded("the schema's required parts are nested too deeply", "MAX_NESTING", "#") from None

    try:
        return attempt(first, is_partial=False)
    except GrammarLimitError:
        if first.could_keep_fewer:
            with suppress(GrammarError):
                return attempt(Budget(), is_partial=True)
        raise


def write_rules(space: ValueSpace, name: str, padded: bool, tokens: Mapping[str, int]) -> tuple[SchemaRules, Blueprint]:
    """With `padded`, flexible whitespace may also stand before and after the value."""

    def new_writer(canonical: bool) -> RuleWriter:
        if isinstance(space, StyledSpace):
            return styled_writer(space, name, canonical, tokens)
        return RuleWriter(space, name, canonical)

    writer = new_writer(canonical=False)
    value = writer.write()
    if writer.unique_series:
        writer = new_writer(canonical=True)
        value = writer.write()
    needed_chars = check_lengths(space, writer.terms)
    if padded and space.options.whitespace == "flexible":
        value = f"{blanks()} {value} {blanks()}"
    rules = SchemaRules(
        start=name,
        lark=writer.lark.text(value),
        guard=make_plan(space, writer),
        is_partial=space.normaliser.is_partial or bool(writer.narrowed),
        quotings=list(dict.fromkeys(shape.verbatim for shape in writer.verbatim)),
        needed_chars=needed_chars,
    )
    if isinstance(space, StyledSpace) and isinstance(writer, StyledWriter):
        rules["style"] = StyleNotes(name=space.name, json_keys=writer.json_keys, tokens=list(tokens.values()))
    return rules, Blueprint(
        space, name, padded, writer.verbatim, bool(writer.verbatim and writer.unique_series), tokens
    )
