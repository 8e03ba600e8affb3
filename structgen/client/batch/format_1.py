"""The digest that a state of format 1 holds in place of the instructions, examples and chunk size.

It was taken over the whole prompt, so recognising it takes that prompt, letter for letter. Nothing here is sent to a
model, and nothing here may change or call the code that words today's prompt.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from pydantic_core import to_jsonable_python

_Node = dict[str, Any]


def prompt_digest(schema: _Node, instructions: str, examples: Iterable[Any], chunk_tokens: int | None) -> str:
    """What format 1 stored as its setting "prompt"."""
    root = _Subschema(schema, schema)
    task = "Extract the fields below from the text and answer in JSON. Use only what the text says."
    shown = [(text.strip(), root.ordered(to_jsonable_python(value, inf_nan_mode="null"))) for text, value in examples]
    members = root.members()
    if root.type_text() == "object" and any("null" in member.types() for member in members.values()):
        task += " If the text does not mention a field, its value is null."
        blank: _Node = {name: [] if member.types() == ["array"] else None for name, member in members.items()}
        shown.append(("There is nothing more to say about it.", blank))
    turns = [*(turn for text, value in shown for turn in (f"Text: {text}", _json(value))), "Text: "]
    turns[0] = "\n\n".join(filter(None, (task, instructions.strip(), _outline(root), turns[0])))
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    return hashlib.sha256(json.dumps([messages, chunk_tokens]).encode()).hexdigest()


def _outline(root: _Subschema) -> str:
    lines = list(root.lines("", "the record", {}))
    is_record = lines and root.type_text() == "object"
    head = [*root.descriptions(), "Fields:"] if is_record else [f"Answer: {root.type_text()}{root.notes()}"]
    text = "\n".join([*head, *lines])
    notes = [f"- {place}: {note}" for place, note in _descriptions(root.schema, "#") if note not in text]
    return "\n".join([text, "Notes on the schema:", *notes]) if notes else text


class _Subschema:
    """A subschema together with its branches."""

    def __init__(self, schema: _Node, node: Any) -> None:
        self.schema = schema
        self.branches: list[_Node] = []
        waiting = [node]
        while waiting:
            branch = _resolved(schema, waiting.pop(0))
            if branch not in self.branches:
                self.branches.append(branch)
                waiting[:0] = [inner for key in ("allOf", "anyOf", "oneOf") for inner in _listed(branch.get(key))]

    def union(self, nodes: list[Any]) -> _Subschema:
        return _Subschema(self.schema, {"anyOf": nodes})

    def values(self, keyword: str) -> list[Any]:
        return [branch[keyword] for branch in self.branches if keyword in branch]

    def descriptions(self) -> list[str]:
        return [text for text in self.values("description") if isinstance(text, str)]

    def properties(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for properties in self.values("properties"):
            for name, node in _children(properties):
                found.setdefault(str(name), []).append(node)
        return found

    def members(self) -> dict[str, _Subschema]:
        return {name: self.union(nodes) for name, nodes in self.properties().items()}

    def items(self) -> list[Any]:
        return [node for key in ("prefixItems", "items") for value in self.values(key) for node in _listed(value)]

    def types(self) -> list[str]:
        return list(dict.fromkeys(name for branch in self.branches for name in _types(branch)))

    def type_text(self, depth: int = 0) -> str:
        words = {"boolean": "true | false"}
        if self.items() and depth < 3:
            inner = self.union(self.items()).type_text(depth + 1)
            words["array"] = f"list of ({inner})" if " | " in inner else f"list of {inner}"
        text = " | ".join(words.get(name, name) for name in self.types()) or "any value"
        return text if len(text) <= 4000 else "one of a long list of values" + " | null" * ("null" in self.types())

    def innermost(self) -> _Subschema:
        field = self
        for _ in range(3):
            if items := field.items():
                field = self.union([*field.branches, *items])
        return field

    def notes(self) -> str:
        field, keys = self.innermost(), ("format", "pattern", "minimum", "maximum", "examples")
        noted = [f"{key}: {_json(value)}" for key in keys for value in field.values(key)]
        notes = list(dict.fromkeys([*field.descriptions(), *noted]))
        return f" ({'; '.join(notes)})" if notes else ""

    def lines(self, indent: str, name: str, listed: dict[str, str]) -> Iterator[str]:
        field = self.innermost()
        if (key := _json(field.properties())) in listed:
            yield f"{indent}- (the same fields as {listed[key]})"
        elif members := field.members():
            listed[key] = name
            for member_name, member in members.items():
                yield f"{indent}- {member_name}: {member.type_text()}{member.notes()}"
                yield from member.lines(indent + "  ", member_name, listed)

    def ordered(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.union(self.items()).ordered(item) for item in value]
        if isinstance(value, dict):
            known = self.properties()
            return {key: self.union(known.get(key, [])).ordered(value[key]) for key in known | value if key in value}
        return value


def _resolved(schema: _Node, node: Any) -> _Node:
    node, followed = dict(node) if isinstance(node, dict) else {}, set()
    while isinstance(reference := node.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        del node["$ref"]
        target: Any = schema
        base, *steps = unquote(reference).split("/")
        for step in steps:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        node = {**target, **node} if base == "#" and isinstance(target, dict) else node
    return node


def _types(node: _Node) -> list[str]:
    if "const" in node or "enum" in node:
        return [_json(value) for value in ([node["const"]] if "const" in node else _listed(node["enum"]))]
    implied = "object" if "properties" in node else "array" if "items" in node else None
    return [*map(str, _listed(node.get("type", implied))), *(["null"] if node.get("nullable") is True else [])]


def _descriptions(node: Any, pointer: str) -> Iterator[tuple[str, str]]:
    for key, value in _children(node):
        if key == "description" and isinstance(value, str):
            yield pointer, value
        else:
            yield from _descriptions(value, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
