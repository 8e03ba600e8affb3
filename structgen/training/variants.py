"""More passages from few: a value that is copied from its text is swapped, there and in the answer, for another row's.

With 200 rows a model learns the names in them as readily as where a name stands. Swapping leaves it only the latter.
"""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from structgen.client.extract.slots import slotted
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.tree import Column, Leaf, leaves
from structgen.training.answers import Untaught
from structgen.training.passages import Passage

# Where fewer of a field's strings stand in their texts, the field is judged, and a mention of its value may be chance.
_LEAST_COPIED = 0.7


class Variants:
    """Knows, for each field that is copied, the values that may stand in it, each with a spelling for the text."""

    def __init__(self, passages: Iterable[Passage], spelling: Spelling) -> None:
        self._spelling = spelling
        donors: dict[Column, dict[str, str]] = defaultdict(dict)
        counts: dict[Column, Counter[bool]] = defaultdict(Counter)
        for passage in passages:
            for column, slot, leaf in slotted(passage.placed(spelling), spelling.root):
                if isinstance(leaf.value, str) and not slot.convertible:
                    counts[column][bool(leaf.places)] += 1
                    donors[column] = donors[column] or {label: label for label in slot.labels}
                    if leaf.places:
                        donors[column][leaf.value] = passage.text[slice(*leaf.places[0])]
        self._donors = {
            column: list(donors[column].items())
            for column, is_placed in counts.items()
            if is_placed[True] >= _LEAST_COPIED * is_placed.total()
        }

    def of(self, passage: Passage, chance: random.Random) -> Passage:
        """A variant, or the passage itself where nothing can be swapped."""
        tree = passage.placed(self._spelling)
        found = list(leaves(tree))
        taken = {leaf.value for _, leaf in found if isinstance(leaf.value, str)}
        swaps: dict[Leaf, tuple[str, str]] = {}
        for column, leaf in found:
            is_clear = len(leaf.places) == 1 and not any(leaf.meets(other) for _, other in found if other is not leaf)
            if is_clear and isinstance(leaf.value, str) and column in self._donors:
                value, spelt = chance.choice(self._donors[column])
                if value not in taken and spelt not in passage.text:
                    taken.add(value)
                    swaps[leaf] = value, spelt
        text = passage.text
        for leaf in sorted(swaps, key=lambda leaf: leaf.places, reverse=True):
            text = text[: leaf.places[0][0]] + swaps[leaf][1] + text[leaf.places[0][1] :]
        return Passage(text, _swapped(passage.answer, tree, swaps), passage.document) if swaps else passage


def _swapped(answer: Any, tree: Any, swaps: dict[Leaf, tuple[str, str]]) -> Any:
    if isinstance(tree, dict) and isinstance(answer, dict):
        return {key: _swapped(value, tree[key], swaps) for key, value in answer.items() if key in tree}
    if isinstance(tree, list) and isinstance(answer, list):
        return [_swapped(item, branch, swaps) for item, branch in zip(answer, tree, strict=True)]
    if isinstance(answer, Untaught | dict | list) or answer is None:
        return answer
    if tree in swaps:
        return swaps[tree][0]
    # A value with no mention may follow from one that was swapped, as a country does from a city.
    return answer if tree.places else Untaught(answer)
