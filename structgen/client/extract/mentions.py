"""Where in a document each value of a chunk's record is mentioned, and whether two chunks saw one mention."""

from __future__ import annotations

import re
from collections import defaultdict
from decimal import Decimal
from itertools import product
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.result import Result
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Column, Leaf, Tree, leaves, tree_of

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_DECIMAL_MARKS = (str.maketrans("", "", ","), str.maketrans(",", ".", "."))


def placed_tree(part: Result, chunk: Span, document: str) -> Tree:
    """A chunk's record, with a Leaf for each value.

    A value lies at its `source_span`. One without, or with the span of an earlier item, is looked for in the chunk,
    and the items that hold it divide its mentions among themselves in order.
    """
    tree = tree_of(part, chunk)
    claims: dict[tuple[Column, Span | None, Any], list[Leaf]] = defaultdict(list)
    for column, leaf in leaves(tree):
        span = leaf.report and leaf.report.get("source_span")
        claims[column, (span[0], span[1]) if span else None, exact_json.identity(leaf.value)].append(leaf)
    numbers, evidence = _numbers(document, chunk), Evidence(document[slice(*chunk)], None)
    for (_, reported, value), claimants in claims.items():
        if reported:
            again = _copies(document[slice(*reported)], evidence, chunk) if claimants[1:] else []
            found = [reported, *(place for place in again if place[0] >= reported[1])]
        elif isinstance(value, str):
            found = _copies(value, evidence, chunk)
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


def identity(tree: Tree) -> Any:
    """A key that is equal for trees of equal values."""
    return exact_json.identity(_data(tree))


def _data(tree: Tree) -> Any:
    if isinstance(tree, Leaf):
        return tree.value
    return {key: _data(branch) for key, branch in tree.items()} if isinstance(tree, dict) else list(map(_data, tree))


def _copies(phrase: str, evidence: Evidence, chunk: Span) -> list[Span]:
    return [(chunk[0] + start, chunk[0] + end) for start, end in evidence.copies(phrase)]


def _numbers(document: str, chunk: Span) -> dict[Any, list[Span]]:
    """Where each number stands, with either sign and either decimal mark."""
    found: dict[Any, list[Span]] = defaultdict(list)
    for match in _NUMBER.finditer(document, *chunk):
        readings = (match[0].translate(marks) for marks in _DECIMAL_MARKS)
        sizes = {Decimal(reading) for reading in readings if reading.count(".") < 2}
        for number in sizes | {size.copy_negate() for size in sizes}:
            found[number].append(match.span())
    return found
