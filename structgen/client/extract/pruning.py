"""Holding a guessing model's record to the text.

A value that may be absent goes if the text does not hold it, if the mask forced it on the model, or if another field
has a better claim to its mention. One that may not be absent stays, with a lower confidence, and so does any in a
column where the caller's examples have such values. Two fields keep one mention if the model is certain of the second.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.examples import Example
from structgen.client.extract.result import FieldReport
from structgen.client.extract.slots import Slot, slotted
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Column, Leaf, Tree, leaves

_BELIEVED = 0.8  # The confidence from which a value stands although the text does not hold it.
_BELIEVED_NUMBER = 0.3  # Numbers are often spelt in words or implied.
_PARAPHRASE = 0.6  # The share of a string that must be the text's own words.
OVERRULED = 0.1  # The `allowed_mass` below which the model meant to write something else.
_ABSENT = 0.95  # The confidence that a field is empty, once a value of no probability was taken out of it.
_SURE = 0.5
_CERTAIN = 0.95  # The confidence from which a value may share its mention with another field.
DOUBT = 0.6  # What one sign against a value leaves of its confidence.
_ECHOED = 0.2  # What is left of it in an item that has all its mentions from other items.

Held = dict[Span, float]  # The mentions that values rest on, each with that value's confidence.


@dataclass(eq=False)
class _Claim:
    """A value, and the mentions that it may rest on."""

    leaf: Leaf
    report: FieldReport
    column: Column
    slot: Slot
    places: list[Span]
    is_refuted: bool = False
    is_founded: bool = False  # On a mention of its own.
    is_shared: bool = False  # It stays, on a mention that another value has.
    has_rival: bool = False
    owner: _Claim | None = None  # Of its first mention, where others have taken them all.

    @property
    def is_item(self) -> bool:
        return self.column[-1:] == (None,)

    @property
    def parent(self) -> str:
        return self.report["pointer"].rpartition("/")[0]

    @property
    def may_go(self) -> bool:
        return self.slot.is_nullable or self.is_item


def prune(tree: Tree, root: Slot, evidence: Evidence, examples: Sequence[Example]) -> tuple[Tree, Held]:
    """The record without the values that the text does not bear out, and what the others rest on."""
    claims = [
        _Claim(leaf, leaf.report, column, slot, _places(leaf, slot, evidence))
        for column, slot, leaf in slotted(tree, root)
        if leaf.report and leaf.value not in (None, [], {}) and not isinstance(leaf.value, bool)
    ]
    _judge_alone(claims, evidence)
    taken = _share_out([claim for claim in claims if claim.places and isinstance(claim.leaf.value, str)])
    exempt = {column for example in examples for column in example.unfounded_columns}
    if not examples:
        _discount_repeats(claims)
    for claim in claims:
        if claim.is_refuted and claim.column in exempt:
            claim.is_refuted, claim.is_founded = False, True
        if claim.column in exempt:
            claim.owner = None
        is_unnamed = not claim.places and (claim.may_go or None in claim.column) and isinstance(claim.leaf.value, str)
        if claim.is_refuted or claim.has_rival or is_unnamed:
            claim.report["confidence"] *= DOUBT
    held = {place: claim.report["confidence"] for place, claim in taken.items()}
    return _without(tree, root, {claim.leaf: claim for claim in claims}), held


def _places(leaf: Leaf, slot: Slot, evidence: Evidence) -> list[Span]:
    if slot.convertible:
        return leaf.places
    if not isinstance(leaf.value, str):
        return evidence.copies(str(leaf.value))
    if slot.labels:
        return evidence.named(slot.labels).get(leaf.value, [])
    quoted = leaf.report and leaf.report.get("source_span")  # It may be part of a word.
    return evidence.places(leaf.value) or ([(quoted[0] - leaf.chunk[0], quoted[1] - leaf.chunk[0])] if quoted else [])


def _judge_alone(claims: list[_Claim], evidence: Evidence) -> None:
    forced: set[str] = set()  # Once the mask has put a word in its mouth, the model repeats it with confidence.
    for claim in claims:
        value, confidence, is_label = claim.leaf.value, claim.report["confidence"], bool(claim.slot.labels)
        is_text = isinstance(value, str) and not (is_label or claim.slot.convertible)
        if is_text and claim.report["allowed_mass"] < OVERRULED and len(value.split()) == 1:
            forced.add(value)
        if is_text and (value in forced or value.isspace()):
            claim.is_refuted = True
        elif claim.places:
            claim.is_founded = not isinstance(value, str)  # Strings have yet to share out their mentions.
        elif is_text:
            claim.is_refuted = confidence < _BELIEVED and evidence.share_found(value) < _PARAPHRASE
            claim.is_founded = not claim.is_refuted
        elif isinstance(value, str):
            claim.is_refuted = confidence < _BELIEVED and (claim.may_go or not is_label or None in claim.column)
            claim.is_founded = claim.is_item and not claim.is_refuted
        else:
            claim.is_refuted = confidence < _BELIEVED_NUMBER


def _share_out(claims: list[_Claim]) -> dict[Span, _Claim]:
    """Give each mention to one field. The items of a list may share one, as they may a heading's date."""
    taken: dict[Span, _Claim] = {}
    for claim in sorted((claim for claim in claims if not claim.is_refuted), key=_precedence):
        owners = [_owner(place, claim, taken) for place in claim.places]
        if None in owners:
            taken[claim.places[owners.index(None)]] = claim
            claim.is_founded = True
            continue
        claim.owner = owners[0]
        if claim.is_item or not any(owner and owner.column == claim.column for owner in owners):
            claim.is_refuted = not all(owner and _may_share(claim, owner) for owner in owners)
            claim.is_shared = not claim.is_refuted
            if owners[0] and owners[0].may_go and not claim.slot.labels:
                owners[0].has_rival = True
    return taken


def _may_share(claim: _Claim, owner: _Claim) -> bool:
    """Two fields may have one value, and two items of a list the same list. Other repeats in lists are echoes."""
    is_echo = (
        None in claim.column and None in owner.column and (claim.column != owner.column or claim.parent == owner.parent)
    )
    return claim.report["confidence"] >= _CERTAIN and not is_echo


def _precedence(claim: _Claim) -> tuple[bool, float]:
    """Fields that need a value come first, then the surest. In a list the first written counts, as the rest echo it."""
    return claim.may_go, 0 if None in claim.column else -claim.report["confidence"]


def _owner(place: Span, claim: _Claim, taken: dict[Span, _Claim]) -> _Claim | None:
    """A sure string may be part of another, as a town is of an address. A label inside a sure name is not meant."""
    if place in taken:
        return taken[place]
    for (start, end), owner in taken.items():
        if claim.slot.labels:
            if start <= place[0] and place[1] <= end and owner.report["confidence"] >= _SURE:
                return owner
        elif (
            start < place[1]
            and place[0] < end
            and claim.report["confidence"] < _SURE
            and owner.column != claim.column
            and claim.may_go
        ):
            return owner
    return None


def _discount_repeats(claims: list[_Claim]) -> None:
    """A model grows surer of a string each time that it writes it, so the nth use of a mention counts for an nth."""
    uses: Counter[str] = Counter()
    for claim in claims:
        if isinstance(value := claim.leaf.value, str) and value and not (claim.slot.labels or None in claim.column):
            claim.report["confidence"] /= 1 + uses[value] // max(1, len(claim.places))
            uses[value] += 1


def _without(tree: Tree, slot: Slot, claims: dict[Leaf, _Claim]) -> Tree:
    if isinstance(tree, Leaf):
        goes = tree in claims and claims[tree].is_refuted and slot.is_nullable
        return _blank(None, tree, claims[tree].report["confidence"]) if goes else tree
    if isinstance(tree, dict):
        return {key: _without(branch, slot.inner(key), claims) for key, branch in tree.items()}
    kept = [item for index, item in enumerate(tree) if index < slot.least_items or not _is_unfounded(item, claims)]
    for item in kept:
        if isinstance(item, dict):
            _doubt_echo(item, claims)
    pruned = [_without(item, slot.inner(index), claims) for index, item in enumerate(kept)]
    if pruned:
        return pruned
    surest = max((claim.report["confidence"] for claim in _claims_in(tree, claims)), default=0.0)
    return _blank([], next(leaves(tree))[1], surest)


def _doubt_echo(item: Tree, claims: dict[Leaf, _Claim]) -> None:
    """An item that the model filled with mentions which belong elsewhere may be invented, with all that is in it."""
    placed = {claim for claim in _claims_in(item, claims) if claim.places}
    borrowed = sum(claim.owner is not None and claim.owner not in placed for claim in placed)
    for _, leaf in leaves(item) if borrowed else ():
        if leaf.report:
            leaf.report["confidence"] *= 1 - (1 - _ECHOED) * borrowed / len(placed)


def _claims_in(tree: Tree, claims: dict[Leaf, _Claim]) -> Iterator[_Claim]:
    return (claims[leaf] for _, leaf in leaves(tree) if leaf in claims)


def _is_unfounded(item: Tree, claims: dict[Leaf, _Claim]) -> bool:
    """An item with strings needs one value with a mention of its own. One with none goes only if it is all empty."""
    own = list(_claims_in(item, claims))
    if any(isinstance(claim.leaf.value, str) for claim in own):
        return not any(claim.is_founded or (claim.is_shared and claim.leaf is item) for claim in own)
    return isinstance(item, dict) and all(leaf.value in (None, []) for _, leaf in leaves(item))


def _blank(value: list[None] | None, removed: Leaf, probability: float) -> Leaf:
    """`probability` is that of the surest value that went."""
    if removed.report is None:
        return Leaf(value, None, removed.chunk)
    mass = removed.report["allowed_mass"]
    report = FieldReport(pointer="", span=[], confidence=_ABSENT * (1 - probability), allowed_mass=mass, forced=False)
    if value is None:
        report["alternatives"] = [{"value": removed.value, "probability": probability}]
    return Leaf(value, report, removed.chunk)
