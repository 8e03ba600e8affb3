"""Ending a list in which the model wrote the same items again and again until it reached the token limit."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot, listed, types_of
from structgen.client.pointers import children

_OF_A_ROOT = ("$schema", "$id", "$anchor", "$defs", "definitions")
_LEAST_EXCESS = 2  # Items beyond what the text has mentions for.


def bound_loop(cut_text: str, sent: Node, evidence: Evidence) -> bool:
    """Give the list that looped a `maxItems` that ends it before the loop. Returns whether there was one.

    Sixty equal items are no loop where the text has sixty mentions of them.
    """
    from pydantic_core import from_json

    try:
        value = from_json(cut_text, allow_partial=True)
    except ValueError:
        return False
    whole = Schema(sent)
    slot, nodes = Slot(whole, sent), _own_branches([sent], whole)
    while branches := list(children(value)):
        if isinstance(value, list) and (length := _before_the_loop(value[:-1], evidence)) is not None:
            lists = [node for node in nodes if "array" in types_of(node)]
            for node in lists:
                node["maxItems"] = max(length, slot.least_items)
            return bool(lists)
        key, value = branches[-1]
        slot, nodes = slot.inner(key), _own_branches([_inner(node, key) for node in nodes], whole)
    return False


def _own_branches(waiting: list[Any], whole: Schema) -> list[Node]:
    """Subschemas and their branches. Each `$ref` is replaced by a copy, so that a change reaches no other field."""
    found, followed = [], set()
    while waiting:
        if not isinstance(node := waiting.pop(), dict):
            continue
        if "$ref" in node and (reference := str(node["$ref"])) not in followed:
            followed.add(reference)
            target = {key: value for key, value in whole.resolve(node).items() if key in node or key not in _OF_A_ROOT}
            node.clear()
            node.update(json.loads(json.dumps(target)))
        found.append(node)
        waiting += [inner for key in ("allOf", "anyOf", "oneOf") for inner in listed(node.get(key))]
    return found


def _inner(node: Node, key: str | int) -> Any:
    if isinstance(key, str):
        return dict(children(node.get("properties"))).get(key, node.get("additionalProperties"))
    leading = listed(node.get("prefixItems"))
    return leading[key] if key < len(leading) else node.get("items")


def _before_the_loop(items: list[Any], evidence: Evidence) -> int | None:
    """The length without the run of unfounded repeats at the end. Numbers may count up, so strings tell items apart."""
    seen: Counter[tuple[str, ...]] = Counter()
    length = 0
    for index, item in enumerate(items):
        strings = tuple(_strings(item)) or (str(item),)
        seen[strings] += 1
        if seen[strings] <= max(1, min(len(evidence.places(string)) for string in strings)):
            length = index + 1
    return length if len(items) - length >= _LEAST_EXCESS else None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for _, inner in children(value):
        yield from _strings(inner)
