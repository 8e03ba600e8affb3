"""The closing summary of a job."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from structgen.client.batch.comparing import Mark
from structgen.client.batch.error_bound import FLAG_ALL, NO_LABEL, LabelledSample
from structgen.client.batch.journal import file_digest
from structgen.client.batch.read.rows import Row, parse_record
from structgen.client.batch.records import Record, Verdict
from structgen.client.batch.scoring import Scores
from structgen.client.batch.write.mismatches import MismatchFile
from structgen.client.extract.schemas import Schema
from structgen.client.seen import seen_digest

_MOST_SHOWN = 5  # Of the failures, and of the keys that the schema lacks.


@dataclass(frozen=True)
class Trust:
    """How a job's records are scored and flagged. None of it changes what the model writes."""

    min_confidence: float | None = None
    max_error: float | None = None
    ignore_case: bool = False
    ignore_order: bool = False
    mismatches: MismatchFile | None = None

    @property
    def first_threshold(self) -> float | None:
        """The threshold while the job runs. A bound is proved only at the end, and until then nothing is safe."""
        return self.min_confidence if self.max_error is None else FLAG_ALL


class Summary:
    """Counts, scores and the bound over all of an output's records, those of earlier runs too."""

    def __init__(
        self, judged: Iterable[tuple[Row, Record, Verdict | None]], schema: Schema, trust: Trust, seen: Collection[str]
    ) -> None:
        self.done = self.failed = 0
        self.scores = Scores(
            schema, trust.min_confidence, ignore_case=trust.ignore_case, ignore_order=trust.ignore_order
        )
        self.mismatches: list[tuple[Record, Mark]] = []
        self._trust = trust
        self._unreviewed = array("d")  # The confidences of the extracted records that have no verdict.
        self._failures: list[str] = []
        self._unreadable = self._scored_seen = 0
        self._first_unreadable = ""
        self._unknown_fields: Counter[str] = Counter()
        sample = LabelledSample(self.scores.comparison, seen, trust.min_confidence or 0.0)
        for row, record, verdict in judged:
            self._count(record.under(verdict))
            label = self._label(row)
            if label is not NO_LABEL:
                self._score(record, label)
                self._scored_seen += seen_digest(row.text) in seen
            if trust.max_error is not None:
                sample.add(record, _content_digest(row), label, verdict, is_picked=row.is_picked)
        self.bound = None if trust.max_error is None else sample.bound(trust.max_error)
        self.threshold = self.bound.threshold if self.bound else trust.min_confidence

    def _count(self, record: Record) -> None:
        if record.error is None:
            self.done += 1
            if not record.reviewed:
                self._unreviewed.append(record.confidence)
        else:
            self.failed += 1
            if self.failed <= _MOST_SHOWN:
                self._failures.append(record.error)

    def _label(self, row: Row) -> Any:
        try:
            return NO_LABEL if row.expected is None else parse_record(row.expected)
        except ValueError:
            self._unreadable += 1
            self._first_unreadable = self._first_unreadable or row.place
            return NO_LABEL

    def _score(self, record: Record, label: Any) -> None:
        mismatches = self.scores.add(record, label)
        if self._trust.mismatches:
            self.mismatches += [(record, mark) for mark in mismatches]
        self._unknown_fields.update(sorted(self.scores.comparison.unknown_fields(label)))

    def lines(self, total: int, reused: int) -> list[str]:
        """The summary of a job of `total` rows, of which `reused` were there before this run."""
        counts = [f"{self.done} extracted", f"{self.failed} failed"]
        if left := total - self.done - self.failed:
            counts.append(f"{left} still to do")
        if reviewed := self.done - len(self._unreviewed):
            counts.append(f"{reviewed} reviewed")
        if self.threshold is not None:
            cause = "" if self.threshold == FLAG_ALL else f"below confidence {self.threshold:g} and "
            counts.append(f"{sum(one < self.threshold for one in self._unreviewed)} {cause}flagged for review")
        earlier = f" ({reused} from an earlier run)" if reused else ""
        lines = [f"{total} record{'s' * (total != 1)}{earlier}: {', '.join(counts)}."]
        lines += [f"  {failure}" for failure in self._failures]
        if self.failed > _MOST_SHOWN:
            lines.append(f"  ... and {self.failed - _MOST_SHOWN} more, each with its error in the output")
        return [*lines, *self._label_faults(), *self._bound_lines()]

    def _bound_lines(self) -> list[str]:
        if self.bound is None:
            return []
        sources = "  Labels come from --expected, or from `structgen review OUT --audit N`."
        return [str(self.bound), *([] if self.bound.labels else [sources])]

    def _label_faults(self) -> list[str]:
        lines = []
        if self._unreadable:
            first = self._first_unreadable
            lines.append(f"{self._unreadable} not scored, as the expected value is not JSON (first: {first}).")
        if self._unknown_fields:
            shown = [f"{field} (in {count})" for field, count in self._unknown_fields.most_common(_MOST_SHOWN)]
            more = ", ..." * (len(self._unknown_fields) > _MOST_SHOWN)
            lines.append(f"Labels have keys that the schema lacks, so no record has them: {', '.join(shown)}{more}.")
        if self._scored_seen:
            lines.append(
                f"The scores are too kind: the model has seen {self._scored_seen} of the {self.scores.records} "
                "scored texts, as examples or in tuning."
            )
        return lines


def _content_digest(row: Row) -> str | None:
    if row.image:
        with suppress(OSError):  # The file has gone since it was read.
            return file_digest(Path(row.image))
        return None
    return seen_digest(row.text)
