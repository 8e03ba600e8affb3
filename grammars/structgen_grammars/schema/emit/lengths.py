"""Refuses values that are too long at their shortest: llguidance works out a forced run in one go, mid-decoding."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from structgen_grammars.schema import limits
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Constants, Numbers, Scalar
from structgen_grammars.schema.ir.terms import Term
from structgen_grammars.schema.layout.layouts import Layout, RecordLayout, SeriesLayout
from structgen_grammars.schema.layout.space import ValueSpace


class _Size(NamedTuple):
    chars: float  # A lower bound on the length of the text
    forced_values: int  # How many values in it have no alternative


_LEAST = _Size(1, 0)
_forced_values = attrgetter("forced_values")


def check_lengths(space: ValueSpace, terms: Iterable[Term]) -> float:
    """Returns the most characters that any one value needs."""
    known: dict[Term, _Size] = {}
    lengths: list[float] = []

    def of_term(term: Term) -> _Size:
        if term not in known:
            known[term] = _LEAST
            sizes = sorted([of_layout(layout, term.pointer) for layout in space.choices(term)])
            lengths.append(sizes[-1].chars)
            if lengths[-1] > limits.MAX_SHORTEST_CHARS:
                raise limits.exceeded("even the shortest value is too long", "MAX_SHORTEST_CHARS", term.pointer)
            if max(map(_forced_values, sizes)) > limits.MAX_FORCED_VALUES:
                raise limits.exceeded("too much of the value is fixed", "MAX_FORCED_VALUES", term.pointer)
            known[term] = sizes[0]
        return known[term]

    def of_layout(layout: Layout, pointer: str) -> _Size:
        if not isinstance(layout, RecordLayout | SeriesLayout):
            return _of_scalar(layout, pointer)
        chars: float = 1
        forced_values = 0
        for key, term, count in _required_parts(layout):
            size = of_term(term)
            chars += (len(key) + size.chars + 1) * count
            forced_values += size.forced_values * count
        return _Size(chars, forced_values or int(_is_empty(layout)))

    for term in terms:
        of_term(term)
    return max(lengths, default=0)


def _required_parts(layout: RecordLayout | SeriesLayout) -> list[tuple[str, Term, int]]:
    """The key of each, which for an item is empty, its term, and how many times it stands."""
    if isinstance(layout, RecordLayout):
        return [(member.name, member.value, 1) for member in layout.members if member.required]
    shape = layout.shape
    more = shape.min_items - len(shape.prefix)
    return [("", item, 1) for item in shape.prefix[: shape.min_items]] + [("", shape.rest, more)] * (more > 0)


def _is_empty(layout: RecordLayout | SeriesLayout) -> bool:
    if isinstance(layout, SeriesLayout):
        return layout.shape.max_items == 0
    return not (layout.members or layout.extras)


def _of_scalar(shape: Scalar, pointer: str) -> _Size:
    if isinstance(shape, Constants):
        return _Size(min(map(len, shape.values)) if shape.kind == "string" else 1, len(shape.values) == 1)
    if isinstance(shape, Numbers):
        return _Size(1, shape.low is not None and shape.low == shape.high)
    shortest = strings.language(shape).shortest if shape.patterns else shape.min_length
    if shortest > limits.MAX_MIN_COUNT:
        raise limits.exceeded("the pattern needs too long a string", "MAX_MIN_COUNT", pointer)
    return _Size(shortest, shape.max_length == 0)
