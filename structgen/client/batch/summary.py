"""The closing summary of a job."""

from __future__ import annotations

from collections.abc import Iterable

from structgen.client.batch.read.rows import Row, parse_record
from structgen.client.batch.records import Record
from structgen.client.batch.scoring import Scores
from structgen.client.extract.schemas import Schema

_FAILURES_SHOWN = 5


class Summary:
    """Counts over all of an output's records, those of earlier runs too."""

    def __init__(self, records: Iterable[tuple[Row, Record]], schema: Schema, min_confidence: float | None) -> None:
        self.done = self.failed = 0
        self.scores = Scores(schema, min_confidence)
        self._min_confidence = min_confidence
        self._doubtful = self._unreadable = 0
        self._failures: list[str] = []
        self._first_unreadable = ""
        for row, record in records:
            self._count(record)
            if row.expected is not None:
                self._score(row.place, row.expected, record)

    def _count(self, record: Record) -> None:
        if record.error is None:
            self.done += 1
            self._doubtful += record.needs_review(self._min_confidence or 0)
        else:
            self.failed += 1
            if self.failed <= _FAILURES_SHOWN:
                self._failures.append(record.error)

    def _score(self, place: str, expected: str, record: Record) -> None:
        try:
            value = parse_record(expected)
        except ValueError:
            self._unreadable += 1
            self._first_unreadable = self._first_unreadable or place
        else:
            self.scores.add(record, value)

    def lines(self, total: int, reused: int) -> list[str]:
        """The summary of a job of `total` rows, of which `reused` were there before this run."""
        counts = [f"{self.done} extracted", f"{self.failed} failed"]
        if left := total - self.done - self.failed:
            counts.append(f"{left} still to do")
        if self._min_confidence is not None:
            counts.append(f"{self._doubtful} below confidence {self._min_confidence:g} and flagged for review")
        earlier = f" ({reused} from an earlier run)" if reused else ""
        lines = [f"{total} record{'s' * (total != 1)}{earlier}: {', '.join(counts)}."]
        lines += [f"  {failure}" for failure in self._failures]
        if self.failed > _FAILURES_SHOWN:
            lines.append(f"  ... and {self.failed - _FAILURES_SHOWN} more, each with its error in the output")
        if self._unreadable:
            first = self._first_unreadable
            lines.append(f"{self._unreadable} not scored, as the expected value is not JSON (first: {first}).")
        return lines
