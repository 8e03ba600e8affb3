"""Holding a record against its label, value by value."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from jsonpointer import set_pointer

from structgen.client import exact_json
from structgen.client.batch.records import Record
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Slot
from structgen.client.pointers import child, children

_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,9})?")


@dataclass(frozen=True)
class Mark:
    """One place in a record, with what the model wrote there and what the label has."""

    pointer: str  # In the model's record. An item that it lacks has an index past the list's end.
    field: str  # The pointer with `*` for each index.
    value: Any
    expected: Any
    is_right: bool | None  # None where the label lacks the key.


class Comparison:
    """What counts as the same value. Without a schema, no string is taken for a number."""

    def __init__(self, schema: Schema | None, *, ignore_case: bool = False, ignore_order: bool = False) -> None:
        self._schema = schema
        self._root = schema and Slot(schema, schema.json)
        self._ignore_case = ignore_case
        self._ignore_order = ignore_order

    def marks(self, record: Record, label: Any) -> list[Mark]:
        """A mark for each leaf of the label, each surplus item, and each key that only the record has.

        A key that the record lacks counts as null. A failed record has no values and is wrong throughout.
        """
        if record.error is not None:
            return [Mark(m.pointer, m.field, None, m.expected, False) for m in self._marks(None, None, label, "", "")]
        return list(self._marks(record.value, record.value, label, "", ""))

    def unknown_fields(self, label: Any) -> set[str]:
        """The fields of a label that no record can have, since the schema lacks their key."""
        return set(_unknown_fields(label, self._root, "") if self._root else ())

    def _marks(self, whole: Any, value: Any, expected: Any, pointer: str, field: str) -> Iterator[Mark]:
        if not (isinstance(expected, dict | list) and expected):
            yield Mark(pointer, field, value, expected, self._is_same(whole, value, expected, pointer))
            return
        if type(value) is not type(expected):
            if value is not None:
                yield Mark(pointer, field, value, None, False)
            value = type(expected)()
        found, wanted = dict(children(value)), dict(children(expected))
        if isinstance(expected, list) and self._ignore_order:
            wanted = self._paired(whole, value, expected, pointer)
        for key in {**wanted, **found}:
            place = child(pointer, key), _inner_field(field, key)
            if key in wanted:
                yield from self._marks(whole, found.get(key), wanted[key], *place)
            else:
                yield Mark(*place, found[key], None, False if isinstance(key, int) else None)

    def _paired(self, whole: Any, items: list[Any], expected: list[Any], pointer: str) -> dict[str | int, Any]:
        """The expected items, each under the index of the item that is most like it."""
        indexes: dict[Any, list[int]] = {}
        for index, item in enumerate(items):
            indexes.setdefault(exact_json.identity(item), []).append(index)
        paired: dict[int, Any] = {}
        left: dict[int, Any] = {}
        for number, wanted in enumerate(expected):  # Equal items first, which spares a long list most of the pairs.
            if equal := indexes.get(exact_json.identity(wanted)):
                paired[equal.pop(0)] = wanted
            else:
                left[number] = wanted

        def likeness(pair: tuple[int, int]) -> tuple[bool, int]:
            index, number = pair
            marks = list(self._marks(whole, items[index], left[number], child(pointer, index), ""))
            shared = sum(bool(mark.is_right) for mark in marks if any(values_of(mark.value)))
            return all(mark.is_right is not False for mark in marks), shared

        pairs = [(index, number) for index in range(len(items)) if index not in paired for number in left]
        for index, number in sorted(pairs, key=likeness, reverse=True):
            if index not in paired and number in left:
                paired[index] = left.pop(number)
        return dict([*sorted(paired.items()), *enumerate(left.values(), len(items))])

    def _is_same(self, whole: Any, value: Any, expected: Any, pointer: str) -> bool:
        if self._ignore_case and isinstance(value, str) and isinstance(expected, str):
            value, expected = value.casefold(), expected.casefold()
        if exact_json.identity(value) == exact_json.identity(expected):
            return True
        # A Decimal is stored as a string. Where the schema also takes a number, "38.60" is 38.6 and "38.6".
        spelling = expected if isinstance(expected, str) else exact_json.dumps(expected)
        if not (isinstance(value, str) and _DECIMAL.fullmatch(value) and _DECIMAL.fullmatch(spelling)):
            return False
        if self._schema is None or Decimal(value) != Decimal(spelling):
            return False
        record = json.loads(exact_json.dumps(whole))
        as_number = set_pointer(record, pointer, float(value), inplace=False) if pointer else float(value)
        return len(self._schema.errors(as_number)) <= len(self._schema.errors(record))


def values_of(value: Any, field: str = "") -> Iterator[tuple[str, Any]]:
    """Each string, number and boolean in a value that stands at `field`, with its own field."""
    if value is not None and not isinstance(value, dict | list):
        yield field, value
    for key, inner in children(value):
        yield from values_of(inner, _inner_field(field, key))


def _unknown_fields(label: Any, slot: Slot, field: str) -> Iterator[str]:
    for key, inner in children(label):
        if isinstance(key, str) and not slot.asks_for(key):
            yield child(field, key)
        elif isinstance(inner, dict | list):
            yield from _unknown_fields(inner, slot.inner(key), _inner_field(field, key))


def _inner_field(field: str, key: str | int) -> str:
    return child(field, "*" if isinstance(key, int) else key)
