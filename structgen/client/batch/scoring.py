"""Scoring records against their labels."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from structgen.client.batch.comparing import Comparison, Mark, values_of
from structgen.client.batch.records import Record
from structgen.client.extract.schemas import Schema

_THRESHOLDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_FIELDS_SHOWN = 100
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Share:
    """A count out of a total."""

    part: float
    whole: float

    @property
    def value(self) -> float | None:
        """From 0 to 1, or None where the total is 0."""
        return self.part / self.whole if self.whole else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        if not self.whole:
            return 0.0, 1.0
        middle = self.part + _Z**2 / 2
        reach = _Z * math.sqrt(self.part * (self.whole - self.part) / self.whole + _Z**2 / 4)
        return max(0.0, (middle - reach) / (self.whole + _Z**2)), min(1.0, (middle + reach) / (self.whole + _Z**2))

    def __str__(self) -> str:
        return f"{self.value:.1%}" if self.whole else "-"


@dataclass
class ValueCounts:
    """The values that are not null, of one field or of all."""

    right: int = 0
    found: int = 0  # In the records.
    expected: int = 0  # In the labels.

    @property
    def precision(self) -> Share:
        return Share(self.right, self.found)

    @property
    def recall(self) -> Share:
        return Share(self.right, self.expected)

    @property
    def f1(self) -> Share:
        """The total is the mean of the two, since one wrong value is both a false find and a miss."""
        return Share(self.right, (self.found + self.expected) / 2)


class Scores:
    """Accuracy, precision, recall and F1 by field, and what each confidence threshold would keep.

    `fields` has the counts of each field that has a value, as in `scores.fields["/items/*/name"].f1.value`, and
    `overall` their sum.
    """

    def __init__(
        self,
        schema: Schema,
        min_confidence: float | None = None,
        *,
        ignore_case: bool = False,
        ignore_order: bool = False,
    ) -> None:
        self.comparison = Comparison(schema, ignore_case=ignore_case, ignore_order=ignore_order)
        self.records = 0
        self._counts: defaultdict[str, ValueCounts] = defaultdict(ValueCounts)
        self._total: Counter[str] = Counter()
        self._right: Counter[str] = Counter()
        thresholds = {*_THRESHOLDS, min_confidence or 0.0}
        self._kept: dict[float, Counter[str]] = {threshold: Counter() for threshold in sorted(thresholds)}

    @property
    def fields(self) -> dict[str, ValueCounts]:
        return dict(self._counts)

    @property
    def overall(self) -> ValueCounts:
        counts = self._counts.values()
        return ValueCounts(sum(c.right for c in counts), sum(c.found for c in counts), sum(c.expected for c in counts))

    def add(self, record: Record, label: Any) -> list[Mark]:
        """Score a record on the keys that its label has, and return the mismatches."""
        marks = [mark for mark in self.comparison.marks(record, label) if mark.is_right is not None]
        mismatches = [mark for mark in marks if not mark.is_right]
        self.records += 1
        for mark in marks:
            self._count(mark)
        right = len(marks) - len(mismatches)
        for threshold, kept in self._kept.items():
            if not record.needs_review(threshold):
                kept.update(records=1, fields=len(marks), right=right, perfect=int(not mismatches))
        return mismatches

    def _count(self, mark: Mark) -> None:
        self._total[mark.field] += 1
        self._right[mark.field] += bool(mark.is_right)
        for field, _ in values_of(mark.expected, mark.field):
            self._counts[field].expected += 1
            self._counts[field].right += bool(mark.is_right)
        for field, _ in values_of(mark.value, mark.field):
            self._counts[field].found += 1

    def report(self) -> str:
        """Three tables, for a terminal."""
        return "\n\n".join("\n".join(lines) for lines in (self._accuracies(), self._f1s(), self._thresholds()))

    def _accuracies(self) -> list[str]:
        shares = {field: Share(self._right[field], total) for field, total in self._total.items()}
        rows = _named(shares, Share(self._right.total(), self._total.total()))
        cells = [(name, str(share), f"{share.part}/{share.whole}") for name, share in rows]
        return _aligned([("field", "accuracy", "right"), *cells], "<><")

    def _f1s(self) -> list[str]:
        table = [("field", "precision", "95%", "found", "recall", "95%", "expected", "F1", "95%")]
        for name, counts in _named(self._counts, self.overall):
            precision = (*_with_interval(counts.precision), f"{counts.right}/{counts.found}")
            recall = (*_with_interval(counts.recall), f"{counts.right}/{counts.expected}")
            table.append((name, *precision, *recall, *_with_interval(counts.f1)))
        return _aligned(table, "<><<><<><")

    def _thresholds(self) -> list[str]:
        table = [("min confidence", "records kept", "fields right", "records all right")]
        for threshold, kept in self._kept.items():
            records, fields = Share(kept["records"], self.records), Share(kept["right"], kept["fields"])
            table.append((f"{threshold:g}", str(records), str(fields), str(Share(kept["perfect"], kept["records"]))))
        return _aligned(table, ">>>>")


def _named(by_field: dict[str, Any], overall: Any) -> list[tuple[str, Any]]:
    rows = [(field or "(value)", figures) for field, figures in by_field.items()]
    return [*rows[:_MOST_FIELDS_SHOWN], ("all fields", overall)]


def _with_interval(share: Share) -> tuple[str, str]:
    low, high = share.interval
    return str(share), f"{100 * low:.0f}-{100 * high:.0f}" if share.whole else "-"


def _aligned(table: Sequence[Sequence[str]], sides: str) -> list[str]:
    """A table's lines. `sides` has `<` or `>` for each column."""
    specs = [f"{side}{max(map(len, cells))}" for side, cells in zip(sides, zip(*table, strict=True), strict=True)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in table]
