"""Turns the plainest JSON schemas into expressions, for an operator who has forced xgrammar or outlines.

Those engines' own schema readers pass over keywords that they cannot enforce. This one refuses them.
"""

import json
import math
from typing import Any

from jsonpointer import escape

from structgen_grammars.constraint import Constraint
from structgen_grammars.errors import GrammarError, UnsupportedSchemaError
from structgen_grammars.regex.python import parse_regex
from structgen_grammars.regex.tree import EMPTY, NOTHING, Node, Text, choice, one_of, repeat, sequence
from structgen_grammars.schema.emit import digit_ranges
from structgen_grammars.schema.read.document import Place, SchemaDocument
from structgen_grammars.schema.validator import Validator
from structgen_grammars.syntax.nodes import GrammarRule

_ANNOTATIONS = {"$schema", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}
_ANNOTATIONS |= {"deprecated", "readOnly", "writeOnly"}
_KEYWORDS = {
    "null": set(),
    "boolean": set(),
    "integer": {"minimum", "maximum"},
    "number": set(),
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_CHARACTER = (
    r'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u(?ai:([0-9a-ce-f][0-9a-f]|d[0-7])[0-9a-f]{2})'
    r"|u(?ai:d[89ab][0-9a-f]{2})\\u(?ai:d[c-f][0-9a-f]{2}))"
)
_NUMBER = r"-?(0|[1-9]\d{0,17})(\.\d{1,17})?([eE][+-]?\d{1,2})?"
_LARGEST_INTEGER = 10**18 - 1
_MAX_GAP = 16


def plain_schema(schema_text: str, options: Constraint) -> Node:
    """The JSON values under the schema, written as `options` asks. `lower_schema` must have passed it."""
    document = SchemaDocument(schema_text)
    return _Speller(document, options).rule(document.root)


class _Speller:
    def __init__(self, document: SchemaDocument, options: Constraint) -> None:
        self._document, self._options = document, options
        self._rules: dict[str, GrammarRule] = {}
        self._character = parse_regex(_CHARACTER)
        self._gap = repeat(one_of(" \t\r\n"), 0, _MAX_GAP) if options.whitespace == "flexible" else EMPTY
        space = Text(" ") if options.whitespace == "standard" else self._gap
        self._comma, self._colon = (sequence(self._gap, Text(sign), space) for sign in ",:")

    def rule(self, place: Place) -> Node:
        """A rule, since the place may refer to itself."""
        if place.pointer not in self._rules:
            rule = self._rules[place.pointer] = GrammarRule(place.pointer, NOTHING)
            rule.body = self._value(place)
        return self._rules[place.pointer]

    def _child(self, parent: Place, schema: Any, path: str) -> Node:
        return self._value(self._document.child(parent, schema, path))

    def _value(self, place: Place) -> Node:
        schema, pointer = place.schema, place.pointer
        if schema is False:
            return NOTHING
        keywords = [key for key in schema if key not in _ANNOTATIONS] if isinstance(schema, dict) else []
        if keywords == ["$ref"]:
            return self.rule(self._document.follow(place, "$ref"))
        if keywords == ["anyOf"]:
            return choice(*(self._child(place, item, f"anyOf/{i}") for i, item in enumerate(schema["anyOf"])))
        if listed := next((key for key in ("const", "enum") if key in keywords), None):
            _allow_only({"type", listed}, keywords, pointer)
            fits = Validator(json.dumps({"type": schema["type"]} if "type" in schema else {})).accepts
            values = schema["enum"] if listed == "enum" else [schema["const"]]
            return choice(*(self._constant(value) for value in values if fits(json.dumps(value))))
        if "type" not in keywords:
            raise _refusal(keywords[0] if keywords else "type", pointer, "a value of any type")
        types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        if "number" in types:
            types = [name for name in types if name != "integer"]
        _allow_only({"type"}.union(*(_KEYWORDS[name] for name in types)), keywords, pointer)
        return choice(*(self._typed(name, place) for name in types))

    def _constant(self, value: Any) -> Node:
        separators = (",", ":") if self._options.whitespace == "compact" else (", ", ": ")
        return Text(json.dumps(value, ensure_ascii=False, separators=separators))

    def _typed(self, name: str, place: Place) -> Node:
        schema = place.schema
        if name == "object":
            return self._object(place)
        if name == "array":
            return self._array(place)
        if name == "string":
            return sequence(Text('"'), repeat(self._character, *_counts(schema, "Length")), Text('"'))
        if name == "integer":
            low = max(math.ceil(schema.get("minimum", -_LARGEST_INTEGER)), -_LARGEST_INTEGER)
            high = min(math.floor(schema.get("maximum", _LARGEST_INTEGER)), _LARGEST_INTEGER)
            return choice(sequence(Text("-"), _naturals(max(1, -high), -low)), _naturals(max(0, low), high))
        return parse_regex({"null": "null", "boolean": "true|false", "number": _NUMBER}[name])

    def _array(self, place: Place) -> Node:
        schema = place.schema
        if isinstance(schema.get("items"), list):
            raise _refusal("items", place.pointer)
        least, most = _counts(schema, "Items")
        item = NOTHING if most == 0 else self._child(place, schema.get("items"), "items")
        others = repeat(sequence(self._comma, item), max(0, least - 1), most - 1 if most else None)
        return self._enclosed("[", sequence(item, others), "]", may_be_empty=least == 0)

    def _object(self, place: Place) -> Node:
        schema, pointer = place.schema, place.pointer
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        if schema.get("additionalProperties", self._options.extra_keys or not properties) is not False:
            raise _refusal("additionalProperties", pointer, "an object with undeclared keys")
        if not required <= properties.keys():
            raise _refusal("required", pointer, "a required key that is not declared")
        if self._options.key_order == "any" and len(properties) > 1:
            raise _refusal("properties", pointer, 'key_order "any"')
        members: Node = NOTHING  # From some key to the last, without a comma in front.
        later: Node = EMPTY  # The same, each with a comma in front, and perhaps none of them.
        for key, subschema in reversed(properties.items()):
            value = self._child(place, subschema, f"properties/{escape(key)}")
            member = sequence(self._constant(key), self._colon, value)
            members = choice(sequence(member, later), NOTHING if key in required else members)
            later = sequence(repeat(sequence(self._comma, member), int(key in required), 1), later)
        return self._enclosed("{", members, "}", may_be_empty=not required)

    def _enclosed(self, opening: str, inside: Node, closing: str, may_be_empty: bool) -> Node:
        filled = repeat(sequence(inside, self._gap), 0 if may_be_empty else 1, 1)
        return sequence(Text(opening), self._gap, filled, Text(closing))


def _counts(schema: dict[str, Any], noun: str) -> tuple[int, int | None]:
    most = schema.get(f"max{noun}")
    return int(schema.get(f"min{noun}", 0)), None if most is None else int(most)


def _naturals(low: int, high: int) -> Node:
    pattern = digit_ranges.integers(low, high)
    return parse_regex(pattern) if pattern else NOTHING


def _allow_only(allowed: set[str], keywords: list[str], pointer: str) -> None:
    for keyword in keywords:
        if keyword not in allowed:
            raise _refusal(keyword, pointer)


def _refusal(keyword: str, pointer: str, what: str | None = None) -> GrammarError:
    cause = f"the forced back end cannot enforce {what or repr(keyword) + ' here'}"
    return UnsupportedSchemaError(cause, f"{pointer}/{keyword}", keyword, 'Use the back end "auto".')
