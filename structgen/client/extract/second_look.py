"""Asking a small model again for the values that it doubted. That costs few tokens, as the server still holds the text.

Far from the list of fields, a model that guesses tends to copy whatever comes next in the text, so it is asked about
one field, right after the text. A model that was tuned, or has examples, misses a date by writing digits that only look
like one, so it is asked again with nothing but the text's dates on offer.
"""

from __future__ import annotations

from structgen.client.extract.evidence import Evidence, words_of
from structgen.client.extract.pruning import OVERRULED
from structgen.client.extract.result import Result
from structgen.client.extract.slots import Node, Slot, slotted
from structgen.client.extract.tree import Leaf, Tree, leaves
from structgen.client.pointers import child, children

_SETTLED = 0.7  # The confidence from which a value is left alone.
LONG_CHARS = 400
_MOST_FIELDS = 8
_MENDED = 0.4  # The most confidence of a date that was chosen with only the text's own on offer.
_NEAR_YEARS = 10  # A date that is worked out, as a due date is, seldom lies further from all that the text has.


def doubted(tree: Tree, root: Slot, evidence: Evidence) -> list[str]:
    """The top-level scalars that are worth another question, the least certain first."""
    confidences = {}
    for name, leaf in tree.items() if isinstance(tree, dict) and len(root.values("properties")) == 1 else ():
        slot = root.inner(name)
        if isinstance(leaf, Leaf) and leaf.report and not (slot.items or slot.members or slot.options):
            has_mentions = any(evidence.typed(kind) for kind, _ in slot.convertible if kind != "integer")
            is_unsure = leaf.value is None or leaf.report["confidence"] < _SETTLED
            if is_unsure and (has_mentions or len(evidence.text) > LONG_CHARS):
                confidences[name] = leaf.report["confidence"]
    return sorted(confidences, key=confidences.__getitem__)[:_MOST_FIELDS]


def rule_out_bent_nulls(sent: Node, tree: Tree, root: Slot) -> list[str]:
    """Demand a string in each top-level field where the mask brought about a null, and give their names.

    A model that means to write a count or a postcode as a bare number likes null better than a quotation mark.
    """
    properties = sent.get("properties", {})
    bent = [
        str(name)
        for name, leaf in children(tree)
        if isinstance(leaf, Leaf) and leaf.value is None and leaf.report and leaf.report["allowed_mass"] < OVERRULED
        if name in properties and "string" in root.inner(name).types and not root.inner(name).convertible
    ]
    for name in bent:
        properties[name] = {"allOf": [properties[name], {"type": "string"}]}
    return bent


def excuse_quotation_marks(bent: list[str], second: Result, evidence: Evidence) -> None:
    """Where such a field now holds the text's own words, the mask did no more than put them in quotes."""
    for name in bent:
        if words_of(second.value[name]) and evidence.copies(second.value[name]):
            for report in second.fields:
                if report["pointer"] == child("", name):
                    report["allowed_mass"] = 1.0


def invented_dates(tree: Tree, root: Slot, evidence: Evidence) -> dict[str, Leaf]:
    """By pointer, the unsure dates whose year the text neither holds nor comes near, though it has dates."""
    invented = {}
    for _, slot, leaf in slotted(tree, root):
        kinds = [kind for kind, _ in slot.convertible if kind.startswith("date")]
        if kinds and leaf.report and leaf.report["confidence"] < _SETTLED and isinstance(leaf.value, str):
            year, years = leaf.value[:4], [str(one.value)[:4] for kind in kinds for one in evidence.typed(kind)]
            is_far = year.isdecimal() and years and all(abs(int(year) - int(one)) > _NEAR_YEARS for one in years)
            if is_far and not leaf.places and not evidence.copies(year):
                invented[leaf.report["pointer"]] = leaf
    return invented


def replace_dates(invented: dict[str, Leaf], second: Tree) -> None:
    """Take each date from the second answer. The model had little choice there, so it is never sure."""
    for _, leaf in leaves(second):
        if leaf.report and (first := invented.get(leaf.report["pointer"])) and first.report and leaf.places:
            doubt = f"the model first wrote {first.value}, which the text does not have"
            leaf.report["confidence"] = min(leaf.report["confidence"], _MENDED)
            leaf.report["doubtful"] = doubt
            first.value, first.report, first.places = leaf.value, leaf.report, leaf.places


def question(name: str, slot: Slot) -> str:
    """What follows the text."""
    described = f" ({slot.descriptions[0]})" if slot.descriptions else ""
    return f'\n\nGive only the field "{name}"{described}.'


def schema_of_one(sent: Node, name: str) -> Node | None:
    """The schema of a record with just this field, or None where the root's own properties do not hold it."""
    if name not in sent.get("properties", ()):
        return None
    shared: Node = {key: sent[key] for key in ("$schema", "$defs", "definitions") if key in sent}
    return {**shared, "type": "object", "properties": {name: sent["properties"][name]}, "required": [name]}


def better(first: Leaf, second: Leaf, slot: Slot) -> Leaf:
    """Of two answers, the one to keep. Agreement raises its confidence, and disagreement lowers it."""
    assert first.report is not None and second.report is not None
    before, now = first.report["confidence"], second.report["confidence"]
    if first.value == second.value:
        first.report["confidence"] = max(before, now)
        return first
    takes_second = second.value is not None and (first.value is None or bool(slot.convertible) or now > before)
    kept, other = (second, first) if takes_second else (first, second)
    assert kept.report is not None and other.report is not None
    kept.report["confidence"] *= 1 - other.report["confidence"] / 2
    return kept
