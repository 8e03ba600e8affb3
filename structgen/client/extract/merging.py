"""Merging the results of a long document's chunks into one.

1. Objects are merged key by key.
2. Arrays are joined in document order. An item that the previous chunk also gave is the overlap seen twice, and is
   kept once, unless a source span puts it past that chunk's end.
3. Of other values, anything beats null and the empty string, then the most confident wins, then the earliest.
4. Where that would break the schema (`maxItems`, a tuple, a union), the smallest enclosing value is not merged but
   taken whole from one chunk, by rule 3.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, repeat
from typing import Any

from structgen.client.extract.result import FieldReport, Result, least_confidence
from structgen.client.extract.schemas import Schema
from structgen.client.pointers import child, children


@dataclass(frozen=True)
class _Leaf:
    value: Any
    report: FieldReport | None
    is_new: bool  # It was copied from text that the previous chunk did not hold.


# JSON data with a _Leaf in the place of each scalar and empty container.
_Tree = dict[str, "_Tree"] | list["_Tree"] | _Leaf


def merge(parts: Sequence[Result], schema: Schema, ends: Sequence[int] = ()) -> Result:
    """One result from those of the chunks, whose values are plain data. Spans are made anew for the merged text.

    `ends` says where in the document each chunk ends.
    """
    if len(parts) == 1:
        return parts[0]
    trees = [
        _tree(part.value, "", {report["pointer"]: report for report in part.fields}, read_to)
        for part, read_to in zip(parts, chain([0], ends, repeat(0)), strict=False)
    ]
    # Where a chunk's own value fails, the validator is stricter than the server and the merge is not to blame.
    excused = {message for part in parts for _, message in schema.violations(part.value)}
    whole: set[str] = set()
    while True:
        writer = _Writer()
        writer.write(_merge(trees, "", whole), "")
        text = "".join(writer.pieces)
        value = json.loads(text)
        paths = [path for path, message in schema.violations(value) if message not in excused]
        if not paths or "" in whole:
            return Result(value, writer.fields, text=text, steered=any(part.steered for part in parts))
        whole |= {_innermost_merged(path, whole) for path in paths}


def _innermost_merged(path: list[str | int], whole: set[str]) -> str:
    while path and reduce(child, path, "") in whole:
        path = path[:-1]
    return reduce(child, path, "")


def _tree(value: Any, pointer: str, reports: dict[str, FieldReport], read_to: int) -> _Tree:
    branches: dict[Any, _Tree] = {
        key: _tree(item, child(pointer, key), reports, read_to) for key, item in children(value)
    }
    if not branches:
        report = reports.get(pointer)
        return _Leaf(value, report, report is not None and report.get("source_span", [0, 0])[1] > read_to)
    return branches if isinstance(value, dict) else list(branches.values())


def _merge(trees: list[_Tree], pointer: str, whole: set[str]) -> _Tree:
    found = [tree for tree in trees if not (isinstance(tree, _Leaf) and tree.value in (None, "", [], {}))]
    objects = [tree for tree in found if isinstance(tree, dict)]
    if not found or pointer in whole:
        return max(found or trees, key=_confidence)
    if len(objects) == len(found):
        keys = dict.fromkeys(key for members in objects for key in members)
        return {
            key: _merge([members[key] for members in objects if key in members], child(pointer, key), whole)
            for key in keys
        }
    if all(isinstance(tree, list) for tree in found):
        return _join([tree if isinstance(tree, list) else [] for tree in trees])
    return max(found, key=_confidence)


def _join(arrays: list[list[_Tree]]) -> list[_Tree]:
    joined: list[_Tree] = []
    previous: Counter[str] = Counter()
    for items in arrays:
        identities = [json.dumps(_identity(item), sort_keys=True) for item in items]
        for item, identity in zip(items, identities, strict=True):
            if previous[identity] > 0 and not any(leaf.is_new for leaf in _leaves(item)):
                previous[identity] -= 1
            else:
                joined.append(item)
        previous = Counter(identities)
    return joined


def _identity(tree: _Tree) -> Any:
    if isinstance(tree, _Leaf):
        return [tree.value]
    return {key: _identity(branch) for key, branch in children(tree)}


def _confidence(tree: _Tree) -> float:
    return least_confidence(leaf.report for leaf in _leaves(tree) if leaf.report)


def _leaves(tree: _Tree) -> Iterator[_Leaf]:
    if isinstance(tree, _Leaf):
        yield tree
    for _, branch in children(tree):
        yield from _leaves(branch)


class _Writer:
    """Writes a tree as JSON, and moves each report to its leaf's new pointer and span."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.fields: list[FieldReport] = []
        self._length = 0

    def write(self, tree: _Tree, pointer: str) -> None:
        if isinstance(tree, _Leaf):
            start = self._length
            self._add(json.dumps(tree.value, ensure_ascii=False))
            if tree.report:
                self.fields.append({**tree.report, "pointer": pointer, "span": [start, self._length]})
            return
        opening, closing = ("{", "}") if isinstance(tree, dict) else ("[", "]")
        for index, (key, branch) in enumerate(children(tree)):
            self._add(", " if index else opening)
            if isinstance(key, str):
                self._add(json.dumps(key, ensure_ascii=False) + ": ")
            self.write(branch, child(pointer, key))
        self._add(closing)

    def _add(self, piece: str) -> None:
        self.pieces.append(piece)
        self._length += len(piece)
