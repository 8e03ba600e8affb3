"""What the client adds to the server's field reports: other options, and a confidence that heeds the mask."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from structgen.client.extract.evidence import Evidence
from structgen.client.extract.guessing import Leanings
from structgen.client.extract.odds import Odds
from structgen.client.extract.pruning import OVERRULED
from structgen.client.extract.slots import Slot, slotted
from structgen.client.extract.tree import Leaf, Tree

_MOST_ALTERNATIVES = 3
_LEAST_ALTERNATIVE = 0.01
_LEAST_LEANING = 0.02
_NAMED_ODDS = 10  # How much likelier a label is for being named in the text.
# Of an empty list whose labels the text names. A guessing model is drawn to fill every list, so its odds say little.
_LEFT_EMPTY = 0.9


def weigh(
    tree: Tree, root: Slot, odds: Odds, evidence: Evidence | None, leanings: Leanings | None, *, is_tuned: bool = False
) -> None:
    """Revise each report of a reply, in place.

    `leanings` is None unless the model guesses. A choice of such a model gives way to one that the odds favour.
    With `evidence`, the labels that the text names count for more. A tuned model learnt only to choose among the
    allowed tokens, so what it gives to the others says nothing.
    """
    for column, slot, leaf in slotted(tree, root):
        if (report := leaf.report) is None:
            continue
        named = evidence.named(slot.labels) if evidence else {}
        is_narrowed = bool(named) and column[-1:] == (None,)
        chances = odds.of(report["span"], list(named) if is_narrowed else slot.options)
        if chances and leanings is not None and not (is_narrowed or slot.may_be_tag):
            if named:
                chances = _favouring(chances, named)
            elif leaning := leanings.get(column):
                chances = _corrected(chances, leaning, keeps_null=bool(slot.labels))
            likeliest = max(chances, key=chances.__getitem__)
            if chances[likeliest] > 0.5 and (named or leanings.get(column) or not slot.labels):
                leaf.value = likeliest
            report["confidence"] = chances.get(leaf.value, 0.0)
        if evidence and leaf.value == [] and evidence.named(slot.item.labels) and report["allowed_mass"] >= OVERRULED:
            report["confidence"] = _LEFT_EMPTY
        elif leaf.value not in list(named) and not is_tuned:
            report["confidence"] *= report["allowed_mass"] ** 0.5
        if chances:
            _note_others(leaf, chances)


def _favouring(chances: dict[Any, float], named: Container[str]) -> dict[Any, float]:
    """A named label gains on the other options, but not on one that the model is sure of."""
    weights = {
        option: max(chance, _LEAST_ALTERNATIVE) * _NAMED_ODDS if option in named else chance
        for option, chance in chances.items()
    }
    return {option: weight / sum(weights.values()) for option, weight in weights.items()}


def _corrected(chances: dict[Any, float], leaning: dict[Any, float], keeps_null: bool) -> dict[Any, float]:
    """Each chance divided by that for an empty text. Null beside labels keeps its own, since pruning decides on it."""
    fixed = {None: chances[None]} if keeps_null and None in chances else {}
    lifts = {o: chance / max(leaning.get(o, 0.0), _LEAST_LEANING) for o, chance in chances.items() if o not in fixed}
    scale = (1 - sum(fixed.values())) / (sum(lifts.values()) or 1)
    return {option: lift * scale for option, lift in lifts.items()} | fixed


def _note_others(leaf: Leaf, chances: dict[Any, float]) -> None:
    assert leaf.report is not None
    others = [option for option, chance in chances.items() if option != leaf.value and chance >= _LEAST_ALTERNATIVE]
    likeliest = sorted(others, key=lambda option: -chances[option])[:_MOST_ALTERNATIVES]
    leaf.report["alternatives"] = [{"value": option, "probability": chances[option]} for option in likeliest]
