"""A record as a tree whose leaves carry their reports, so that it can be changed and written anew."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.result import FieldReport, Result
from structgen.client.extract.splitting import Span
from structgen.client.pointers import child, children

Column = tuple[str | None, ...]  # A path with None for each index, which all items of a list therefore share.


@dataclass(eq=False)
class Leaf:
    """A scalar or an empty container of a chunk's record."""

    value: Any
    report: FieldReport | None
    chunk: Span
    places: list[Span] = field(default_factory=list)  # Each mention that may be the one that was meant.
    is_shared: bool = False  # Other items claim the same mention, as they may a heading's date.
    is_left_out: bool = False  # An optional member that the text lacks. It has a report, and no text.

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


def tree_of(part: Result, chunk: Span) -> Tree:
    """The record that was read from a chunk, with a Leaf for each value."""
    reports = {report["pointer"]: report for report in part.fields}
    return _tree(part.value if part.partial else exact_json.loads(part.text), "", reports, chunk)


def _tree(value: Any, pointer: str, reports: dict[str, FieldReport], chunk: Span) -> Tree:
    if not (value and isinstance(value, (dict, list))):
        return Leaf(value, reports.get(pointer), chunk)
    branches: dict[Any, Tree] = {key: _tree(item, child(pointer, key), reports, chunk) for key, item in children(value)}
    return branches if isinstance(value, dict) else list(branches.values())


def leaves(tree: Tree, column: Column = ()) -> Iterator[tuple[Column, Leaf]]:
    if isinstance(tree, Leaf):
        yield column, tree
    for key, branch in children(tree):
        yield from leaves(branch, (*column, key if isinstance(key, str) else None))


def written(tree: Tree) -> Result:
    """A tree as a result, whose value is plain data."""
    writer = _Writer()
    writer.write(tree, "")
    text = "".join(writer.pieces)
    return Result(json.loads(text), writer.fields, text=text)


class _Writer:
    """Writes a tree as JSON, and moves each report to its leaf's new pointer and span."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.fields: list[FieldReport] = []
        self._length = 0

    def write(self, tree: Tree, pointer: str) -> None:
        if isinstance(tree, Leaf):
            start = self._length
            self._add("" if tree.is_left_out else exact_json.dumps(tree.value))
            if tree.report:
                self.fields.append({**tree.report, "pointer": pointer, "span": [start, self._length]})
            return
        opening, closing = ("{", "}") if isinstance(tree, dict) else ("[", "]")
        self._add(opening)
        comma = ""
        for key, branch in children(tree):
            if not (isinstance(branch, Leaf) and branch.is_left_out):
                self._add(comma + (f"{exact_json.dumps(key)}: " if isinstance(key, str) else ""))
                comma = ", "
            self.write(branch, child(pointer, key))
        self._add(closing)

    def _add(self, piece: str) -> None:
        self.pieces.append(piece)
        self._length += len(piece)
