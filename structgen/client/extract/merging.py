"""Merging the records of a long document's chunks into one.

1. Objects are merged key by key.
2. Lists are joined in document order. Two items become one only where they are one mention, seen by both chunks.
3. Of other values, anything beats null and the empty string, and a whole mention beats a piece of it. Then one with a
   place in the document wins, then the most confident, then the earliest.
4. `uniqueItems` drops repeats, and `maxItems` keeps the best items. Where the schema is broken in another way (a tuple,
   a union), the smallest enclosing value is not merged but taken whole from one chunk, by rule 3.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

from jsonpointer import JsonPointer

from structgen.client.extract.mentions import identity, likeness, placed_tree
from structgen.client.extract.result import Result, least_confidence
from structgen.client.extract.schemas import Schema
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Leaf, Tree, leaves, written


class _MergedObject(dict[str, Tree]):
    sources: list[Tree]  # The chunks' own values that it was made of.


class _MergedList(list[Tree]):
    sources: list[Tree]
    recent: list[int]  # The items that a later chunk may yet repeat.


def merge(parts: Mapping[Span, Result], schema: Schema, document: str) -> Result:
    """One result from those of a document's chunks. Its value is plain data, and its reports follow their values."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    root = [_folded(parts, document)]
    # Where a chunk's own value fails, the validator is stricter than the server and the merge is not to blame.
    excused = {error.message for part in parts.values() for error in schema.errors(part.value)}
    while True:
        result = written(root[0])
        errors = [error for error in schema.errors(result.value) if error.message not in excused]
        # A repair moves items, and so outdates the paths of the other errors.
        if not any(_trim(root, error, schema) or _take_whole(root, error) for error in errors):
            return replace(result, steered=any(part.steered for part in parts.values()))


def previewing(done: Mapping[Span, Result], chunk: Span, document: str) -> Callable[[Result], Result]:
    """A function that shows a chunk's partial result merged with those that are done. Rule 4 waits for the end."""
    if not done:
        return lambda part: part
    earlier = _folded(done, document)
    return lambda part: replace(written(_merged(earlier, placed_tree(part, chunk, document))), fields=[], partial=True)


def _folded(parts: Mapping[Span, Result], document: str) -> Tree:
    return reduce(_merged, (placed_tree(part, chunk, document) for chunk, part in parts.items()))


def _merged(first: Tree, second: Tree, *, is_one_mention: bool = False) -> Tree:
    merged: _MergedObject | _MergedList
    if isinstance(first, dict) and isinstance(second, dict):
        both = {key: _merged(first[key], second[key], is_one_mention=is_one_mention) for key in first.keys() & second}
        merged = _MergedObject(first | second | both)
    elif isinstance(first, list) and isinstance(second, list):
        merged = _MergedList(first)
        start = next(leaves(second))[1].chunk[0]
        candidates = getattr(first, "recent", range(len(first)))
        recent = [index for index in candidates if any(end > start for _, end in _places(first[index]))]
        twins = _twins(first, recent, second, is_one_mention)
        for index, item in enumerate(second):
            if index in twins:
                merged[twins[index]] = _merged(first[twins[index]], item, is_one_mention=True)
            else:
                merged.append(item)
        merged.recent = [*recent, *range(len(first), len(merged))]
    else:
        return _best([first, second])
    merged.sources = [*getattr(first, "sources", [first]), second]
    return merged


def _twins(earlier: list[Tree], recent: list[int], later: list[Tree], is_one_mention: bool) -> dict[int, int]:
    """For each later item that repeats an earlier one, that one's index. No item has two twins."""
    end = max((end for index in recent for _, end in _places(earlier[index])), default=0)
    theirs = [index for index, item in enumerate(later) if any(place[0] < end for place in _places(item))]
    scores = {(b, a): likeness(earlier[a], later[b]) for b, a in product(theirs, recent)}
    pairs = sorted((pair for pair, score in scores.items() if score > 0), key=lambda pair: -scores[pair])
    if is_one_mention:  # Both lists describe the same thing, so an equal item needs no place to be a repeat.
        unplaced = [
            [(index, identity(item)) for index, item in enumerate(items) if not _places(item)]
            for items in (later, earlier)
        ]
        pairs += [(b, a) for (b, value), (a, other) in product(*unplaced) if value == other]
    twins: dict[int, int] = {}
    for b, a in pairs:
        if b not in twins and a not in twins.values():
            twins[b] = a
    return twins


def _places(tree: Tree) -> list[Span]:
    return [place for _, leaf in leaves(tree) for place in leaf.places]


def _best(trees: list[Tree]) -> Tree:
    def rank(tree: Tree) -> tuple[Any, ...]:
        if not isinstance(tree, Leaf):
            return True, True, *_merit(tree)
        is_fragment = any(isinstance(other, Leaf) and tree.is_fragment_of(other) for other in trees)
        return tree.value not in (None, "", [], {}), not is_fragment, *_merit(tree)

    return max(trees, key=rank)


def _merit(tree: Tree) -> tuple[bool, bool, bool, float]:
    """How well a value is founded: on a place that no other item claims, on a quote, on any place, on confidence."""
    found = [leaf for _, leaf in leaves(tree)]
    reports = [leaf.report for leaf in found if leaf.report]
    is_quoted = any("source_span" in report for report in reports)
    return any(leaf.has_own_place for leaf in found), is_quoted, bool(_places(tree)), least_confidence(reports)


def _trim(root: list[Tree], error: Any, schema: Schema) -> bool:
    """Drop items of a joined list where that is what the error asks for, and return whether any went."""
    for cause in sorted(_causes(error), key=lambda cause: cause.kind.name != "uniqueItems"):
        if cause.kind.name not in ("uniqueItems", "maxItems"):
            continue
        *outer, (holder, key) = _trail(root, cause)
        if len(outer) < len(cause.instance_path) or not isinstance(items := holder[key], _MergedList):
            continue
        ranked = sorted(items, key=_merit, reverse=True)
        rules = JsonPointer.from_parts(cause.schema_path[:-1]).resolve(schema.json, {})
        if "prefixItems" in rules or isinstance(rules.get("items"), list):
            continue  # Each position of a tuple has a meaning of its own.
        if rules.get("uniqueItems") and len(best := {identity(item): item for item in reversed(ranked)}) < len(items):
            items[:] = [best[value] for value in dict.fromkeys(map(identity, items))]
            return True
        if cause.kind.name == "maxItems" and rules.get("minItems") != cause.kind.limit:
            kept = set(map(id, ranked[: cause.kind.limit]))
            items[:] = [item for item in items if id(item) in kept]
            return True
    return False


def _causes(error: Any) -> Iterator[Any]:
    """An error, and those of the branches of its `anyOf` or `oneOf`."""
    yield error
    if error.kind.name in ("anyOf", "oneOf"):
        for branch in error.kind.context:
            for inner in branch:
                yield from _causes(inner)


def _take_whole(root: list[Tree], error: Any) -> bool:
    """Put one chunk's value in place of the innermost merged one around an error, and return whether there is one."""
    for holder, key in reversed(_trail(root, error)):
        if isinstance(holder[key], _MergedObject | _MergedList):
            holder[key] = _best(holder[key].sources)
            return True
    return False


def _trail(root: list[Tree], error: Any) -> list[tuple[Any, Any]]:
    """Each container on the way to an error's value, with the key that leads on."""
    trail: list[tuple[Any, Any]] = [(root, 0)]
    for step in error.instance_path:
        holder = trail[-1][0][trail[-1][1]]
        if isinstance(holder, dict) and (step := str(step)) not in holder:
            break  # The validator turns a key of digits into a number, which loses the zeros of "007".
        trail.append((holder, step))
    return trail
