"""Where in a document each value of a chunk's record is mentioned, and whether two chunks saw one mention."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import product
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.result import FieldReport, Result
from structgen.client.extract.splitting import Span
from structgen.client.pointers import child, children

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_DECIMAL_MARKS = (str.maketrans("", "", ","), str.maketrans(",", ".", "."))

Column = tuple[str | None, ...]  # A path with None for each index, which all items of a list therefore share.


@dataclass(eq=False)
class Leaf:
    """A scalar or an empty container of a chunk's record."""

    value: Any
    report: FieldReport | None
    chunk: Span
    places: list[Span] = field(default_factory=list)  # Each mention that may be the one that was meant.
    is_shared: bool = False  # Other items claim the same mention, as they may a heading's date.

    @property
    def has_own_place(self) -> bool:
        return bool(self.places) and not self.is_shared

    def meets(self, other: Leaf) -> bool:
        """Whether the two may be one mention."""
        return any(a[0] < b[1] and b[0] < a[1] for a, b in product(self.places, other.places))

    def is_fragment_of(self, other: Leaf) -> bool:
        """Whether the other is the same mention, and goes on beyond the edge of this one's chunk."""
        if len(other.places) != 1 or not self.meets(other):
            return False
        return other.places[0][0] < self.chunk[0] or other.places[0][1] > self.chunk[1]


Tree = dict[str, "Tree"] | list["Tree"] | Leaf


def placed_tree(part: Result, chunk: Span, document: str) -> Tree:
    """A chunk's record, with a Leaf for each value.

    A value lies at its `source_span`. One without, or with the span of an earlier item, is looked for in the chunk,
    and the items that hold it divide its mentions among themselves in order.
    """
    reports = {report["pointer"]: report for report in part.fields}
    tree = _tree(part.value if part.partial else exact_json.loads(part.text), "", reports, chunk)
    claims: dict[tuple[Column, Span | None, Any], list[Leaf]] = defaultdict(list)
    for column, leaf in leaves(tree):
        span = leaf.report and leaf.report.get("source_span")
        claims[column, (span[0], span[1]) if span else None, exact_json.identity(leaf.value)].append(leaf)
    numbers = _numbers(document, chunk)
    for (_, reported, value), claimants in claims.items():
        if reported:
            later = _mentions(document[slice(*reported)], document, (reported[1], chunk[1])) if claimants[1:] else []
            found = [reported, *later]
        elif isinstance(value, str):
            found = _mentions(value, document, chunk)
        else:
            found = numbers.get(value, [])
        for index, leaf in enumerate(claimants):
            first, last = index * len(found) // len(claimants), -(-(index + 1) * len(found) // len(claimants))
            leaf.places, leaf.is_shared = found[first:last], len(found) < len(claimants)
    return tree


def likeness(first: Tree, second: Tree) -> float:
    """Above 0 where two list items from different chunks are one mention, and the higher the surer.

    Items that differ, as one cut off by its chunk's edge does, need values at the very same place. For equal items a
    place that may be the same is enough. Values at different places count against both.
    """
    same = possible = own = apart = own_apart = 0
    for (column, a), (other_column, b) in product(leaves(first), leaves(second)):
        if column != other_column or not (a.places and b.places):
            continue
        are_own = a.has_own_place and b.has_own_place
        if a.meets(b):
            possible += 1
            own += are_own
            same += are_own and len(a.places) == len(b.places) == 1
        elif None not in column:  # An inner list may simply go on in the later chunk.
            apart += 1
            own_apart += are_own
    is_equal = possible > 0 and apart <= own and identity(first) == identity(second)
    return max(same - own_apart, 0) + is_equal / 2


def leaves(tree: Tree, column: Column = ()) -> Iterator[tuple[Column, Leaf]]:
    if isinstance(tree, Leaf):
        yield column, tree
    for key, branch in children(tree):
        yield from leaves(branch, (*column, key if isinstance(key, str) else None))


def identity(tree: Tree) -> Any:
    """A key that is equal for trees of equal values."""
    return exact_json.identity(_data(tree))


def _data(tree: Tree) -> Any:
    if isinstance(tree, Leaf):
        return tree.value
    return {key: _data(branch) for key, branch in tree.items()} if isinstance(tree, dict) else list(map(_data, tree))


def _tree(value: Any, pointer: str, reports: dict[str, FieldReport], chunk: Span) -> Tree:
    branches: dict[Any, Tree] = {key: _tree(item, child(pointer, key), reports, chunk) for key, item in children(value)}
    if not branches:
        return Leaf(value, reports.get(pointer), chunk)
    return branches if isinstance(value, dict) else list(branches.values())


def _mentions(value: str, document: str, within: Span) -> list[Span]:
    """Where a string stands, in any letter case and spacing, other than inside a word or a number."""
    if not value.strip():
        return []
    pattern = re.compile(r"\s+".join(map(re.escape, value.split())), re.IGNORECASE)
    spans = (match.span() for match in pattern.finditer(document, *within))
    return [
        span for span in spans if not any(at not in within and _is_joined(document[at - 1 : at + 1]) for at in span)
    ]


def _is_joined(pair: str) -> bool:
    """Scripts without letter case often have no spaces either, so any cut in them may be a word's edge."""
    return pair.isdigit() or all(character.lower() != character.upper() for character in pair)


def _numbers(document: str, chunk: Span) -> dict[Any, list[Span]]:
    """Where each number stands, with either sign and either decimal mark."""
    found: dict[Any, list[Span]] = defaultdict(list)
    for match in _NUMBER.finditer(document, *chunk):
        readings = (match[0].translate(marks) for marks in _DECIMAL_MARKS)
        sizes = {Decimal(reading) for reading in readings if reading.count(".") < 2}
        for number in sizes | {size.copy_negate() for size in sizes}:
            found[number].append(match.span())
    return found
