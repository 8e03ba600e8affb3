"""Choosing a confidence threshold that labels prove to be safe.

Each candidate threshold has the hypothesis "more than `max_error` of the records that reach it are wrong", which an
exact binomial test on the labelled ones may reject. The candidates are tested from the strictest down. One that passes
hands its level on to the next, and one that fails loses it (the fallback procedure), so the chance that any bad
threshold passes is at most the sum of the levels handed out. That takes candidates which are fixed before the sample is
looked at, so they come from the confidences of the whole job and the number of labels, and from nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_LEVEL = 0.05
_STEPS = 20  # The candidates keep 5%, 10% ... 100% of the records.
_MIDDLE_STEP = 12  # 60%: far enough down that its test has the labels to outweigh a few wrong records.
# Of the level, for the first step that can pass, the middle and the last. The last is for a job whose errors are few
# and sure: at 1% wrong throughout and 200 labels, a bound of 5% keeps a third more records with it.
_SHARES = (0.4, 0.4, 0.2)
_MOST_LABELS = 100_000  # An estimate beyond this is of no use to anyone.


@dataclass(frozen=True)
class Candidate:
    """A threshold, with the number of labelled records that reach it and of the wrong ones among them."""

    threshold: float
    labelled: int
    wrong: int


def candidates(confidences: Sequence[float], sample: Sequence[tuple[float, bool]]) -> list[Candidate]:
    """The candidates for a job's confidences, strictest first. `sample` has (confidence, is right) for each label."""
    ranked = sorted(confidences, reverse=True)
    found = []
    for step in range(1, _STEPS + 1) if ranked else ():
        threshold = ranked[math.ceil(step * len(ranked) / _STEPS) - 1]
        outcomes = [is_right for confidence, is_right in sample if confidence >= threshold]
        found.append(Candidate(threshold, len(outcomes), outcomes.count(False)))
    return found


def lowest_proved(steps: Sequence[Candidate], max_error: float) -> Candidate | None:
    """The last candidate whose test passes."""
    labels = steps[-1].labelled if steps else 0
    if not labels:
        return None
    # Before the first start, too few labels would reach the threshold to pass even if all were right.
    first = min(math.ceil(_STEPS * _fewest(max_error, _LEVEL * _SHARES[0]) / labels), _STEPS)
    starts = [steps[step - 1].threshold for step in (first, max(first, _MIDDLE_STEP), _STEPS)]
    proved, level = None, 0.0
    for step in dict.fromkeys(steps):  # Tied confidences make equal candidates.
        level += _LEVEL * sum(share for start, share in zip(starts, _SHARES, strict=True) if start == step.threshold)
        if level and _chance_of_so_few(step, max_error) <= level:
            proved = step
        else:
            level = 0.0
    return proved


def more_labels_needed(steps: Sequence[Candidate], max_error: float) -> int | None:
    """How many more labels would prove a threshold, if they were wrong as often as these. None if no number would."""
    labels = steps[-1].labelled if steps else 0
    if not labels:
        return _fewest(max_error, _LEVEL)
    if all(step.wrong >= step.labelled * max_error for step in steps):
        return None
    for size in _growing(labels):
        scale = size / labels
        scaled = [Candidate(step.threshold, round(step.labelled * scale), round(step.wrong * scale)) for step in steps]
        if lowest_proved(scaled, max_error):
            return size - labels
    return None


def _growing(size: int) -> Iterator[int]:
    while size < _MOST_LABELS:
        size += max(1, size // 50)
        yield size


def _fewest(max_error: float, level: float) -> int:
    """How many labels, all of them right, pass a test."""
    return math.ceil(math.log(level) / math.log1p(-max_error))


def _chance_of_so_few(candidate: Candidate, rate: float) -> float:
    """The binomial chance of at most this many wrong records, if each is wrong at `rate`."""
    size = candidate.labelled
    if candidate.wrong >= size * rate:
        return 1.0  # It is a half or more, which passes no test.
    log_ways = math.lgamma(size + 1)
    return sum(
        math.exp(
            log_ways
            - math.lgamma(k + 1)
            - math.lgamma(size - k + 1)
            + k * math.log(rate)
            + (size - k) * math.log1p(-rate)
        )
        for k in range(candidate.wrong + 1)
    )
