"""Ending a list in which the model wrote the same items again and again until it reached the token limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot, subschemas
from structgen.client.pointers import children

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
    slot = Slot(whole, sent)
    while branches := list(children(value)):
        if isinstance(value, list) and (length := _before_the_loop(value[:-1], evidence)) is not None:
            lists = [node for node in subschemas(sent) if node.get("items") in slot.items]
            for node in lists:
                node["maxItems"] = max(length, slot.least_items)
            return bool(lists)
        key, value = branches[-1]
        slot = slot.inner(key)
    return False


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
