"""Asking a model that guesses again for one field at a time.

Far from the list of fields, such a model tends to copy whatever comes next in the text. A question about one field,
put right after the text, costs few tokens, because the server still holds the text.
"""

from __future__ import annotations

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.slots import Node, Slot
from structgen.client.extract.tree import Leaf, Tree

_SETTLED = 0.7  # The confidence from which a value is left alone.
_LONG_CHARS = 400
_MOST_FIELDS = 8


def doubted(tree: Tree, root: Slot, evidence: Evidence) -> list[str]:
    """The top-level scalars that are worth another question, the least certain first."""
    confidences = {}
    for name, leaf in tree.items() if isinstance(tree, dict) and len(root.values("properties")) == 1 else ():
        slot = root.inner(name)
        if isinstance(leaf, Leaf) and leaf.report and not (slot.items or slot.members or slot.options):
            has_mentions = any(evidence.typed(kind) for kind, _ in slot.convertible if kind != "integer")
            is_unsure = leaf.value is None or leaf.report["confidence"] < _SETTLED
            if is_unsure and (has_mentions or len(evidence.text) > _LONG_CHARS):
                confidences[name] = leaf.report["confidence"]
    return sorted(confidences, key=confidences.__getitem__)[:_MOST_FIELDS]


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
