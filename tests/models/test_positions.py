from dataclasses import replace

import pytest
import torch

from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits
from tests.models.tiny import LONGROPE, SWITCH

DYNAMIC = {
    "max_position_embeddings": SWITCH,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": len(SEQUENCES[0]) / SWITCH},
}


class SwitchingDriver(Driver):
    def batch(self, counts, pad_to=0):
        batch = super().batch(counts, pad_to)
        offsets = torch.tensor([SWITCH * (len(sequence) > SWITCH) for sequence in self.sequences], dtype=torch.int32)
        return replace(
            batch, positions=batch.positions + offsets.repeat_interleave(torch.tensor(counts)).to(tiny.DEVICE)
        )


@pytest.mark.parametrize(
    ("family", "settings", "context", "exact"),
    [("phi3", LONGROPE, 128, [0, 1, 2]), ("llama", DYNAMIC, 37, [0, 2]), ("gpt_neox", DYNAMIC, 37, [0, 2])],
)
def test_a_long_sequence_leaves_its_neighbours_rope_alone(tmp_path, family, settings, context, exact):
    """Dynamic RoPE equals transformers' for short sequences and for one that fills the context."""
    reference = tiny.save(family, tmp_path, **settings)
    model = tiny.load(tmp_path)
    assert (model.rope_switch, model.context_length) == (SWITCH, context)
    model.apply(lambda module: None)
    assert model.graph_safe
    found = SwitchingDriver(model).run()
    for index in exact:
        assert_close(found[index], reference_logits(reference, [SEQUENCES[index]])[0])
