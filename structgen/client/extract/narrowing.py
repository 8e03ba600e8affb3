"""Keeping a model that guesses from running through an enum, by offering its lists the labels that the text names.

A text does not name every label that fits it: a topic or a mood is judged, and the text may be in another language.
So a single choice is never narrowed, and a list is not where there is no sign that its labels would be named.
"""

from dataclasses import dataclass, field

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.result import FieldReport
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot, subschemas
from structgen.client.extract.tree import Leaf, Tree
from structgen.client.pointers import children

# Of a list that is empty because the text names none of its labels. It may still have described one.
_UNNAMED_CONFIDENCE = 0.9
_FEW_LABELS = 8  # Up to here, labels are more often kinds that are judged than things that are named.


@dataclass
class Narrowing:
    """One request's narrowed schema.

    A list that can only be empty is taken out of its object and put back afterwards. A model that has just been made
    to write one empty list goes on to leave the next ones empty too.
    """

    evidence: Evidence
    _names_labels: bool = False  # Whether the text names any label of the schema.
    _all_keys: set[tuple[frozenset[str], tuple[str, ...]]] = field(default_factory=set)  # Those left, and all.

    def apply(self, sent: Node) -> None:
        """Narrow a schema in place, if it is one that `may_narrow`."""
        whole = Schema(sent)
        slots = [(node, Slot(whole, node)) for node in subschemas(sent)]
        self._names_labels = any(self.evidence.named(slot.labels) for _, slot in slots)
        # Lists may share a definition, so all are counted before any is changed.
        lists = [
            (node, slot, self._most_items(slot.item)) for node, slot in slots if isinstance(node.get("items"), dict)
        ]
        for node, slot, most in lists:
            if most is not None:
                given = node.get("maxItems")
                node["maxItems"] = max(slot.least_items, min(most, given) if isinstance(given, int) else most)
            if named := self.evidence.named(slot.item.labels):
                offered = [option for option in slot.item.options if option in named or not isinstance(option, str)]
                node["items"] = {"allOf": [node["items"], {"enum": offered}]}
        for node, _ in slots:
            if isinstance(properties := node.get("properties"), dict) and isinstance(node.get("required"), list):
                kept = [
                    key for key, inner in properties.items() if key not in node["required"] or not _is_closed(inner)
                ]
                if 0 < len(kept) < len(properties):
                    self._all_keys.add((frozenset(kept), tuple(properties)))
                    node["required"] = [key for key in node["required"] if key in kept or key not in properties]
                    node["properties"] = {key: properties[key] for key in kept}

    def restore(self, tree: Tree, slot: Slot) -> None:
        """Put back the lists that were taken out."""
        if not self._all_keys:
            return
        for key, branch in children(tree):
            self.restore(branch, slot.inner(key))
        for kept, keys in sorted(self._all_keys, key=lambda pair: pair[1]):
            if isinstance(tree, dict) and tree.keys() == kept and slot.members.keys() >= set(keys):
                for key in keys:
                    tree[key] = tree.pop(key) if key in tree else _empty_list()

    def _most_items(self, item: Slot) -> int | None:
        """Each item needs a label or a number of its own. That bounds a list whose items hold no other text."""
        if item.labels:
            return self._mentions(item)
        members = list(item.members.values())
        choices = [slot.item if slot.items else slot for slot in members]
        if any(not slot.options and not {*slot.types} <= {"integer", "number", "null"} for slot in choices):
            return None
        needed = [self._mentions(slot) for slot in members if slot.labels and not slot.is_nullable]
        labelled = [slot for slot in choices if slot.labels]
        if not labelled:
            return None
        counts = [
            self._mentions(slot) for slot in labelled if self.evidence.named(slot.labels) or not self._names_labels
        ]
        numbers = len(self.evidence.typed("number")) if any(not slot.options for slot in choices) else 0
        return max(numbers, min(needed) if needed else max([1, *counts]))

    def _mentions(self, slot: Slot) -> int:
        """How often the text names a slot's labels, or how many there are if it may mean them without naming them."""
        count = sum(map(len, self.evidence.named(slot.labels).values()))
        is_judged = not count and (len(slot.labels) <= _FEW_LABELS or not self._names_labels)
        return min(len(slot.labels), _FEW_LABELS) if is_judged else count


def may_narrow(schema: Node) -> bool:
    """Whether a schema has a list to narrow. Quotes make no difference to that."""
    return any("items" in node or _is_closed(node) for node in subschemas(schema))


def _is_closed(node: object) -> bool:
    return isinstance(node, dict) and node.get("maxItems") == 0


def _empty_list() -> Leaf:
    report = FieldReport(pointer="", span=[], confidence=_UNNAMED_CONFIDENCE, allowed_mass=1.0, forced=True)
    return Leaf([], report, (0, 0))
