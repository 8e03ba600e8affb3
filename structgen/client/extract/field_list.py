"""A schema as a short list of fields, which small models follow better than the schema's own JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from structgen.client.extract.convert.kinds import NUMERIC
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Slot
from structgen.client.pointers import child, children

_NOTED = ("format", "pattern", "minimum", "maximum", "examples")
LONGEST_CHOICE = 4000  # Characters. The mask knows the values of a longer enum, which would crowd out the document.


class _Style(NamedTuple):
    longest_choice: int
    quotes: bool  # Whether dates and numbers are asked for as the text writes them. Those of an image cannot be.


def outline(schema: Schema, longest_choice: int = LONGEST_CHOICE, *, quotes: bool = True) -> str:
    """Each field with its type and description. Descriptions that belong to no listed field follow as notes."""
    root, style = Slot(schema, schema.json), _Style(longest_choice, quotes)
    lines = list(_member_lines(root, "", "the record", {}, style))
    if lines and root.types == ["object"]:
        text = "\n".join([*root.descriptions, "Fields:", *lines])
    else:
        text = "\n".join([f"Answer: {_type_text(root, style)}{_notes(root, style)}", *lines])
    notes = [f"- {place}: {note}" for place, note in _descriptions(schema.json, "#") if note not in text]
    return "\n".join([text, "Notes on the schema:", *notes]) if notes else text


def _type_text(slot: Slot, style: _Style, depth: int = 0) -> str:
    words = {"boolean": "true | false"}
    if slot.items and depth < 3:
        inner = _type_text(slot.item, style, depth + 1)
        words["array"] = f"list of ({inner})" if " | " in inner else f"list of {inner}"
    for kind, _ in slot.convertible if style.quotes else ():
        if kind not in NUMERIC:
            words["string"] = f"{kind.partition(':')[0]} as the text writes it"
        elif kind != "integer":
            words["number"] = "number as the text writes it"
    text = " | ".join(words.get(name, name) for name in slot.types) or "any value"
    is_long = len(text) > (style.longest_choice if slot.labels else LONGEST_CHOICE)
    return "one of a long list of values" + " | null" * slot.is_nullable if is_long else text


def _innermost(slot: Slot) -> Slot:
    """A slot together with its items, and theirs."""
    for _ in range(3):
        if slot.items:
            slot = slot.union([*slot.branches, *slot.items])
    return slot


def _notes(slot: Slot, style: _Style) -> str:
    slot = _innermost(slot)
    keys = [key for key in _NOTED if key != "format" or not (style.quotes and slot.convertible)]
    noted = [f"{key}: {_json(value)}" for key in keys for value in slot.values(key)]
    notes = list(dict.fromkeys([*slot.descriptions, *noted]))
    return f" ({'; '.join(notes)})" if notes else ""


def _member_lines(slot: Slot, indent: str, name: str, listed: dict[str, str], style: _Style) -> Iterator[str]:
    """A line for each property. A set of them is listed once, which also ends recursion."""
    slot = _innermost(slot)
    if not slot.members:
        return
    if (key := _json(list(dict.fromkeys(map(_json, slot.values("properties")))))) in listed:
        yield f"{indent}- (the same fields as {listed[key]})"
        return
    listed[key] = name
    for member_name, member in slot.members.items():
        yield f"{indent}- {member_name}: {_type_text(member, style)}{_notes(member, style)}"
        yield from _member_lines(member, indent + "  ", member_name, listed, style)


def _descriptions(node: Any, pointer: str) -> Iterator[tuple[str, str]]:
    for key, value in children(node):
        if key == "description" and isinstance(value, str):
            yield pointer, value
        else:
            yield from _descriptions(value, child(pointer, key))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
