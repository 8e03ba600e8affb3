"""--quantization fp8, on a GPU if there is one."""

import copy

import pytest
import torch

from structgen.models import ModelError, precision
from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, Graph, assert_close, reference_logits, typical_error

FP8 = {"quantization": "fp8", "dtype": "bfloat16" if tiny.DEVICE == "cuda" else "float32"}
NEAR = 0.2  # A tiny random model has few numbers to average its rounding over.


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3", "gpt2", "qwen2_moe", "deepseek_v3"])
def test_fp8_stays_near_and_is_batch_invariant_when_asked(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder, deterministic=True, **FP8)
    mixed = Driver(model).run()
    assert 0.02 < typical_error(mixed, reference_logits(reference)) < NEAR
    assert_close(Driver(model).run([tuple(map(len, SEQUENCES))], pad_to=80), mixed, tolerance=0)
    assert_close(Driver(model, SEQUENCES[2:]).run([(1,)] * len(SEQUENCES[2])), mixed[2:], tolerance=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_modules_keep_no_dense_copy_and_steps_fit_a_graph(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder, kv_cache_dtype="fp8_e4m3", **FP8)
    dense = {name for name, p in model.module.named_parameters() if p.ndim > 1 and p.untyped_storage().nbytes() > 4}
    assert {name for name in dense if ".gate." not in name} == {"model.embed_tokens.weight", "lm_head.weight"}
    found = Driver(model).run(pad_to=80, execute=Graph(model) if tiny.DEVICE == "cuda" else None)
    assert typical_error(found, reference_logits(reference)) < NEAR


def test_adapters_work_in_fp8(saved, tmp_path):
    folder, reference = saved("llama")
    adapted = tiny.save_peft_adapter(reference, tmp_path, r=4, target_modules=["k_proj", "o_proj", "down_proj"])
    found = Driver(tiny.load(folder, lora_paths={"a": str(tmp_path)}, **FP8), adapters=[0, -1, 0]).run()
    with_it, without = reference_logits(adapted), reference_logits(reference)
    assert typical_error(found[:1], with_it[:1]) < NEAR < typical_error(found[:1], without[:1])
    assert typical_error(found[1:2], without[1:2]) < NEAR


def test_edits_to_experts_are_rounded_again(saved):
    folder, reference = saved("mixtral")
    model, edited = tiny.load(folder, **FP8), copy.deepcopy(reference).requires_grad_(False)

    def edit(module):
        module.model.layers[0].mlp.experts.down_proj.mul_(-3)

    model.apply(edit)
    edit(edited)
    found = Driver(model).run()
    assert typical_error(found, reference_logits(edited)) < NEAR < typical_error(found, reference_logits(reference))


@pytest.mark.parametrize(
    ("options", "way_out"), [({"quantization": "fp8"}, "Leave it out"), ({"kv_cache_dtype": "fp8_e4m3"}, "fp8_e5m2")]
)
def test_an_older_gpu_is_refused_with_the_way_out(saved, monkeypatch, options, way_out):
    monkeypatch.setattr(precision, "has_fp8_products", lambda device: False)
    with pytest.raises(ModelError, match=rf"compute capability 8\.9.*{way_out}"):
        tiny.load(saved("llama")[0], **options)


def test_a_cpu_says_that_it_gains_nothing(saved, caplog):
    assert tiny.load(saved("llama")[0], device="cpu", quantization="fp8").dtype == torch.float32
    assert "only shows what its rounding does" in caplog.text
