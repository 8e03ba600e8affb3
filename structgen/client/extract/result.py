"""What an extraction gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from structgen.client.errors import ClientError


class Alternative(TypedDict):
    """Another value that a field might have had."""

    value: Any
    probability: float


class Box(TypedDict):
    """A rectangle on a page as a viewer shows it, in shares of its width and height from its top left corner."""

    page: int
    left: float
    top: float
    right: float
    bottom: float


class FieldReport(TypedDict):
    """What is known of one leaf value. Offsets count characters."""

    pointer: str
    span: list[int]  # In the result's `text`.
    confidence: float
    allowed_mass: float
    forced: bool
    source_span: NotRequired[list[int]]  # In the whole document; for verbatim strings and converted values.
    page: NotRequired[int]  # From 1: where the source span begins in a PDF, or the scan that the value was read from.
    boxes: NotRequired[list[Box]]  # Around the source span: one for each line or cell.
    attachment: NotRequired[str]  # In an e-mail, the file that has this page.
    alternatives: NotRequired[list[Alternative]]  # The likeliest first.
    doubtful: NotRequired[str]  # Why a spelling may have been converted wrongly.


@dataclass(frozen=True)
class Result:
    """The record of one document, or why there is none."""

    value: Any = None  # An instance of the Pydantic class, or plain data for a schema dict or a partial result.
    fields: list[FieldReport] = field(default_factory=list)
    error: ClientError | None = None
    text: str = ""  # The value as JSON.
    steered: bool = False  # `finish_within_budget` closed the output early.
    partial: bool = False  # A stream's view of the value so far: unfinished and not validated.
    reasoning_content: str = ""  # What the model thought first, if it was asked to: for each chunk, in order.

    @property
    def confidence(self) -> float:
        """The confidence of the least certain field, or 0 where there is no report."""
        return least_confidence(self.fields)


class ChunkError(ClientError):
    """Parts of a long document failed.

    `failures` maps each one's (start, end) in the document to its error. `partial` is the result of the others.
    """

    def __init__(
        self,
        message: str,
        *,
        failures: Mapping[tuple[int, int], ClientError] | None = None,
        partial: Result | None = None,
    ) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})
        self.partial = partial


def least_confidence(reports: Iterable[FieldReport]) -> float:
    """How far a group of values can be believed: as far as the least certain."""
    return min((report["confidence"] for report in reports), default=0.0)
