"""What the fused layers of recurrent families must get right beyond plain logits."""

import pytest
import torch

from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits, typical_error

ADAPTED = {
    "qwen3_5": ["in_proj_z", "in_proj_a", "out_proj", "q_proj"],
    "qwen3_next": ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate"],
    "lfm2": ["in_proj", "out_proj", "w3"],
}


@pytest.mark.parametrize("family", ADAPTED)
def test_an_adapter_on_recurrent_layers_equals_peft(saved, family, tmp_path):
    folder, reference = saved(family)
    adapted = tiny.save_peft_adapter(reference, tmp_path, r=4, target_modules=ADAPTED[family])
    model = tiny.load(folder, lora_paths={"a": str(tmp_path)})
    expected = [reference_logits(own)[i] for i, own in enumerate((adapted, reference, adapted))]
    assert model.is_fused and typical_error(expected[:1], reference_logits(reference)[:1]) > 0.1
    assert_close(Driver(model, adapters=[0, -1, 0]).run(), expected)


@pytest.mark.parametrize("family", ADAPTED)
def test_a_hook_brings_back_the_modules_which_compute_the_same(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder)
    model.apply(lambda module: module.model.layers[0].register_forward_hook(lambda *_: None))
    assert not model.is_fused
    assert_close(Driver(model).run(), reference_logits(reference))


@pytest.mark.parametrize(
    ("family", "quantization", "near"), [("qwen3_5", "int8", 0.1), ("qwen3_next", "fp8", 0.3), ("lfm2", "fp8", 0.3)]
)
def test_rounded_recurrent_layers_stay_near_and_invariant(saved, family, quantization, near):
    folder, reference = saved(family)
    place = {"device": "cpu"} if quantization == "int8" or tiny.DEVICE == "cpu" else {"dtype": "bfloat16"}
    model = tiny.load(folder, quantization=quantization, deterministic=True, **place)
    mixed = Driver(model).run()
    assert model.is_fused and 0.002 < typical_error(mixed, reference_logits(reference)) < near
    assert_close(Driver(model).run([tuple(map(len, SEQUENCES))], pad_to=80), mixed, tolerance=0)


@pytest.mark.parametrize("settings", [{"routed_scaling_factor": 2.5}, {"norm_topk_prob": False}], ids=str)
def test_lfm2s_router_follows_its_bias_and_settings(tmp_path, settings):
    reference = tiny.save("lfm2_moe", tmp_path, **settings)
    unswayed = reference_logits(reference)
    for layer in reference.model.layers[1:]:
        layer.feed_forward.expert_bias.copy_(torch.tensor([0.3, -0.3, 0.1, 0.0]))
    reference.save_pretrained(tmp_path)
    assert typical_error(unswayed, reference_logits(reference)) > 0.01
    assert_close(Driver(tiny.load(tmp_path)).run(), reference_logits(reference))
