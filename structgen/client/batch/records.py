"""What is kept of each row."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from jsonpointer import resolve_pointer

from structgen.client import exact_json
from structgen.client.extract.result import FieldReport, Result, least_confidence
from structgen.client.extract.tree import tree_of, written

_ABSENT = object()


@dataclass(frozen=True)
class Verdict:
    """What a person says that a document's record is."""

    value: Any  # Plain data.
    is_audit: bool = False  # The row is in a random sample that has been judged, without a gap, as far as this row.


@dataclass(frozen=True)
class Record:
    """A row's result as plain data. A record with an `error` has a value only if part of it was finished."""

    id: Any
    value: Any = None
    fields: list[FieldReport] = field(default_factory=list)
    error: str | None = None
    reviewed: Literal["accepted", "corrected"] | None = None
    cut_text: str | None = None  # What the model had written when it reached the token limit.
    steered: bool = False  # It was closed early to fit the token limit: valid, but perhaps with fillers.
    kept: dict[str, Any] = field(default_factory=dict)  # The cells that are carried over from its row.

    @property
    def confidence(self) -> float:
        """The confidence of the least certain field. A steered record has none, so that any threshold flags it."""
        return 0.0 if self.steered else least_confidence(self.fields)

    def needs_review(self, min_confidence: float) -> bool:
        return not self.reviewed and (self.error is not None or self.confidence < min_confidence)

    def under(self, verdict: Verdict | None) -> Record:
        """The model's record as a verdict leaves it. Only the values that stayed keep their reports."""
        if verdict is None:
            return self
        text = exact_json.dumps(verdict.value)
        reports = [report for report in self.fields if self._agrees(verdict.value, report["pointer"])]
        if text != exact_json.dumps(self.value):
            reports = written(tree_of(Result(fields=reports, text=text), (0, 0))).fields  # Their spans have moved.
        is_same = self.error is None and self._agrees(verdict.value, "")
        return Record(self.id, verdict.value, reports, reviewed="accepted" if is_same else "corrected", kept=self.kept)

    def _agrees(self, value: Any, pointer: str) -> bool:
        ours, theirs = (exact_json.identity(resolve_pointer(data, pointer, _ABSENT)) for data in (self.value, value))
        return ours == theirs
