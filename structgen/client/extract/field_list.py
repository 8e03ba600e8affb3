"""A schema as a short list of fields, which small models follow better than the schema's own JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from structgen.client.extract.schemas import Schema
from structgen.client.pointers import child, children

_Node = dict[str, Any]

_NOTED = ("format", "pattern", "minimum", "maximum", "examples")
_LONGEST_CHOICE = 4000  # Characters. The mask knows the values of a longer enum, which would crowd out the document.


def outline(schema: Schema) -> str:
    """Each field with its type and description. Descriptions that belong to no listed field follow as notes."""
    root = _Field(schema, schema.json)
    lines = list(_member_lines(root, "", "the record", {}))
    if lines and root.type_text() == "object":
        text = "\n".join([*root.descriptions, "Fields:", *lines])
    else:
        text = "\n".join([f"Answer: {root.type_text()}{root.notes()}", *lines])
    notes = [f"- {place}: {note}" for place, note in _descriptions(schema.json, "#") if note not in text]
    return "\n".join([text, "Notes on the schema:", *notes]) if notes else text


def blank_record(schema: Schema) -> Any:
    """The record of a text that says nothing, or None where the schema gives no way to say that."""
    root = _Field(schema, schema.json)
    fields = [_Field(schema, node) for node in root.members().values()]
    if root.type_text() != "object" or not any(field.is_nullable() for field in fields):
        return None
    return {
        name: [] if field.types() == ["array"] else None for name, field in zip(root.members(), fields, strict=True)
    }


def in_schema_order(value: Any, schema: Schema, node: Any) -> Any:
    """A value with its keys in the order in which the model will have to write them."""
    field = _Field(schema, node)
    if isinstance(value, list):
        return [in_schema_order(item, schema, {"anyOf": field.items()}) for item in value]
    if isinstance(value, dict):
        members = field.members()
        keys = [key for key in dict.fromkeys([*members, *value]) if key in value]
        return {key: in_schema_order(value[key], schema, members.get(key)) for key in keys}
    return value


class _Field:
    """A subschema seen together with its branches (`anyOf`, `oneOf`, `allOf`), whatever their logic."""

    def __init__(self, schema: Schema, node: Any) -> None:
        self.schema = schema
        self.branches: list[_Node] = []
        waiting = [node]
        while waiting:
            branch = schema.resolve(waiting.pop(0))
            if branch not in self.branches:
                self.branches.append(branch)
                waiting[:0] = [inner for key in ("allOf", "anyOf", "oneOf") for inner in _listed(branch.get(key))]
        self.descriptions = [text for text in self._values("description") if isinstance(text, str)]

    def _values(self, keyword: str) -> list[Any]:
        return [branch[keyword] for branch in self.branches if keyword in branch]

    def members(self) -> dict[str, Any]:
        """The schema of each property. Where branches share one, it is their union."""
        found: dict[str, list[Any]] = {}
        for properties in self._values("properties"):
            for name, node in children(properties):
                found.setdefault(str(name), []).append(node)
        return {name: {"anyOf": nodes} for name, nodes in found.items()}

    def items(self) -> list[Any]:
        return [node for key in ("prefixItems", "items") for value in self._values(key) for node in _listed(value)]

    def types(self) -> list[str]:
        """The type names, or in their place the listed values as JSON."""
        return list(dict.fromkeys(name for branch in self.branches for name in _types_of(branch)))

    def is_nullable(self) -> bool:
        return "null" in self.types()

    def type_text(self, depth: int = 0) -> str:
        words = {"boolean": "true | false"}
        if self.items() and depth < 3:
            inner = _Field(self.schema, {"anyOf": self.items()}).type_text(depth + 1)
            words["array"] = f"list of ({inner})" if " | " in inner else f"list of {inner}"
        text = " | ".join(words.get(name, name) for name in self.types()) or "any value"
        return text if len(text) <= _LONGEST_CHOICE else "one of a long list of values" + " | null" * self.is_nullable()

    def innermost(self) -> _Field:
        """This field together with its items, and theirs."""
        field = self
        for _ in range(3):
            if items := field.items():
                field = _Field(self.schema, {"anyOf": [*field.branches, *items]})
        return field

    def notes(self) -> str:
        field = self.innermost()
        noted = [f"{key}: {_json(value)}" for key in _NOTED for value in field._values(key)]
        notes = list(dict.fromkeys([*field.descriptions, *noted]))
        return f" ({'; '.join(notes)})" if notes else ""


def _member_lines(field: _Field, indent: str, name: str, listed: dict[str, str]) -> Iterator[str]:
    """A line for each property. A set of them is listed once, which also ends recursion."""
    members = field.innermost().members()
    if not members:
        return
    if (key := _json(members)) in listed:
        yield f"{indent}- (the same fields as {listed[key]})"
        return
    listed[key] = name
    for member_name, node in members.items():
        member = _Field(field.schema, node)
        yield f"{indent}- {member_name}: {member.type_text()}{member.notes()}"
        yield from _member_lines(member, indent + "  ", member_name, listed)


def _types_of(node: _Node) -> list[str]:
    if "const" in node or "enum" in node:
        return [_json(value) for value in ([node["const"]] if "const" in node else _listed(node["enum"]))]
    implied = "object" if "properties" in node else "array" if "items" in node else None
    return [*map(str, _listed(node.get("type", implied))), *(["null"] if node.get("nullable") is True else [])]


def _descriptions(node: Any, pointer: str) -> Iterator[tuple[str, str]]:
    for key, value in children(node):
        if key == "description" and isinstance(value, str):
            yield pointer, value
        else:
            yield from _descriptions(value, child(pointer, key))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
