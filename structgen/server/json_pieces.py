"""Writing JSON, whole or in pieces of a millisecond or two each."""

import json
from array import array
from collections.abc import Iterator
from typing import Any

import orjson

from structgen.engine.wire.lazy import LazyList

_PIECE_WEIGHT = 16_384  # In JSON values
_CHARS_IN_A_VALUE = 64
_DEEPEST_CUT = 8  # Deeper than any reply's own structure
_SCALARS = frozenset({int, float, bool, type(None)})


def json_bytes(content: Any) -> bytes:
    """Plain data, or lazy lists of it, as compact JSON."""
    try:  # A lazy list is a dataclass, which orjson would otherwise write field by field.
        return orjson.dumps(content, default=_listed, option=orjson.OPT_PASSTHROUGH_DATACLASS)
    except orjson.JSONEncodeError:  # orjson takes no integer beyond 64 bits, and a schema's example may hold one.
        return json.dumps(content, separators=(",", ":"), default=_listed).encode()


def is_one_piece(content: Any) -> bool:
    """Whether it is quickly written. A list that begins with a number is taken to hold only numbers."""
    weight, unread = 0, [content]
    for value in unread:
        kind = type(value)
        if kind is str:
            weight += len(value) // _CHARS_IN_A_VALUE
        elif kind in (dict, list, array, LazyList):
            item_weight = _item_weight(value)
            weight += len(value) * (item_weight or 1)
            if not item_weight and weight <= _PIECE_WEIGHT:
                unread += value.values() if kind is dict else value
        if weight > _PIECE_WEIGHT:
            return False
    return True


def json_pieces(content: Any, depth: int = 0) -> Iterator[bytes]:
    """The pieces that join to `json_bytes(content)`."""
    if not content or isinstance(content, str) or depth == _DEEPEST_CUT or is_one_piece(content):
        yield json_bytes(content)
    elif isinstance(content, dict):
        for index, (key, value) in enumerate(content.items()):
            yield (b"," if index else b"{") + json_bytes(key) + b":"
            yield from json_pieces(value, depth + 1)
        yield b"}"
    elif item_weight := _item_weight(content):
        step = max(1, _PIECE_WEIGHT // item_weight)
        for start in range(0, len(content), step):
            yield (b"," if start else b"[") + json_bytes(content[start : start + step])[1:-1]
        yield b"]"
    else:
        for index, item in enumerate(content):
            yield b"," if index else b"["
            yield from json_pieces(item, depth + 1)
        yield b"]"


def _item_weight(container: Any) -> int:
    """The weight that all its items share, or 0 if each must be looked at."""
    if type(container) is LazyList:
        return container.item_weight
    return int(type(container) is not dict and len(container) > 0 and type(container[0]) in _SCALARS)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, LazyList) and value.make_all:
        return value.make_all(value.rows)
    if isinstance(value, LazyList | array):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not JSON data")
