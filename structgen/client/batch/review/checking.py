"""Holding what a person enters to the schema.

The schema is the marked one, in which a class's Decimal is a number with its bounds. A record holds it as a string.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from typing import Any

import jsonschema_rs
from jsonpointer import JsonPointer

from structgen.client import exact_json
from structgen.client.extract.convert import kinds
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Slot, types_of
from structgen.client.pointers import child, children

Problem = tuple[str, str]  # A pointer into the record, and what is wrong there.


def problems(schema: Schema, value: Any) -> list[Problem]:
    """Each way in which a record breaks the schema, at the innermost field that can be blamed."""
    plain = json.loads(exact_json.dumps(value), parse_constant=_refuse_constant)
    found = [problem for error in schema.errors(plain) for problem in _placed(error)]
    return list(dict.fromkeys([*found, *_misspelt(Slot(schema, schema.json), plain, "")]))


def fits(schema: Schema, stored: Any) -> bool:
    """Whether the schema takes a record that was stored under another. Unlike `problems`, it is never slow."""
    plain = json.loads(exact_json.dumps(as_entered(schema, stored)))
    return schema.violation(plain) is None and not any(_misspelt(Slot(schema, schema.json), plain, ""))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _placed(error: Any) -> Iterator[Problem]:
    """A union's error names no field. The errors of its one branch beside null, or of the value's type, do."""

    def is_null(branch: list[Any]) -> bool:
        return any(getattr(inner.kind, "types", None) == ["null"] and inner.instance_path == path for inner in branch)

    def is_of_its_type(branch: list[Any]) -> bool:
        is_type, is_const = (jsonschema_rs.ValidationErrorKind.Type, jsonschema_rs.ValidationErrorKind.Constant)
        return not any(
            isinstance(inner.kind, is_const) or (isinstance(inner.kind, is_type) and inner.instance_path == path)
            for inner in branch
        )

    path = error.instance_path
    branches = [branch for branch in getattr(error.kind, "context", ()) if not is_null(branch)]
    meant = list(filter(is_of_its_type, branches)) or branches
    if len(meant) == 1 and meant[0]:
        for inner in meant[0]:
            yield from _placed(inner)
    elif isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Required):
        yield JsonPointer.from_parts([*path, error.kind.property]).path, "this needs a value"
    else:
        yield JsonPointer.from_parts(path).path, error.message


def _misspelt(slot: Slot, value: Any, pointer: str) -> Iterator[Problem]:
    """The strings that are not of their `format`. A validator only looks if told to, and then refuses local times."""
    for key, item in children(value):
        yield from _misspelt(slot.inner(key), item, child(pointer, key))
    if not isinstance(value, str) or json.dumps(value, ensure_ascii=False) in slot.types:
        return
    strings = [branch for branch in slot.branches if "string" in types_of(branch)]
    if strings and not any(_is_spelt_as(branch, value) for branch in strings):
        yield pointer, f"{json.dumps(value, ensure_ascii=False)} is not a valid {strings[0]['format']}"


def _is_spelt_as(branch: dict[str, Any], text: str) -> bool:
    if not isinstance(name := branch.get("format"), str):
        return True
    may_be_local = (kinds.kind_of(branch) or "").endswith((":optional", ":absent"))
    spellings = [text, f"{text}Z"] if may_be_local else [text]
    return any(jsonschema_rs.is_valid({"format": name}, one, validate_formats=True) for one in spellings)


def converted(schema: Schema, path: Sequence[str | int], quote: str, locale: str | None, document: str) -> Any:
    """What a quote means in the field at a path: a date or a number as extraction would convert it, else the quote."""
    slot = reduce(Slot.inner, path, Slot(schema, schema.json))
    for kind, _ in slot.convertible:
        if mentions := kinds.find(kind, quote, locale, document):
            value = max(mentions, key=lambda mention: len(mention.spelling)).value
            if not isinstance(value, Decimal):
                return value
            return int(value) if kind == "integer" else exact_json.loads(format(value, "f"))
    return quote


def as_entered(schema: Schema, value: Any) -> Any:
    """A record with its Decimals as numbers."""

    def number(leaf: Any) -> Any:
        with suppress(TypeError, ValueError):
            return exact_json.loads(leaf)
        return leaf

    return _with_decimals(Slot(schema, schema.json), value, number)


def as_stored(schema: Schema, value: Any) -> Any:
    """A record with its Decimals as strings."""

    def string(leaf: Any) -> Any:
        return exact_json.dumps(leaf) if isinstance(leaf, int | float) and not isinstance(leaf, bool) else leaf

    return _with_decimals(Slot(schema, schema.json), value, string)


def _with_decimals(slot: Slot, value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _with_decimals(slot.inner(key), item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_decimals(slot.inner(index), item, change) for index, item in enumerate(value)]
    return change(value) if any(kind == "decimal" for kind, _ in slot.convertible) else value
