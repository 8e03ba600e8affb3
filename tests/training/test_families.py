"""Training works in every family that the engine serves, and the engine's loader takes the result."""

import numpy as np
import pytest
import torch

from structgen.models.checkpoint import Checkpoint
from structgen.models.lora_files import read_adapter
from structgen.models.options import ModelOptions
from structgen.training.learner import Learner
from structgen.training.lessons import Lesson
from tests.models.tiny import DEVICE, FAMILIES, VOCAB, build

EVEN = np.full(VOCAB // 32, 0x55555555, dtype=np.int32)
LESSONS = [Lesson([5, 9, 7, 12, 3, 20], [3, 5], [EVEN, EVEN]), Lesson([5, 11, 30], [2], [EVEN])]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_that_of_the_masked_logits_and_falls(family, tmp_path):
    model = build(*FAMILIES[family])
    model.save_pretrained(tmp_path / "base")
    checkpoint = Checkpoint(ModelOptions(str(tmp_path / "base"), dtype="float32"), torch.device(DEVICE))
    learner = Learner(checkpoint, steps=3, seed=0, recomputes=list(FAMILIES).index(family) % 2 == 1)
    expected = [
        -model(torch.tensor([lesson.tokens])).logits[0, place - 1, ::2].log_softmax(0)[lesson.tokens[place] // 2].item()
        for lesson in LESSONS
        for place in lesson.choices
    ]
    first, _, last = (learner.learn(step, LESSONS) for step in range(3))
    assert last < first == pytest.approx(np.mean(expected), abs=0.02)
    learner.save(tmp_path / "adapter")
    assert read_adapter("tuned", str(tmp_path / "adapter"), checkpoint.skeleton, None)
