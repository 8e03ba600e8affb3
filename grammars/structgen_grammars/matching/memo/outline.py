"""Reduces unfinished JSON to an outline: two texts with the same outline can go on in the same ways.

Where a schema treats an object's or array's members independently, a finished member has no bearing on the rest,
and stands as `_`. In a string that has only length bounds, only the length counts. All else is kept as written.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

_ANNOTATIONS = {"$comment", "$defs", "$schema", "default", "definitions", "description", "examples", "title"}
_PLAIN = _ANNOTATIONS | {
    *("type", "nullable", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_REFERENCE = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")
_LEXEME = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(?P<open>".*)|[{}\[\],:]|\s+|(?P<scalar>[^\s"{}\[\],:]+)', re.DOTALL)
_CHARACTER = re.compile(
    rb"[^\\\x80-\xff]|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xf7]...|\\[^u]"
    rb"|\\u[dD][89abAB].{8}|\\u(?![dD][89abAB])....|(?P<unfinished>.+)",
    re.DOTALL,
)


class Site:
    """A place in a schema whose keywords tie no member of its value to another."""

    def __init__(self, schema: dict[str, Any], root: dict[str, Any]) -> None:
        self._schema, self._root = schema, root
        self._members: dict[str | None, Site | None] = {}
        self.length_that_counts = int(max(schema.get("minLength", 0), schema.get("maxLength", 0)))

    def member(self, key: str | None) -> Site | None:
        """The shape of a declared property, or with None of an array's items."""
        schema = self._schema.get("items") if key is None else self._schema.get("properties", {}).get(key)
        if schema is not None and key not in self._members:
            self._members[key] = shape_of(schema, self._root)
        return self._members.get(key)


def shape_of(schema: Any, root: dict[str, Any]) -> Site | None:
    """None for any schema that is not plainly safe to outline. `root` has compiled, so it has no loop of references."""
    if not isinstance(schema, dict):
        return None
    keywords = schema.keys() - _ANNOTATIONS
    if keywords == {"$ref"} and (found := _REFERENCE.fullmatch(schema["$ref"])):
        return shape_of(root.get(found[1], {}).get(found[2]), root)
    if keywords == {"anyOf"}:
        others = [branch for branch in schema["anyOf"] if branch != {"type": "null"}]
        return shape_of(others[0], root) if len(others) == 1 else None
    return Site(schema, root) if keywords <= _PLAIN else None


@dataclass
class _Container:
    shape: Site | None
    start: int  # In the outline
    is_object: bool
    key: bytes | None = None  # Of the member being read; None while a key is due.

    def member(self) -> Site | None:
        if self.shape is None or (self.is_object and self.key is None):
            return None
        return self.shape.member(json.loads(self.key) if self.key else None)


def outline(text: bytes, root: Site) -> tuple[bytes, bool]:
    """The outline of the valid start of a document, or of an outline with more text after it.

    Also whether it ends between two characters of a string in which only the length counts.
    """
    out = bytearray()
    stack: list[_Container] = []
    for found in _LEXEME.finditer(text):
        lexeme, start, parent = found[0], len(out), stack[-1] if stack else None
        if found["open"]:
            shape = parent.member() if parent else root
            return (bytes(out + lexeme), False) if shape is None else _open_string(bytes(out), lexeme[1:], shape)
        out += lexeme
        if lexeme in (b"{", b"["):
            stack.append(_Container(parent.member() if parent else root, start, lexeme == b"{"))
        elif lexeme in (b"}", b"]"):
            _end_value(out, stack.pop().start, stack)
        elif parent and lexeme == b",":
            parent.key = None
        elif parent and parent.is_object and parent.key is None and lexeme.startswith(b'"'):
            parent.key = lexeme
        elif lexeme.startswith(b'"') or (found["scalar"] and found.end() < len(text)):
            _end_value(out, start, stack)
    return bytes(out), False


def _end_value(out: bytearray, start: int, stack: list[_Container]) -> None:
    if not stack or stack[-1].shape is not None:
        out[start:] = b"_"


def _open_string(before: bytes, content: bytes, shape: Site) -> tuple[bytes, bool]:
    rests = _CHARACTER.findall(content)  # Empty for each whole character
    unfinished = rests.pop() if rests and rests[-1] else b""
    filler = b"x" * min(len(rests), shape.length_that_counts)
    return before + b'"' + filler + unfinished, not unfinished
