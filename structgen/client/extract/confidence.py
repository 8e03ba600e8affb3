"""What the client adds to the server's field reports: other options, and a confidence that heeds the mask."""

from __future__ import annotations

from typing import Any

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.guessing import Leanings
from structgen.client.extract.narrowing import offered_options
from structgen.client.extract.odds import Odds
from structgen.client.extract.slots import Slot, slotted
from structgen.client.extract.tree import Leaf, Tree

_MOST_ALTERNATIVES = 3
_LEAST_ALTERNATIVE = 0.01
_LEAST_LEANING = 0.02


def weigh(tree: Tree, root: Slot, odds: Odds, narrowed_by: Evidence | None, leanings: Leanings) -> None:
    """Revise each report of a reply, in place."""
    for column, slot, leaf in slotted(tree, root):
        if (report := leaf.report) is None:
            continue
        options = offered_options(slot, narrowed_by) if narrowed_by else slot.options
        chances = odds.of(report["span"], options)
        is_named = narrowed_by is not None and leaf.value in list(narrowed_by.named(slot.labels))
        if chances and not is_named and (leaning := leanings.get(column)):
            chances = _corrected(chances, leaning)
            report["confidence"] = min(report["confidence"], chances.get(leaf.value, 1.0))
        if not is_named:
            report["confidence"] *= report["allowed_mass"] ** 0.5
        if chances:
            _note_others(leaf, chances)


def _corrected(chances: dict[Any, float], leaning: dict[Any, float]) -> dict[Any, float]:
    lifts = {option: chance / max(leaning.get(option, 0.0), _LEAST_LEANING) for option, chance in chances.items()}
    return {option: lift / sum(lifts.values()) for option, lift in lifts.items()}


def _note_others(leaf: Leaf, chances: dict[Any, float]) -> None:
    assert leaf.report is not None
    others = [option for option, chance in chances.items() if option != leaf.value and chance >= _LEAST_ALTERNATIVE]
    likeliest = sorted(others, key=lambda option: -chances[option])[:_MOST_ALTERNATIVES]
    leaf.report["alternatives"] = [{"value": option, "probability": chances[option]} for option in likeliest]
