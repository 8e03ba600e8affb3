"""The last word on a guessing model's confidences, where its probabilities are known to mislead. No value changes."""

from __future__ import annotations

from structgen.client.extract.evidence import Evidence, words_of
from structgen.client.extract.pruning import DOUBT
from structgen.client.extract.slots import Slot, slotted
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Tree

_WIDEST_GAP = 8  # Characters of punctuation and white space.


def revise(tree: Tree, root: Slot, evidence: Evidence) -> None:
    """Revise the reports of a pruned record, in place."""
    before: list[Span] = []
    for column, slot, leaf in slotted(tree, root):
        if leaf.report is None:
            continue
        if slot.convertible and "source_span" in leaf.report:
            # Much of its improbability is only that it might have been quoted, or written plainly, in another way.
            leaf.report["confidence"] **= 0.5
        elif isinstance(leaf.value, str) and not (slot.convertible or slot.labels or None in column):
            places = evidence.copies(leaf.value)
            if _runs_on(before, places, evidence.text):
                leaf.report["confidence"] *= DOUBT
            before = places


def _runs_on(before: list[Span], places: list[Span], text: str) -> bool:
    """Whether a field goes on where the last one ended. Such a model is sure of the next words, whatever was asked."""
    return any(
        0 <= start - end <= _WIDEST_GAP and not words_of(text[end:start]) for start, _ in places for _, end in before
    )
