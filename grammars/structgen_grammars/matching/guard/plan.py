"""Works out where in a value the guard has more to do than to compare each finished key with the earlier ones.

A plan is a list of places, the root first, as JSON data. A place stands for all the terms that a path of keys and
indices may lead to. Its fields:

- "members", "other_members", "prefix", "other_items": the index of the next place, or None if nothing there matters.
- "keys": if keys can run out, so that an object could be stranded, how many there surely are. Otherwise None.
- "unique": whether items must differ. "items" is then to them what "keys" is to keys.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from structgen_grammars.errors import UnsupportedSchemaError
from structgen_grammars.regex import expressions as rx
from structgen_grammars.schema.emit.writer import RuleWriter
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Strings
from structgen_grammars.schema.ir.terms import NEVER, Term, followed
from structgen_grammars.schema.layout.layouts import Layout, RecordLayout, SeriesLayout
from structgen_grammars.schema.layout.space import ValueSpace

GuardPlan = list[dict[str, Any]]

_PLENTY = 64


def make_plan(space: ValueSpace, writer: RuleWriter) -> GuardPlan | None:
    """None if the grammar needs no guard, and an empty plan if only keys that cannot run out are to be compared."""
    if not writer.open_records and not writer.unique_series:
        return None
    return _Planner(space, writer).plan()


def _is_endless(layout: Layout) -> bool:
    """Whether every beginning of the string has more endings than could ever have been used."""
    return isinstance(layout, Strings) and not layout.verbatim and rx.is_open_ended(strings.language(layout))


class _Planner:
    def __init__(self, space: ValueSpace, writer: RuleWriter) -> None:
        self._space = space
        self._writer = writer
        self._key_supplies = {key: self._key_supply(record) for key, record in writer.open_records.items()}
        self._leading: set[Term] = set()  # The terms from which a place that matters can be reached
        self._indices: dict[frozenset[Term], int] = {}
        self._places: list[frozenset[Term]] = []

    def plan(self) -> GuardPlan:
        if not self._writer.unique_series and all(supply is None for supply in self._key_supplies.values()):
            return []
        self._find_leading()
        self._index([self._space.root])
        return [self._place(terms) for terms in self._places]  # The list grows as it is read.

    def _key_supply(self, record: RecordLayout) -> int | None:
        if id(record) in self._writer.crowded_records:
            return len(record.unordered)
        keys = [key for extra in record.extras for key in extra.keys]
        if all(map(_is_endless, keys)) or _split_all_keys(keys):
            return None
        return self._space.records.num_keys(record.extras, _PLENTY)

    def _matters(self, layout: Layout) -> bool:
        return id(layout) in self._writer.unique_series or self._key_supplies.get(id(layout)) is not None

    def _find_leading(self) -> None:
        parents = defaultdict(list)
        pending = []
        for term in self._writer.terms:
            for layout in self._space.choices(term):
                pending += [term] * self._matters(layout)
                for child in _children(layout):
                    parents[followed(child)].append(term)
        while pending:
            if (term := pending.pop()) not in self._leading:
                self._leading.add(term)
                pending += parents[term]

    def _index(self, terms: Iterable[Term]) -> int | None:
        place = frozenset(map(followed, terms)) - {NEVER}
        self._space.normaliser.budget.spend(2 + len(place))
        if self._leading.isdisjoint(place):
            return None
        if place not in self._indices:
            self._indices[place] = len(self._places)
            self._places.append(place)
        return self._indices[place]

    def _place(self, terms: frozenset[Term]) -> dict[str, Any]:
        layouts = [layout for term in terms for layout in self._space.choices(term)]
        records = [layout for layout in layouts if isinstance(layout, RecordLayout)]
        series = [layout for layout in layouts if isinstance(layout, SeriesLayout)]
        named = [{member.name: member.value for member in record.members} for record in records]
        others = [record.extra_values() for record in records]

        def values(name: str) -> Iterable[Term]:
            for members, extras in zip(named, others, strict=True):
                yield from [members[name]] if name in members else extras

        other_members = self._index(value for extras in others for value in extras)
        members = {name: self._index(values(name)) for name in set().union(*named)}
        num_leading = max((len(found.shape.prefix) for found in series), default=0)
        supplies = [supply for record in records if (supply := self._key_supplies.get(id(record))) is not None]
        is_unique = any(id(found) in self._writer.unique_series for found in series)
        return {
            "members": {name: index for name, index in members.items() if index != other_members},
            "other_members": other_members,
            "prefix": [self._index(_items(series, index)) for index in range(num_leading)],
            "other_items": self._index(_items(series, num_leading)),
            "keys": min(supplies, default=None),
            "unique": is_unique,
            "items": self._item_supply(series, next(iter(terms)).pointer) if is_unique else None,
        }

    def _item_supply(self, series: list[SeriesLayout], pointer: str) -> int | None:
        """The guard cannot tell the branches of a union apart, so all arrays that may stand here are kept unique."""
        space = self._space
        if not all(found.shape.unique or space.series.can_be_distinct(found.shape) for found in series):
            cause = "an array with uniqueItems may stand in the same place as one that must repeat items"
            raise UnsupportedSchemaError(cause, pointer, "uniqueItems", "Put the two under different keys.")
        if any(found.stages or found.shape.prefix for found in series):
            return 0
        items = [layout for found in series for layout in space.choices(found.shape.rest)]
        if all(map(_is_endless, items)):
            return None
        return min(
            0 if isinstance(item, RecordLayout | SeriesLayout) else space.variety_of(item, _PLENTY) for item in items
        )


def _split_all_keys(keys: list[Any]) -> bool:
    """Whether the keys are the matches of some patterns, and also all that matches none of them."""
    if not all(isinstance(key, Strings) and key.max_length == float("inf") and not key.verbatim for key in keys):
        return False
    splits = {(frozenset(key.patterns), frozenset(key.barred)) for key in keys}
    patterns = [barred for wanted, barred in splits if not wanted]
    matched = {pattern for wanted, _ in splits if len(wanted) == 1 for pattern in wanted}
    return len(patterns) == 1 and patterns[0] <= matched


def _children(layout: Layout) -> list[Term]:
    if isinstance(layout, RecordLayout):
        return layout.values()
    if isinstance(layout, SeriesLayout):
        return [*layout.shape.prefix, layout.shape.rest, *(item for stage in layout.stages for item, _ in stage.moves)]
    return []


def _items(series: list[SeriesLayout], index: int) -> Iterable[Term]:
    for found in series:
        yield found.shape.item(index)
        yield from (item for stage in found.stages for item, _ in stage.moves)
