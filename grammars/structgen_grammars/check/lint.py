"""Finds what is legal in a schema but probably not what its author meant."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jsonpointer import escape

from structgen_grammars.schema.ir.formats import FORMATS
from structgen_grammars.schema.read.keywords import (
    ENFORCED,
    KIND_OF_KEYWORD,
    KNOWN_KEYWORDS,
    NEEDS,
    SCHEMA_LISTS,
    SCHEMA_MAPS,
    SCHEMA_VALUES,
    UNDECLARED,
    draft_of,
)

MAX_WARNINGS = 100
# OpenAPI has formats for numbers too, such as int32.
_TYPE_OF_KEYWORD = {k: kind for k, kind in KIND_OF_KEYWORD.items() if k != "format"} | {"patternProperties": "object"}
_TYPE_OF_VALUE = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_COMBINERS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"}
_MAPS = SCHEMA_MAPS | {"$defs", "definitions", "dependencies"}
_NEEDS = NEEDS | {"nullable": "type"}
_WRAPPERS = {"schema", "json_schema", "parameters", "input_schema"}  # Where APIs put a schema in a larger object.
_PATTERN_TRAPS = {  # Other dialects, Pydantic's among them, read these differently.
    re.compile("\b"): r"the pattern holds a backspace character; in JSON, a word boundary is written \\b",
}

Finding = tuple[str, str]  # The keyword, and what is wrong with it.


@dataclass(frozen=True, slots=True)
class SchemaWarning:
    """A likely mistake, at the JSON pointer of its keyword."""

    pointer: str
    keyword: str | None
    message: str


class _Object(dict[str, Any]):
    """A JSON object that remembers the keys that its text gave more than once."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs) if len(pairs) > len(self) else {}
        self.repeated = [key for key, count in counts.items() if count > 1]


def lint(schema_text: str) -> list[SchemaWarning]:
    """The first warnings, in the order of the text. What is plainly invalid is left to the compiler."""
    try:
        root = json.loads(schema_text, object_pairs_hook=_Object)
    except (ValueError, RecursionError):
        return []
    warnings: list[SchemaWarning] = []
    for pointer, schema, combined, draft in _subschemas(root):
        for keyword, message in _findings(schema, combined, draft):
            warnings.append(SchemaWarning(f"{pointer}/{escape(keyword)}", keyword, message))
            if len(warnings) == MAX_WARNINGS:
                return warnings
    return warnings


def _subschemas(root: Any) -> Iterator[tuple[str, _Object, bool, int]]:
    """Each object that is a schema, whether it is one of several that describe the same value, and its draft."""
    stack = [("#", root, False, UNDECLARED)]
    while stack:
        pointer, schema, combined, draft = stack.pop()
        if not isinstance(schema, _Object):
            continue
        draft = draft_of(schema, draft, pointer)
        yield pointer, schema, combined, draft
        for keyword, value in reversed(schema.items()):
            steps: list[tuple[str, Any]] = []
            if keyword in _MAPS and isinstance(value, dict):
                steps = [(f"/{escape(name)}", child) for name, child in value.items()]
            elif keyword == "components" and _has_component_schemas(value):
                steps = [(f"/schemas/{escape(name)}", child) for name, child in value["schemas"].items()]
            elif keyword in SCHEMA_LISTS | SCHEMA_VALUES:
                steps = (
                    [(f"/{i}", child) for i, child in enumerate(value)] if isinstance(value, list) else [("", value)]
                )
            stack += [
                (f"{pointer}/{keyword}{step}", child, keyword in _COMBINERS, draft) for step, child in reversed(steps)
            ]


def _has_component_schemas(value: Any) -> bool:
    """Whether the value is OpenAPI's `components`, which references lead into."""
    return isinstance(value, dict) and isinstance(value.get("schemas"), dict)


def _findings(schema: _Object, combined: bool, draft: int) -> Iterator[Finding]:
    for keyword in schema.repeated:
        yield keyword, f"{keyword!r} is given more than once, and only the last counts"
    for name in getattr(schema.get("properties"), "repeated", ()):
        yield "properties", f"the property {name!r} is declared more than once, and only the last counts"
    yield from _unknown_keywords(schema)
    yield from _ignored_by_draft(schema, draft)
    yield from _idle_keywords(schema, draft)
    yield from _type_mismatches(schema)
    if not combined and schema.keys().isdisjoint({*_COMBINERS, "$ref", "patternProperties"}):
        yield from _undeclared_names(schema)
    name = schema.get("format")
    if isinstance(name, str) and name not in FORMATS:
        yield "format", f"the format {name!r} is not known, so it is not enforced{_suggestion(name, FORMATS)}"
    if isinstance(pattern := schema.get("pattern"), str):
        yield from (("pattern", message) for trap, message in _PATTERN_TRAPS.items() if trap.search(pattern))


def _unknown_keywords(schema: _Object) -> Iterator[Finding]:
    for keyword, value in schema.items():
        if keyword in KNOWN_KEYWORDS or (keyword == "components" and _has_component_schemas(value)):
            continue
        suggestion = _suggestion(keyword, KNOWN_KEYWORDS)
        if keyword in _WRAPPERS and isinstance(value, dict) and "properties" in value:
            suggestion = "; if its value is the schema, pass that alone"
        if not suggestion and isinstance(value, dict) and "type" in value and not keyword.startswith("x-"):
            suggestion = '; if it is a property, it belongs under "properties"'
        if suggestion or not keyword.startswith("x-"):
            yield keyword, f"{keyword!r} is not a keyword, so it has no effect{suggestion}"


def _ignored_by_draft(schema: _Object, draft: int) -> Iterator[Finding]:
    for keyword in filter(ENFORCED[UNDECLARED].__contains__, schema):
        if keyword not in ENFORCED[draft]:
            yield keyword, f"{keyword!r} is not in draft {draft}, which $schema names, so it has no effect"
        elif 4 <= draft <= 7 and "$ref" in schema and keyword not in ("$ref", "x-verbatim"):
            yield keyword, f"in draft {draft}, {keyword!r} has no effect beside $ref; put the $ref in an allOf"


def _idle_keywords(schema: _Object, draft: int) -> Iterator[Finding]:
    """Keywords that only work together with another."""
    for keyword in filter(ENFORCED[draft].__contains__, schema):
        if keyword in _NEEDS and _NEEDS[keyword] not in schema and schema[keyword] is not False:
            yield keyword, f"{keyword!r} has no effect without {_NEEDS[keyword]!r} beside it"
        elif keyword == "nullable" and schema[keyword] is True and _leaves_out_null(schema.get("enum")):
            yield keyword, "'nullable' has no effect, since null is not in the enum"
        elif keyword == "additionalItems" and not isinstance(schema.get("items"), list):
            yield keyword, "'additionalItems' has no effect unless 'items' is an array; after prefixItems, use 'items'"


def _leaves_out_null(enum: Any) -> bool:
    return isinstance(enum, list) and None not in enum


def _type_mismatches(schema: _Object) -> Iterator[Finding]:
    declared = schema.get("type")
    if not isinstance(declared, str | list):
        return
    names = [declared] if isinstance(declared, str) else list(map(str, declared))
    types = {"number" if name == "integer" else name for name in names}
    if schema.get("nullable"):
        types.add("null")
    for keyword in schema:
        if (kind := _TYPE_OF_KEYWORD.get(keyword)) and kind not in types:
            yield keyword, f"{keyword!r} is for {kind}s, so it has no effect on {' or '.join(names)}"
    for value in schema["enum"] if isinstance(schema.get("enum"), list) else ():
        if _TYPE_OF_VALUE.get(dict if isinstance(value, dict) else type(value), "null") not in types:
            yield "enum", f"{json.dumps(value)[:60]} is not of type {' or '.join(names)}, so it can never be chosen"


def _undeclared_names(schema: _Object) -> Iterator[Finding]:
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict) and isinstance(required, list):
        for name in required:
            if isinstance(name, str) and name not in properties:
                yield "required", f"{name!r} is required but is not among the properties{_suggestion(name, properties)}"


def _suggestion(word: str, known: Iterable[str]) -> str:
    by_folded = {_fold(name): name for name in sorted(known)[:1000]}
    close = difflib.get_close_matches(_fold(word), by_folded, n=1, cutoff=0.75)
    return f"; did you mean {by_folded[close[0]]!r}?" if close else ""


def _fold(word: str) -> str:
    return word[:64].lower().replace("_", "").replace("-", "")
