"""The pieces of a labelled document that extraction reads in one request, each with its share of the record."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.documents import Document
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.mentions import placed_tree
from structgen.client.extract.result import Result
from structgen.client.extract.slots import Slot
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Tree, leaves
from structgen.training.answers import Untaught, plain


@dataclass(frozen=True)
class Passage:
    """A text and its answer, whose dates and numbers are still as the label has them."""

    text: str
    answer: Any
    document: str  # The whole, which shows how dates and numbers are written.

    def evidence(self, spelling: Spelling) -> Evidence:
        return Evidence(self.text, spelling.locale, Document(self.document))

    def placed(self, spelling: Spelling) -> Tree:
        """The answer's values, each with the places where the text mentions it."""
        evidence = self.evidence(spelling)
        spelt = exact_json.dumps(spelling.spell(plain(self.answer), evidence))
        tree = placed_tree(Result(text=spelt), (0, len(self.text)), self.text)
        spelling.convert(tree, evidence)
        return tree


def in_chunks(whole: Passage, chunks: list[Span], spelling: Spelling) -> list[Passage]:
    """A passage for each chunk, whose answers merge into the whole one.

    A value belongs to the chunks that mention it. One that none mentions, such as a verdict, belongs to all; as an
    item of a list it belongs to the first, or merging would repeat it.
    """
    if len(chunks) == 1:
        return [Passage(whole.text[slice(*chunks[0])], whole.answer, whole.document)]
    tree = whole.placed(spelling)
    return [
        Passage(whole.text[slice(*chunk)], _share(whole.answer, tree, spelling.root, chunk, not index), whole.document)
        for index, chunk in enumerate(chunks)
    ]


def _share(answer: Any, tree: Any, slot: Slot, chunk: Span, keeps_unplaced: bool) -> Any:
    places = [place for _, leaf in leaves(tree) for place in leaf.places]
    is_elsewhere = bool(places) and not _holds(chunk, places)
    if is_elsewhere and slot.is_nullable and not isinstance(answer, list):
        return None
    if isinstance(answer, dict) and isinstance(tree, dict):
        keys = [key for key in answer if key in tree]
        return {key: _share(answer[key], tree[key], slot.inner(key), chunk, keeps_unplaced) for key in keys}
    if isinstance(answer, list) and isinstance(tree, list):
        return [
            _share(item, branch, slot.inner(index), chunk, keeps_unplaced=True)
            for index, (item, branch) in enumerate(zip(answer, tree, strict=True))
            if (_holds(chunk, anchor) if (anchor := _anchor(branch)) else keeps_unplaced)
        ]
    return Untaught(None) if is_elsewhere else answer


def _anchor(item: Tree) -> list[Span]:
    """The places of the value that tells best where an item stands: its name, say, and not its quantity of 1."""
    placed = [leaf for _, leaf in leaves(item) if leaf.places]
    return min(placed, key=lambda leaf: (leaf.is_shared, len(leaf.places))).places if placed else []


def _holds(chunk: Span, places: list[Span]) -> bool:
    return any(chunk[0] <= start and end <= chunk[1] for start, end in places)
