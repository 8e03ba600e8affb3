"""What is kept of each row."""

from dataclasses import dataclass, field
from typing import Any

from structgen.client.extract.result import FieldReport, least_confidence


@dataclass(frozen=True)
class Record:
    """A row's result as plain data. A record with an `error` has a value only if part of its document was read."""

    id: Any
    value: Any = None
    fields: list[FieldReport] = field(default_factory=list)
    error: str | None = None

    @property
    def confidence(self) -> float:
        """The confidence of the least certain field."""
        return least_confidence(self.fields)

    def needs_review(self, min_confidence: float) -> bool:
        return self.error is not None or self.confidence < min_confidence
