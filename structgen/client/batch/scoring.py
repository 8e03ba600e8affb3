"""Scoring records against expected values."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from jsonpointer import resolve_pointer, set_pointer

from structgen.client import exact_json
from structgen.client.batch.records import Record
from structgen.client.extract.schemas import Schema
from structgen.client.pointers import child, children

_THRESHOLDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_FIELDS_SHOWN = 100
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,9})?")


def compare(value: Any, expected: Any, pointer: str = "", field: str = "") -> Iterator[tuple[str, str, bool]]:
    """(pointer, field, whether it is right) for each leaf of the expected value.

    A field is a pointer with `*` for each index. Keys that are not expected are not scored, and a missing key
    counts as null. Array items are compared by position, and each surplus item is one wrong value.
    """
    branches = dict(children(expected))
    if not branches:
        yield pointer, field, exact_json.identity(value) == exact_json.identity(expected)
        return
    found = dict(children(value)) if type(value) is type(expected) else {}
    for key, branch in branches.items():
        step = "*" if isinstance(key, int) else key
        yield from compare(found.get(key), branch, child(pointer, key), child(field, step))
    if isinstance(expected, list):
        yield from ((child(pointer, index), child(field, "*"), False) for index in found if index not in branches)


class Scores:
    """Accuracy by field, and what each confidence threshold would keep. A failed record is wrong throughout."""

    def __init__(self, schema: Schema, min_confidence: float | None = None) -> None:
        self._schema = schema
        self.records = 0
        self._total: Counter[str] = Counter()
        self._right: Counter[str] = Counter()
        thresholds = {*_THRESHOLDS, min_confidence or 0.0}
        self._kept: dict[float, Counter[str]] = {threshold: Counter() for threshold in sorted(thresholds)}

    def add(self, record: Record, expected: Any) -> None:
        marks = [
            (field, not record.error and (right or self._is_same_decimal(record.value, expected, pointer)))
            for pointer, field, right in compare(record.value, expected)
        ]
        right = sum(is_right for _, is_right in marks)
        self.records += 1
        self._total.update(field for field, _ in marks)
        self._right.update(field for field, is_right in marks if is_right)
        for threshold, kept in self._kept.items():
            if not record.needs_review(threshold):
                kept.update(records=1, fields=len(marks), right=right, perfect=int(right == len(marks)))

    def _is_same_decimal(self, value: Any, expected: Any, pointer: str) -> bool:
        """A Decimal is stored as a string. Where the schema also takes a number, "38.60" is 38.6 and "38.6"."""
        ours, theirs = (resolve_pointer(data, pointer, None) for data in (value, expected))
        spelling = theirs if isinstance(theirs, str) else exact_json.dumps(theirs)
        if not (isinstance(ours, str) and _DECIMAL.fullmatch(ours) and _DECIMAL.fullmatch(spelling)):
            return False
        if Decimal(ours) != Decimal(spelling):
            return False
        record = json.loads(exact_json.dumps(value))
        as_number = set_pointer(record, pointer, float(ours), inplace=False) if pointer else float(ours)
        return len(self._schema.errors(as_number)) <= len(self._schema.errors(record))

    def report(self) -> str:
        """Two tables, for a terminal."""
        fields = [(field or "(value)", self._right[field], total) for field, total in self._total.items()]
        fields = [*fields[:_MOST_FIELDS_SHOWN], ("all fields", self._right.total(), self._total.total())]
        width = max(len(name) for name, _, _ in fields)
        lines = [f"{'field':<{width}}  accuracy  right"]
        lines += [f"{name:<{width}}  {_share(right, total):>8}  {right}/{total}" for name, right, total in fields]
        lines += ["", "min confidence  records kept  fields right  records all right"]
        lines += [
            f"{threshold:>14g}  {_share(kept['records'], self.records):>12}  "
            f"{_share(kept['right'], kept['fields']):>12}  {_share(kept['perfect'], kept['records']):>17}"
            for threshold, kept in self._kept.items()
        ]
        return "\n".join(lines)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"
