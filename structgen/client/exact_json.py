"""JSON whose numbers keep their spelling, so that `1234.50` or thirty digits are written as they were read."""

from __future__ import annotations

import json
from decimal import Decimal, InvalidOperation
from typing import Any

_ENCODER = json.JSONEncoder(ensure_ascii=False)  # `json.dumps` would make one for each value.
_WORDS = {None: "null", True: "true", False: "false"}


class SpeltNumber(float):
    """A float that remembers the JSON it was read from."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def loads(text: str, *, strict: bool = True) -> Any:
    """`json.loads`, with a SpeltNumber for each float."""
    return json.loads(text, parse_float=SpeltNumber, strict=strict)


def dumps(value: Any) -> str:
    """`json.dumps`, which cannot itself be told how to write a number."""
    if isinstance(value, str):
        return _ENCODER.encode(value)
    if value is None or isinstance(value, bool):
        return _WORDS[value]
    if isinstance(value, SpeltNumber):
        return value.spelling
    if isinstance(value, dict):
        members = (f"{dumps(key)}: {dumps(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumps, value)) + "]"
    return _ENCODER.encode(value)


def identity(value: Any) -> Any:
    """A hashable key that is equal for equal JSON: 1.0 is 1 and is not true, and every digit counts."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("list", *map(identity, value))
    if isinstance(value, bool):
        return ("boolean", value)
    try:
        return Decimal(dumps(value)) if isinstance(value, float) else value
    except InvalidOperation:  # An exponent of twenty digits.
        return ("number", dumps(value))
