"""Refuses values that are too long at their shortest: llguidance works out a forced run in one go, mid-decoding."""

from __future__ import annotations

from collections.abc import Iterable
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


def check_lengths(space: ValueSpace, terms: Iterable[Term]) -> float:
    """Returns the most characters that any one value needs."""
    known: dict[Term, _Size] = {}
    lengths: list[float] = []

    def of_term(term: Term) -> _Size:
        if term not in known:
            known[term] = _Size(1, 0)
            sizes = [of_layout(layout, term.pointer) for layout in space.choices(term)]
            lengths.append(max(size.chars for size in sizes))
            if lengths[-1] > limits.MAX_SHORTEST_CHARS:
                raise limits.exceeded("even the shortest value is too long", "MAX_SHORTEST_CHARS", term.pointer)
            if max(size.forced_values for size in sizes) > limits.MAX_FORCED_VALUES:
                raise limits.exceeded("too much of the value is fixed", "MAX_FORCED_VALUES", term.pointer)
            known[term] = min(sizes)
        return known[term]

    def of_layout(layout: Layout, pointer: str) -> _Size:
        if not isinstance(layout, RecordLayout | SeriesLayout):
            return _of_scalar(layout, pointer)
        parts = [(of_term(term), count) for term, count in _required_parts(layout)]
        chars = 1 + sum((size.chars + 1) * count for size, count in parts)
        if isinstance(layout, RecordLayout):
            chars += sum(len(member.name) for member in layout.members if member.required)
        return _Size(chars, sum(size.forced_values * count for size, count in parts) or int(_is_empty(layout)))

    for term in terms:
        of_term(term)
    return max(lengths, default=0)


def _required_parts(layout: RecordLayout | SeriesLayout) -> list[tuple[Term, int]]:
    if isinstance(layout, RecordLayout):
        return [(member.value, 1) for member in layout.members if member.required]
    shape = layout.shape
    more = shape.min_items - len(shape.prefix)
    return [(item, 1) for item in shape.prefix[: shape.min_items]] + [(shape.rest, more)] * (more > 0)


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
