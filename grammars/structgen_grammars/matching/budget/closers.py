"""Picks the closer for a constraint."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any

from structgen_grammars.backends.select import schemas_in, whole_expression
from structgen_grammars.constraint import Constraint, Lowered
from structgen_grammars.errors import GrammarError, GrammarLimitError
from structgen_grammars.matching.budget.expression_closer import ExpressionCloser
from structgen_grammars.matching.budget.json_closer import JsonCloser
from structgen_grammars.matching.budget.prices import Prices
from structgen_grammars.matching.budget.styled_closer import StyledCloser
from structgen_grammars.matching.budget.values import Values
from structgen_grammars.matching.budget.work import OPENING_STEPS, OutOfWorkError, Work
from structgen_grammars.schema.handover import PackedSchema
from structgen_grammars.schema.source import Source
from structgen_grammars.schema.styles.space import StyledSpace
from structgen_grammars.syntax.nodes import Json
from structgen_grammars.vocabulary import Vocabulary

# A closer has a `start` state. `read` gives the state after more text, or None if it cannot follow that. `endings`
# gives short texts that should complete the output, and with a greater `variety` also ones that are not the shortest.
# States are immutable, and threads may share a closer.
Closer = JsonCloser | StyledCloser | ExpressionCloser


def no_ending() -> GrammarError:
    """The refusal of a constraint that a budget cannot be kept under."""
    cause = f"finish_within_budget found no complete output to steer to (limit OPENING_STEPS = {OPENING_STEPS:,})"
    return GrammarLimitError(cause, hint="Simplify the constraint, or turn the option off.")


def closer_bytes(lowered: Lowered, source: str | None) -> int:
    """About how much memory a closer holds once it has been used."""
    return 300_000 + 20 * sum(map(len, lowered.spaces)) + 100 * len(lowered.constraint.text) + 50 * len(source or "")


def make_closer(
    constraint: Constraint, schemas: list[PackedSchema], vocabulary: Vocabulary, source: str | None
) -> Closer:
    """`schemas` are those of the constraint, in the order of `Lowered.spaces`."""
    work, root = Work(OPENING_STEPS), whole_expression(constraint)
    by_key = dict(zip(schemas_in(root), schemas, strict=True))
    quoted = None if source is None else Source(source)

    @cache
    def of_schema(key: Hashable) -> JsonCloser | StyledCloser:
        space = by_key[key].space(quoted)
        in_json = JsonCloser(Values(space, vocabulary, quoted, work))
        closer: Any = StyledCloser(in_json, space.style, work) if isinstance(space, StyledSpace) else in_json
        if not closer.endings(closer.start, 1, work):
            raise no_ending()
        return closer

    try:
        if isinstance(root, Json):
            return of_schema(root.key)
        return ExpressionCloser(root, Prices(vocabulary), lambda node: of_schema(node.key), work)
    except OutOfWorkError:
        raise no_ending() from None
