"""Offering a model that guesses only the labels that the text names, so that it cannot run through an enum."""

from __future__ import annotations

from dataclasses import dataclass, field

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.result import FieldReport
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot, subschemas
from structgen.client.extract.tree import Leaf, Tree
from structgen.client.pointers import children

# Of a list that is empty because the text names none of its labels. It may still have described one.
_UNNAMED_CONFIDENCE = 0.9


@dataclass
class Narrowing:
    """One request's narrowed schema.

    A list that can only be empty is taken out of its object and put back afterwards. A model that has just been made
    to write one empty list goes on to leave the next ones empty too.
    """

    evidence: Evidence
    _all_keys: dict[frozenset[str], list[str]] = field(default_factory=dict)  # By the keys that were left.

    def apply(self, sent: Node) -> None:
        """Narrow a schema in place."""
        whole = Schema(sent)
        for node in list(subschemas(sent)):
            self._bound(node, Slot(whole, node), whole)
            if isinstance(node.get("items"), dict):
                node["items"] = self._narrowed(node["items"], whole)
        for node in list(subschemas(sent)):
            if isinstance(properties := node.get("properties"), dict) and isinstance(node.get("required"), list):
                kept = [
                    key for key, inner in properties.items() if key not in node["required"] or not _is_closed(inner)
                ]
                kept = kept or list(properties)
                if len(kept) < len(properties):
                    self._all_keys[frozenset(kept)] = list(properties)
                    node["required"] = [key for key in node["required"] if key in kept or key not in properties]
                node["properties"] = {key: self._narrowed(properties[key], whole) for key in kept}

    def restore(self, tree: Tree) -> None:
        """Put back the lists that were taken out."""
        for _, branch in children(tree):
            self.restore(branch)
        if isinstance(tree, dict):
            for key in self._all_keys.get(frozenset(tree), ()):
                report = FieldReport(pointer="", span=[], confidence=_UNNAMED_CONFIDENCE, allowed_mass=1.0, forced=True)
                tree[key] = tree.pop(key) if key in tree else Leaf([], report, (0, 0))

    def _narrowed(self, node: Node, whole: Schema) -> Node:
        slot = Slot(whole, node)
        offered = offered_options(slot, self.evidence)
        return node if offered == slot.options else {"allOf": [node, {"enum": offered}]}

    def _bound(self, node: Node, slot: Slot, whole: Schema) -> None:
        if isinstance(node.get("items"), dict) and (most := self._most_items(slot.item)) is not None:
            given = node.get("maxItems")
            node["maxItems"] = max(slot.least_items, min(most, given) if isinstance(given, int) else most)

    def _most_items(self, item: Slot) -> int | None:
        """Each item needs a mention of its own. That bounds a list whose items hold no text but labels."""
        if item.labels:
            return self._mentions(item)
        members = list(item.members.values())
        choices = [slot.item if slot.items else slot for slot in members]
        if any(not slot.options and not {*slot.types} <= {"integer", "number", "null"} for slot in choices):
            return None
        needed = [self._mentions(slot) for slot in members if slot.labels and not slot.is_nullable]
        counts = [self._mentions(slot) for slot in choices if slot.labels]
        return min(needed) if needed else max(1, *counts) if counts else None

    def _mentions(self, slot: Slot) -> int:
        return sum(map(len, self.evidence.named(slot.labels).values()))


def offered_options(slot: Slot, evidence: Evidence) -> list[object]:
    """Where the text names none of the labels, as it names no mood or topic, all stay open."""
    named = evidence.named(slot.labels)
    return [option for option in slot.options if not named or not isinstance(option, str) or option in named]


def _is_closed(node: object) -> bool:
    return isinstance(node, dict) and node.get("maxItems") == 0
