"""The one place where a JSON schema becomes Lark rules, and where a finished text is checked against it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jsonschema_rs

from structgen_grammars.constraint import Constraint
from structgen_grammars.errors import InvalidSchemaError, UnsatisfiableSchemaError, UnsupportedSchemaError

_WHITESPACE = {
    "standard": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "compact": {"whitespace_flexible": False},
    "flexible": {"whitespace_pattern": r"[ \t\r\n]{1,32}"},
}


@dataclass(frozen=True, slots=True)
class JsonRules:
    """Lark rules for one schema. `start` names the rule that matches a value."""

    start: str
    lark: str
    needs_source: bool = False


def json_rules(schema_text: str, options: Constraint, prefix: str) -> JsonRules:
    """Lower a schema with the whitespace and key options of `options`. Every rule's name starts with `prefix`."""
    schema = _parse(schema_text)
    _validator(schema)
    if schema is False:
        raise UnsatisfiableSchemaError("the schema false admits no value", "#")
    if options.key_order == "any":
        raise UnsupportedSchemaError('key_order "any" cannot be enforced', "#")
    schema = {} if schema is True else schema
    if not options.extra_keys:
        _close_objects(schema)
    schema["x-guidance"] = _WHITESPACE[options.whitespace]
    return JsonRules(prefix, f"{prefix}: %json {json.dumps(schema)}\n")


def json_checker(schema_text: str) -> Callable[[str, str | None], bool]:
    """A function of (text, source) that says whether the text is JSON that satisfies the schema."""
    validator = _validator(_parse(schema_text))

    def check(text: str, source: str | None) -> bool:
        try:
            return validator.is_valid(json.loads(text, parse_constant=int))
        except (ValueError, RecursionError):
            return False

    return check


def _parse(schema_text: str) -> Any:
    try:
        schema = json.loads(schema_text)
    except ValueError as error:
        raise InvalidSchemaError(f"the schema is not JSON: {error}", "#") from None
    if not isinstance(schema, dict | bool):
        raise InvalidSchemaError("a schema must be an object or a boolean", "#")
    return schema


def _validator(schema: Any) -> Any:
    def refuse(uri: str) -> Any:
        raise ValueError("other documents are never fetched")

    try:
        return jsonschema_rs.validator_for(schema, validate_formats=True, retriever=refuse)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        pointer = "".join(f"/{step}" for step in getattr(error, "instance_path", ()))
        raise InvalidSchemaError(str(error).partition("\n")[0], f"#{pointer}") from None


def _close_objects(schema: Any) -> None:
    if not isinstance(schema, dict) or "allOf" in schema:
        return
    if "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)
    maps = [child for key in ("properties", "$defs", "definitions") for child in schema.get(key, {}).values()]
    for child in (*maps, *schema.get("anyOf", ()), schema.get("items")):
        _close_objects(child)
