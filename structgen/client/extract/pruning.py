"""Taking out of a guessing model's record the values that the text does not bear out."""

from __future__ import annotations

from dataclasses import dataclass

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.result import FieldReport
from structgen.client.extract.slots import Slot, slotted
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Column, Leaf, Tree, leaves

_BELIEVED = 0.8  # The confidence from which a value stands although the text does not hold it.
_PARAPHRASE = 0.6  # The share of a string that must be the text's own words.
_ABSENT = 0.9


@dataclass(eq=False)
class _Claim:
    """A value, and the mentions that it may rest on."""

    leaf: Leaf
    column: Column
    slot: Slot
    places: list[Span]
    may_go: bool

    @property
    def confidence(self) -> float:
        return self.leaf.report["confidence"] if self.leaf.report else 1.0


def prune(tree: Tree, root: Slot, evidence: Evidence) -> Tree:
    """A value that may be absent goes if the text does not hold it, or if another field has a better claim to it."""
    claims = [
        _Claim(leaf, column, slot, _places(leaf, slot, evidence), slot.is_nullable or column[-1:] == (None,))
        for column, slot, leaf in slotted(tree, root)
        if leaf.value not in (None, [], {}) and not isinstance(leaf.value, bool)
    ]
    doubts: dict[Leaf, float] = {}
    owners: dict[Span, _Claim] = {}
    for claim in sorted(claims, key=_precedence):
        if not claim.places:
            if _is_invented(claim, evidence):
                doubts[claim.leaf] = claim.confidence
        elif isinstance(claim.leaf.value, str):
            free = [place for place in claim.places if not _owner(place, claim, owners)]
            if free:
                owners[free[0]] = claim
            elif claim.column[-1:] == (None,) or all(
                _owner(p, claim, owners).column != claim.column for p in claim.places
            ):
                doubts[claim.leaf] = claim.confidence
    for claim in claims:
        if claim.leaf in doubts and claim.leaf.report:
            claim.leaf.report["confidence"] *= 0.25
    founded = {claim.leaf for claim in owners.values()}
    founded |= {
        c.leaf
        for c in claims
        if c.leaf not in doubts and isinstance(c.leaf.value, str) and (not c.slot.labels or c.column[-1:] == (None,))
    }
    founded |= {c.leaf for c in claims if c.leaf.places}
    return _without(tree, root, set(doubts), founded)


def _precedence(claim: _Claim) -> tuple[bool, bool, float]:
    """Fields that need a value come first. A label is cheap to repeat, so of labels the first written counts."""
    return claim.may_go, bool(claim.slot.labels), 0 if claim.slot.labels else -claim.confidence


def _owner(place: Span, claim: _Claim, owners: dict[Span, _Claim]) -> _Claim | None:
    """A string may be a part of another, as a town is of an address. A label inside a name is not meant."""
    if place in owners or not claim.slot.labels:
        return owners.get(place)
    return next((owner for (start, end), owner in owners.items() if start <= place[0] and place[1] <= end), None)


def _places(leaf: Leaf, slot: Slot, evidence: Evidence) -> list[Span]:
    if slot.convertible or not isinstance(leaf.value, str):
        return leaf.places
    return evidence.named(slot.labels).get(leaf.value, []) if slot.labels else evidence.places(leaf.value)


def _is_invented(claim: _Claim, evidence: Evidence) -> bool:
    if claim.confidence >= _BELIEVED:
        return False
    if claim.slot.labels:
        return claim.may_go
    if isinstance(claim.leaf.value, str) and not claim.slot.convertible:
        return evidence.share_found(claim.leaf.value) < _PARAPHRASE
    return isinstance(claim.leaf.value, str) or (claim.may_go and claim.confidence < 0.3)


def _without(tree: Tree, slot: Slot, doubted: set[Leaf], founded: set[Leaf]) -> Tree:
    if isinstance(tree, Leaf):
        return _blank(None, tree) if tree in doubted and slot.is_nullable else tree
    if isinstance(tree, dict):
        return {key: _without(branch, slot.inner(key), doubted, founded) for key, branch in tree.items()}
    kept = [
        item
        for index, item in enumerate(tree)
        if index < slot.least_items or not _is_unfounded(item, slot.inner(index), doubted, founded)
    ]
    pruned = [_without(item, slot.inner(index), doubted, founded) for index, item in enumerate(kept)]
    return pruned or _blank([], next(leaves(tree))[1])


def _is_unfounded(item: Tree, slot: Slot, doubted: set[Leaf], founded: set[Leaf]) -> bool:
    found = [leaf for _, leaf in leaves(item)]
    if isinstance(item, dict) and any(
        isinstance(leaf, Leaf) and leaf in doubted and slot.inner(key).labels and not slot.inner(key).is_nullable
        for key, leaf in item.items()
    ):
        return True
    says_nothing = isinstance(item, dict) and any(leaf.value in (None, []) for leaf in found)
    return not founded.intersection(found) and (says_nothing or any(isinstance(leaf.value, str) for leaf in found))


def _blank(value: list[None] | None, removed: Leaf) -> Leaf:
    if removed.report is None:
        return Leaf(value, None, removed.chunk)
    probability = removed.report["confidence"]
    report = FieldReport(
        pointer="",
        span=[],
        confidence=_ABSENT * (1 - probability),
        allowed_mass=removed.report["allowed_mass"],
        forced=False,
    )
    if value is None:
        report["alternatives"] = [{"value": removed.value, "probability": probability}]
    return Leaf(value, report, removed.chunk)
