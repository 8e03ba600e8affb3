"""A proven bound on the share of wrong records among those that are not flagged for review."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from structgen.client.batch.comparing import Comparison
from structgen.client.batch.records import Record, Verdict
from structgen.client.batch.thresholds import candidates, lowest_proved, more_labels_needed
from structgen.client.errors import InputError
from structgen.client.extract.result import Result
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.seen import seen_digest

FLAG_ALL = math.inf  # The threshold that no record reaches.
NO_LABEL = object()  # None is a label: the record `null`.

_SEEN = "the model has seen the text, as an example or in tuning"
_PICKED = "the row was reviewed outside an audit's random sample"


@dataclass(frozen=True)
class ErrorBound:
    """What `bound_errors` proved. Printed, it says so in words."""

    max_error: float
    threshold: float  # Records below it need review. Infinite where nothing was proved.
    labels: int  # How many counted as evidence.
    labels_kept: int  # Of those, how many reach the threshold. All of them where nothing was proved.
    wrong: int  # Among `labels_kept`.
    more_labels: int | None  # An estimate. 0 where the bound is proved, and None where no number would do.
    unlabelled: int  # The records whose label would count, if they had one.
    uncovered: int  # The unflagged records that are outside the promise, since the model has seen their text.
    set_aside: Mapping[str, int]  # The labels that did not count, by cause.
    partial_labels: int  # They match their record but lack one of its keys, and so count as wrong.

    @property
    def is_proved(self) -> bool:
        return self.threshold != FLAG_ALL

    def needs_review(self, result: Result | float) -> bool:
        """Whether a result failed, or it or a confidence is below the threshold."""
        return _as_record(result).needs_review(self.threshold)

    def __str__(self) -> str:
        lines = [self._proof() if self.is_proved else self._shortfall()]
        if self.uncovered:
            lines.append(f"  This leaves out {_counted(self.uncovered, 'record')} whose text the model has seen.")
        lines += [f"  {_counted(count, 'label')} set aside: {cause}." for cause, count in self.set_aside.items()]
        if self.partial_labels:
            lines.append(
                f"  {_counted(self.partial_labels, 'label')} counted as wrong for lack of a key that the record has. "
                "Give every key, with null where there is no value."
            )
        return "\n".join(lines)

    def _proof(self) -> str:
        return (
            f"With 95% confidence, at most {100 * self.max_error:g}% of the records that are not flagged are wrong, "
            f"if the labelled rows are a random sample. The threshold is {self.threshold}; "
            f"of {_counted(self.labels, 'label')}, {self.labels_kept} reach it, with {self.wrong} wrong."
        )

    def _shortfall(self) -> str:
        claim = f"that at most {100 * self.max_error:g}% of the records above any threshold are wrong"
        counts = f"{_counted(self.labels, 'label')} counted, with {self.wrong} wrong. " if self.labels else ""
        return f"The labels cannot prove {claim}, so every record is flagged. {counts}{self._advice()}"

    def _advice(self) -> str:
        if self.more_labels is None:
            return "At these rates, even the surest records are wrong too often for any number of labels to do."
        if self.labels:
            need = f"At these rates it takes about {self.more_labels} more, of rows picked at random"
        else:
            need = f"There are no labels to go by; it takes at least {self.more_labels}, of rows picked at random"
        if self.more_labels > self.unlabelled:
            return f"{need}, and the job has {_counted(self.unlabelled, 'row')} left to label."
        return f"{need}."


class LabelledSample:
    """A job's confidences, and the labels that may count as evidence about them.

    Where a label may not belong to the random sample, it counts only if it shows an error. Leaving out a right record
    can only weaken a proof, but leaving out a wrong one could make a false one.
    """

    def __init__(self, comparison: Comparison, seen: Collection[str] = (), min_confidence: float = 0.0) -> None:
        self._comparison = comparison
        self._seen = seen
        self._min_confidence = min_confidence
        self._confidences: list[float] = []  # Of the records that the sample stands for.
        self._seen_confidences: list[float] = []
        self._outcomes: list[tuple[float, bool]] = []
        self._corrected: list[float] = []  # The confidences of wrong labelled records, reviewed outside an audit.
        self._labelled_digests: set[str] = set()
        self._set_aside: Counter[str] = Counter()
        self._unlabelled = self._partial = 0

    def add(
        self,
        record: Record,
        digest: str | None,
        label: Any = NO_LABEL,
        verdict: Verdict | None = None,
        *,
        is_picked: bool = False,
    ) -> None:
        """Take in any of the model's own records. `digest` is the `seen_digest` of its document, if that is known."""
        cause = self._cause_to_leave_out(record, digest)
        if verdict and not verdict.is_audit:
            # Its label may be this very verdict, exported. Or the person corrected it because of its label.
            self._set_aside[_PICKED] += 1
            if cause is None and label is not NO_LABEL and self._marks(record, label) != {True}:
                self._corrected.append(record.confidence)
            return
        label = verdict.value if verdict else label
        if cause is None:
            self._confidences.append(record.confidence)
            self._add_label(record, digest, label, is_picked=is_picked and not verdict)
        elif label is not NO_LABEL:
            self._set_aside[cause] += 1
        if cause == _SEEN and not verdict and record.error is None:
            self._seen_confidences.append(record.confidence)

    def _cause_to_leave_out(self, record: Record, digest: str | None) -> str | None:
        if digest in self._seen:
            return _SEEN
        if record.error is not None:
            return "the record failed, and is flagged anyway"
        if record.confidence < self._min_confidence:
            return f"the record is below confidence {self._min_confidence:g}, and is flagged anyway"
        return None

    def _add_label(self, record: Record, digest: str | None, label: Any, *, is_picked: bool) -> None:
        if label is NO_LABEL:
            self._unlabelled += 1
            return
        marks = self._marks(record, label)
        self._partial += None in marks and False not in marks
        if marks == {True} and is_picked:
            self._set_aside[_PICKED] += 1
        elif marks == {True} and digest in self._labelled_digests:  # One label may have been copied to every repeat.
            self._set_aside["the text repeats another labelled one"] += 1
        else:
            self._outcomes.append((record.confidence, marks == {True}))
        if digest and not is_picked:
            self._labelled_digests.add(digest)

    def _marks(self, record: Record, label: Any) -> set[bool | None]:
        return {mark.is_right for mark in self._comparison.marks(record, label)}

    def bound(self, max_error: float) -> ErrorBound:
        least = min(self._confidences, default=FLAG_ALL)
        corrected = [(confidence, False) for confidence in self._corrected if confidence >= least]
        outcomes = self._outcomes + corrected
        steps = candidates(self._confidences, outcomes)
        proved = lowest_proved(steps, max_error)
        threshold = proved.threshold if proved else FLAG_ALL
        return ErrorBound(
            max_error,
            threshold,
            labels=len(outcomes),
            labels_kept=proved.labelled if proved else len(outcomes),
            wrong=proved.wrong if proved else sum(not is_right for _, is_right in outcomes),
            more_labels=0 if proved else more_labels_needed(steps, max_error),
            unlabelled=self._unlabelled,
            uncovered=sum(confidence >= threshold for confidence in self._seen_confidences),
            set_aside=dict(self._set_aside - Counter({_PICKED: len(corrected)})),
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

    `results` are all of the job's results, and `labels` has for each its right record, or else None, NaN or a blank
    string. The labelled ones must be a random sample. A confidence can stand for a result, and its label then says
    whether the record is right.

    With the `schema`, a Decimal is compared as a number. With the results' `texts`, a repeated text proves no more than
    one, and a text among `seen` proves nothing. `seen` has the texts of the examples, and for a tuned model the
    digests that its structgen.json lists as "trained_on".
    """
    if not 0 < max_error < 1:
        raise InputError(f"max_error must be above 0 and below 1, got {max_error!r}")
    results, labels, seen = list(results), list(labels), _strings("seen", seen)
    if seen and texts is None:
        raise InputError("seen needs texts, to tell which results are of them")
    digests = [None] * len(results) if texts is None else list(map(seen_digest, _strings("texts", texts)))
    for name, given in (("labels", labels), ("texts", digests)):
        if len(given) != len(results):
            raise InputError(f"there are {len(results)} results but {len(given)} {name}; each needs one")
    comparison = Comparison(
        None if schema is None else Schema(schema), ignore_case=ignore_case, ignore_order=ignore_order
    )
    sample = LabelledSample(comparison, {*seen, *map(seen_digest, seen)})
    for index, (result, label, digest) in enumerate(zip(results, labels, digests, strict=True)):
        sample.add(_as_record(result), digest, _as_label(label, result, index))
    return sample.bound(max_error)


def _strings(name: str, given: Iterable[str]) -> list[str]:
    if isinstance(given, str):
        raise InputError(f"{name} must be a list of strings, not one string")
    strings = list(given)
    for index, string in enumerate(strings):
        if not isinstance(string, str):
            raise InputError(f"{name}[{index}] must be a string, got {type(string).__name__}")
    return strings


def _as_record(result: Result | float) -> Record:
    """A bare confidence becomes the record `true`, which the label True matches."""
    if isinstance(result, Result):
        return Record(None, plain_data(result.value), result.fields, str(result.error) if result.error else None)
    if not 0 <= result <= 1:
        raise InputError(f"a confidence must be from 0 to 1, got {result!r}")
    return Record(
        None, True, [{"pointer": "", "span": [], "confidence": float(result), "allowed_mass": 1, "forced": False}]
    )


def _as_label(label: Any, result: Result | float, index: int) -> Any:
    is_nan = isinstance(label, float) and math.isnan(label)  # A data frame's empty cell.
    if label is None or is_nan or (isinstance(label, str) and not label.strip()):
        return NO_LABEL
    if isinstance(result, Result):
        return plain_data(label)
    if label not in (True, False):
        raise InputError(f"labels[{index}] is the label of a confidence, so it must be True, False or None")
    return bool(label)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
