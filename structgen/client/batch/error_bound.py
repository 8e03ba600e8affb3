"""A proven bound on the share of wrong records among those that are not flagged for review."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from structgen.client.batch.comparing import Comparison
from structgen.client.batch.records import Record
from structgen.client.batch.thresholds import candidates, lowest_proved, more_labels_needed
from structgen.client.errors import InputError
from structgen.client.extract.result import Result
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.seen import seen_digest

FLAG_ALL = math.inf  # The threshold that no record reaches.


@dataclass(frozen=True)
class ErrorBound:
    """What `bound_errors` proved. Printed, it says so in words."""

    max_error: float
    threshold: float  # Records below it need review. Infinite where nothing was proved.
    labels: int  # How many counted as evidence.
    labels_kept: int  # Of those, how many reach the threshold. All of them where nothing was proved.
    wrong: int  # Among `labels_kept`.
    more_labels: int | None  # An estimate. 0 where the bound is proved, and None where no number would do.
    set_aside: Mapping[str, int]  # The labels that did not count, by cause.
    partial_labels: int  # They match their record but lack one of its keys, and so count as wrong.

    @property
    def is_proved(self) -> bool:
        return self.threshold != FLAG_ALL

    def needs_review(self, result: Result | float) -> bool:
        """Whether a result, or a confidence, is outside the promise."""
        return _as_record(result).needs_review(self.threshold)

    def __str__(self) -> str:
        lines = [self._proof() if self.is_proved else self._shortfall()]
        lines += [f"  {_labels(count)} set aside: {cause}." for cause, count in self.set_aside.items()]
        if self.partial_labels:
            lines.append(
                f"  {_labels(self.partial_labels)} counted as wrong for lack of a key that the record has. "
                "Give every key, with null where there is no value."
            )
        return "\n".join(lines)

    def _proof(self) -> str:
        return (
            f"With 95% confidence, at most {100 * self.max_error:g}% of the records that are not flagged are wrong. "
            f"The threshold is {self.threshold}; of {_labels(self.labels)}, {self.labels_kept} reach it, "
            f"with {self.wrong} wrong."
        )

    def _shortfall(self) -> str:
        if not self.labels:
            advice = f"There are no labels to go by; it takes at least {self.more_labels}, of rows picked at random."
        elif self.more_labels is None:
            advice = "At these rates, even the surest records are wrong too often for any number of labels to do."
        else:
            advice = f"At these rates it takes about {self.more_labels} more, of rows picked at random."
        seen = f"{_labels(self.labels)} counted, with {self.wrong} wrong. " if self.labels else ""
        claim = f"that at most {100 * self.max_error:g}% of the records above any threshold are wrong"
        return f"The labels cannot prove {claim}, so every record is flagged. {seen}{advice}"


class LabelledSample:
    """A job's confidences, and the labels that may count as evidence about them."""

    def __init__(self, comparison: Comparison, seen: Collection[str] = (), min_confidence: float = 0.0) -> None:
        self.set_aside: Counter[str] = Counter()
        self._comparison = comparison
        self._seen = seen
        self._min_confidence = min_confidence
        self._confidences: list[float] = []
        self._outcomes: list[tuple[float, bool]] = []
        self._labelled_digests: set[str] = set()
        self._partial = 0

    def add(self, record: Record, digest: str | None, *, is_labelled: bool = False, label: Any = None) -> None:
        """Take in any record of the job. `digest` is the `seen_digest` of its document, where that is known."""
        cause = self._cause_to_leave_out(record, digest)
        if cause is None:
            self._confidences.append(record.confidence)
        if not is_labelled:
            return
        if cause is None:
            marks = {mark.is_right for mark in self._comparison.marks(record, label)}
            self._partial += None in marks and False not in marks
            # A wrong repeat stays: a common text that the model gets wrong weighs as much in the job.
            if marks == {True} and digest in self._labelled_digests:
                cause = "the text repeats another labelled one"
            else:
                self._outcomes.append((record.confidence, marks == {True}))
            if digest:
                self._labelled_digests.add(digest)
        if cause:
            self.set_aside[cause] += 1

    def _cause_to_leave_out(self, record: Record, digest: str | None) -> str | None:
        if digest in self._seen:
            return "the model has seen the text, as an example or in tuning"
        if record.error is not None:
            return "the record failed, and is flagged anyway"
        if record.confidence < self._min_confidence:
            return f"the record is below confidence {self._min_confidence:g}, and is flagged anyway"
        return None

    def bound(self, max_error: float) -> ErrorBound:
        steps = candidates(self._confidences, self._outcomes)
        proved = lowest_proved(steps, max_error)
        return ErrorBound(
            max_error,
            threshold=proved.threshold if proved else FLAG_ALL,
            labels=len(self._outcomes),
            labels_kept=proved.labelled if proved else len(self._outcomes),
            wrong=proved.wrong if proved else sum(not is_right for _, is_right in self._outcomes),
            more_labels=0 if proved else more_labels_needed(steps, max_error),
            set_aside=dict(self.set_aside),
            partial_labels=self._partial,
        )


def bound_errors(
    results: Iterable[Result | float],
    labels: Iterable[Any],
    max_error: float,
    *,
    schema: Any = None,
    ignore_case: bool = False,
    ignore_order: bool = False,
    texts: Iterable[str] | None = None,
    seen: Iterable[str] = (),
) -> ErrorBound:
    """The lowest threshold above which, with 95% confidence, at most `max_error` of a job's records are wrong.

    `results` are all of the job's results, and `labels` has for each its right record, or None. The labelled ones must
    be a random sample. A confidence can stand for a result, and its label then says whether the record is right.

    With the `schema`, a Decimal is compared as a number. With the results' `texts`, a repeated text proves no more than
    one, and a text among `seen` (examples, or what the model was tuned on) proves nothing.
    """
    if not 0 < max_error < 1:
        raise InputError(f"max_error must be above 0 and below 1, got {max_error!r}")
    results, labels, seen_digests = list(results), list(labels), set(map(seen_digest, seen))
    if seen_digests and texts is None:
        raise InputError("seen needs texts, to tell which results are of them")
    digests = [None] * len(results) if texts is None else list(map(seen_digest, texts))
    for name, given in (("labels", labels), ("texts", digests)):
        if len(given) != len(results):
            raise InputError(f"there are {len(results)} results but {len(given)} {name}; each needs one")
    comparison = Comparison(
        None if schema is None else Schema(schema), ignore_case=ignore_case, ignore_order=ignore_order
    )
    sample = LabelledSample(comparison, seen_digests)
    for index, (result, label, digest) in enumerate(zip(results, labels, digests, strict=True)):
        record = _as_record(result)
        if label is None:
            sample.add(record, digest)
        elif isinstance(result, Result):
            sample.add(record, digest, is_labelled=True, label=plain_data(label))
        elif label in (True, False):
            sample.add(record, digest, is_labelled=True, label=bool(label))
        else:
            raise InputError(f"labels[{index}] is the label of a confidence, so it must be True, False or None")
    return sample.bound(max_error)


def _as_record(result: Result | float) -> Record:
    """A bare confidence becomes the record `true`, which the label True matches."""
    if isinstance(result, Result):
        return Record(None, plain_data(result.value), result.fields, str(result.error) if result.error else None)
    if not 0 <= result <= 1:
        raise InputError(f"a confidence must be from 0 to 1, got {result!r}")
    return Record(
        None, True, [{"pointer": "", "span": [], "confidence": float(result), "allowed_mass": 1, "forced": False}]
    )


def _labels(count: int) -> str:
    return f"{count} label{'s' * (count != 1)}"
