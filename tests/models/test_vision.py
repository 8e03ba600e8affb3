"""Prompts with images match transformers' logits, whatever the engine's core does with them."""

import pytest

from structgen.models import decoder
from tests.models import tiny
from tests.models.through_core import check_through_core
from tests.models.tiny_vision import FAMILIES, noise, vision_model

PAGE, STRIP = noise(32, 48), noise(64, 17, seed=1)
TURNS = [
    ("Read this.", PAGE, "What does it say?"),
    ("No picture comes with this question.",),
    (STRIP, PAGE, "Compare these two."),
    ("Read this.", noise(32, 48, seed=2), "What does it say?"),  # The first turn's tokens.
]


def check(family):
    model = vision_model(family)
    prompts = [model.prompt(*parts) for parts in TURNS]
    check_through_core(model.folder, prompts, lambda index, ids: model.logits(TURNS[index], ids))


@pytest.mark.parametrize("family", FAMILIES)
def test_through_the_core(family):
    check(family)
    assert family.startswith("gemma4") or tiny.load(vision_model(family).folder).is_fused


def test_positions_and_deeper_features_reach_transformers_modules(monkeypatch):
    monkeypatch.setattr(decoder, "can_fuse", lambda _: False)
    check("qwen3_vl")
