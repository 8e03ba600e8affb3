"""Refuses values that are long even at their shortest: llguidance works out a forced run in one go, mid-decoding."""

from __future__ import annotations

from collections.abc import Iterable

from structgen_grammars.schema import limits, strings
from structgen_grammars.schema.layouts import Layout, Record, Series
from structgen_grammars.schema.shapes import Constants, Strings
from structgen_grammars.schema.space import ValueSpace
from structgen_grammars.schema.terms import Term


def check_lengths(space: ValueSpace, terms: Iterable[Term]) -> None:
    known: dict[Term, float] = {}

    def of_term(term: Term) -> float:
        """A lower bound on the characters of a value."""
        if term not in known:
            known[term] = 1
            lengths = list(map(of_layout, space.choices(term)))
            if max(lengths) > limits.MAX_SHORTEST_CHARS:
                raise limits.exceeded("even the shortest value is too long", "MAX_SHORTEST_CHARS", term.pointer)
            known[term] = min(lengths)
        return known[term]

    def of_layout(layout: Layout) -> float:
        match layout:
            case Record(ordered=ordered, unordered=unordered):
                return 1 + sum(
                    len(name) + 4 + of_term(value) for name, value, required in ordered + unordered if required
                )
            case Series(shape=shape):
                length = 1 + sum(of_term(item) + 1 for item in shape.prefix[: shape.min_items])
                more = shape.min_items - len(shape.prefix)
                return length + more * (of_term(shape.rest) + 1) if more > 0 else length
            case Strings(patterns=patterns):
                return 2 + (strings.language(layout).shortest if patterns else layout.min_length)
            case Constants(kind="string", values=values):
                return 2 + min(map(len, values))
        return 1

    for term in terms:
        of_term(term)
