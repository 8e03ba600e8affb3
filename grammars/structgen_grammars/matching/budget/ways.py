"""Progress through one layout of an object or array. Where layouts overlap, a text is on several ways at once."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from structgen_grammars.schema.ir.terms import Term, followed
from structgen_grammars.schema.layout.layouts import Extra, Member, RecordLayout, SeriesLayout


@dataclass(eq=False)
class RecordPlan:
    """One of a term's layouts, compared by identity."""

    term: Term
    record: RecordLayout

    @cached_property
    def members(self) -> dict[str, tuple[int, Member]]:
        """By name, each member and its index. All that have no order come after the others."""
        ordered = {member.name: (index, member) for index, member in enumerate(self.record.ordered)}
        return ordered | {member.name: (len(ordered), member) for member in self.record.unordered}


@dataclass(eq=False)
class SeriesPlan:
    term: Term
    series: SeriesLayout


class RecordWay(NamedTuple):
    plan: RecordPlan
    keys: frozenset[str] = frozenset()
    position: int = 0  # The ordered members before this one are written or passed over.
    num_optional: int = 0
    served: frozenset[int] = frozenset()  # The indices of the record's witnesses that a member has satisfied
    num_extras: int = 0  # Counted only where they could put off a required member

    def unwritten(self) -> list[Member]:
        """The named members that may still come, in order."""
        record = self.plan.record
        return [*record.ordered[self.position :], *(m for m in record.unordered if m.name not in self.keys)]

    def next_required(self) -> int:
        """The index of the first ordered member that cannot be passed over, or their number."""
        ordered = self.plan.record.ordered
        return next((i for i in range(self.position, len(ordered)) if ordered[i].required), len(ordered))

    def after_key(self, key: str, has_key: Callable[[Extra], bool]) -> Iterator[Slot]:
        """What the member with this key may hold, and the way on from it."""
        record = self.plan.record
        end = len(record.ordered)
        index, member = self.plan.members.get(key, (end, None))
        if key in self.keys or not self.position <= index <= self.next_required():
            return
        way = self._replace(keys=self.keys | {key}, position=min(index + 1, end))
        counted = [way._replace(num_optional=way.num_optional + 1)] * (way.num_optional < record.max_optional)
        if member:
            yield from ((followed(member.value), after) for after in ([way] if member.required else counted))
            return
        most = record.max_early_extras
        if most is not None and any(member.required for member in self.unwritten()):
            counted = [after._replace(num_extras=self.num_extras + 1) for after in counted if self.num_extras < most]
        groups = [(record.extras, after) for after in counted]
        unserved = frozenset(range(len(record.witnesses))) - self.served
        groups += ((record.witnesses[i], way._replace(served=self.served | {i})) for i in unserved)
        groups += [(record.joint_witnesses, way._replace(served=unserved))] * (not self.served)
        yield from ((followed(extra.value), after) for extras, after in groups for extra in extras if has_key(extra))


class SeriesWay(NamedTuple):
    plan: SeriesPlan
    length: int = 0
    stage: int = 0
    items: frozenset[str] = frozenset()  # Kept only where they must differ

    @property
    def may_end(self) -> bool:
        series = self.plan.series
        return self.length >= series.shape.min_items and not (series.stages and series.stages[self.stage].fewest)

    def next_items(self) -> list[Slot]:
        """What the next item may be, and the way on from it. Those that leave the fewest to write come first."""
        shape, stages, length = self.plan.series.shape, self.plan.series.stages, self.length + 1
        if length > shape.max_items:
            return []
        if not stages:
            return [(followed(shape.item(self.length)), self._replace(length=length))]
        return [
            (followed(item), self._replace(length=length, stage=to))
            for item, to in sorted(stages[self.stage].moves, key=lambda move: stages[move[1]].fewest)
            if length + stages[to].fewest <= shape.max_items and length + stages[to].most >= shape.min_items
        ]


Way = RecordWay | SeriesWay
Slot = tuple[Term, Way]  # A value's term, and the way once the value is written


def after_value(way: Way, text: bytes, start: int = 0) -> Way | None:
    """The way of a slot once it holds `text[start:]`, or None if that repeats an item that must not."""
    if isinstance(way, RecordWay) or not way.plan.series.shape.unique:
        return way
    value = json.loads(text[start:], parse_float=lambda digits: int(n) if (n := float(digits)).is_integer() else n)
    item = json.dumps(value, sort_keys=True)
    return None if item in way.items else way._replace(items=way.items | {item})
