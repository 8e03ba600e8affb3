"""The last word on confidences, where a model's probabilities are known to mislead."""

from __future__ import annotations

from collections.abc import Sequence

from structgen.client.extract.evidence import Evidence, words_of
from structgen.client.extract.examples import Example, swappable_dates
from structgen.client.extract.pruning import DOUBT, Held
from structgen.client.extract.result import FieldReport
from structgen.client.extract.second_look import LONG_CHARS
from structgen.client.extract.slots import Slot, slotted
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Column, Tree, leaves
from structgen.client.pointers import children

_WIDEST_GAP = 8  # Characters of punctuation and white space.
_UNUSED_CHARS = 60  # So much text that no value rests on is half a sign that a string was missed.


def trust_readings(tree: Tree, root: Slot, evidence: Evidence, examples: Sequence[Example]) -> None:
    """Undo the halving of a date like 03/04/2024, where the examples' labels all read such dates in the same way."""
    for column, slot, leaf in slotted(tree, root) if examples else ():
        if leaf.report and "doubtful" in leaf.report:
            mentions = [one for one in swappable_dates(slot, evidence) if one.span in leaf.places]
            swaps = {is_swapped for example in examples for at, is_swapped in example.readings if at == column}
            if mentions and swaps == {leaf.value == mentions[0].rival}:
                leaf.report["confidence"] = min(1.0, 2 * leaf.report["confidence"])


def revise(tree: Tree, root: Slot, evidence: Evidence, examples: Sequence[Example], held: Held) -> None:
    """Revise the reports of a guessing model's pruned record, in place."""
    before: list[Span] = []
    unused = max(0, len(evidence.text) - sum(end - start for start, end in held))
    if examples:  # They show which field a mention belongs in, so the model seldom misplaces one.
        held = dict.fromkeys(held, 1.0)
    else:
        _doubt_groupings(tree)
    for column, slot, leaf in slotted(tree, root):
        if (report := leaf.report) is None:
            continue
        if leaf.value in (None, []):
            if "string" in slot.types and not examples:
                report["confidence"] *= DOUBT ** (unused / (unused + _UNUSED_CHARS))
            _doubt_if_named(report, column, slot, evidence, held)
        elif slot.convertible and "source_span" in report:
            # Much of its improbability is only that it might have been quoted, or written plainly, in another way.
            if not (examples and "doubtful" in report and report["confidence"] <= 0.5):  # They did not lift the doubt.
                report["confidence"] **= 0.5
        elif isinstance(leaf.value, str) and not (slot.convertible or slot.labels):
            if examples:
                _compare(report, leaf.value, column, evidence, examples)
                continue
            # Nothing has shown the model where such a string begins and ends. All chunks count alike, for the merge.
            if len(evidence.document.text) > LONG_CHARS:
                report["confidence"] *= DOUBT
            if None not in column:
                places = evidence.copies(leaf.value)
                report["confidence"] *= DOUBT if _runs_on(before, places, evidence.text) else 1
                before = places


def _doubt_groupings(tree: Tree) -> None:
    """In a list of several objects, a value must also have gone to the right one, which its odds do not tell."""
    if isinstance(tree, list) and sum(isinstance(item, dict) for item in tree) > 1:
        for _, leaf in leaves(tree):
            if leaf.report:
                leaf.report["confidence"] *= DOUBT
    else:
        for _, branch in children(tree):
            _doubt_groupings(branch)


def _doubt_if_named(report: FieldReport, column: Column, slot: Slot, evidence: Evidence, held: Held) -> None:
    """An empty field may have missed a mention of its name or its labels, unless a sure value rests on that."""
    labels = (slot.item if slot.items else slot).labels
    for places in (
        [place for found in evidence.named(labels).values() for place in found],
        evidence.places(column[-1] or "") if column else [],
    ):
        report["confidence"] *= DOUBT ** (1 - min((_hold_on(place, held) for place in places), default=1))


def _hold_on(place: Span, held: Held) -> float:
    return max((sure for (start, end), sure in held.items() if start <= place[0] and place[1] <= end), default=0)


def _compare(report: FieldReport, value: str, column: Column, evidence: Evidence, examples: Sequence[Example]) -> None:
    """A string that the examples have in this field gains. One of another length than any of theirs is often cut."""
    shown = [one for example in examples for at, one in example.strings if at == column and one]
    if value.casefold() in map(str.casefold, shown):
        if evidence.places(value):  # Or else the model may only have copied the example.
            report["confidence"] **= 0.5
    elif value and shown:
        report["confidence"] *= max(DOUBT, *(min(len(value), len(one)) / max(len(value), len(one)) for one in shown))


def _runs_on(before: list[Span], places: list[Span], text: str) -> bool:
    """Whether a field goes on where the last one ended. Such a model is sure of the next words, whatever was asked."""
    return any(
        0 <= start - end <= _WIDEST_GAP and not words_of(text[end:start]) for start, _ in places for _, end in before
    )
