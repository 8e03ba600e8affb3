"""Every family against transformers, on a GPU if there is one. Nothing here needs the network."""

import pytest
import torch

from structgen.models.support import TESTED_FAMILIES
from tests.models import tiny
from tests.models.driver import (
    MIXED_STEPS,
    SEQUENCES,
    Driver,
    Graph,
    assert_close,
    reference_logits,
    typical_error,
)

each_family = pytest.mark.parametrize("family", tiny.FAMILIES)
needs_gpu = pytest.mark.skipif(tiny.DEVICE != "cuda", reason="needs an NVIDIA GPU")
UNFUSED_EXPERTS = {"dbrx", "deepseek_v2", "deepseek_v3", "gemma4_moe", "gpt_oss"}
UNFUSED = {"cohere", "gemma4", "glm", "glm4", "gpt2", "gpt_neox"} | UNFUSED_EXPERTS
# A GPU is for 16-bit models, and each further type would compile every kernel again.
NATIVE_DTYPE = "bfloat16" if tiny.DEVICE == "cuda" else "float32"


def test_families_that_skip_the_check_at_start_are_those_tested_here():
    assert {model_type for model_type, _ in tiny.FAMILIES.values()} == TESTED_FAMILIES


@each_family
def test_logits_match_through_chunked_prefill_and_batched_decode(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder)
    assert model.is_fused == (family not in UNFUSED)
    assert_close(Driver(model).run(), reference_logits(reference))


@each_family
def test_padded_bfloat16_steps_match_and_replay_in_a_cuda_graph(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder, dtype="bfloat16")
    eager = Driver(model).run(pad_to=32)
    assert typical_error(eager, reference_logits(reference)) < 0.05
    assert model.graph_safe or family in UNFUSED_EXPERTS
    if tiny.DEVICE == "cuda" and model.graph_safe:
        assert typical_error(Driver(model).run(pad_to=32, execute=Graph(model)), eager) < 0.005


@needs_gpu
def test_a_family_that_cannot_be_captured_says_so(saved, caplog):
    assert not tiny.load(saved("dbrx")[0], dtype="bfloat16").graph_safe
    assert "without CUDA graphs" in caplog.text


@each_family
def test_deterministic_logits_are_identical_alone_batched_and_chunked(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder, deterministic=True, dtype=NATIVE_DTYPE)
    mixed = Driver(model).run(MIXED_STEPS)
    assert typical_error(mixed, reference_logits(reference)) < (1e-4 if NATIVE_DTYPE == "float32" else 0.05)
    assert_close(Driver(model).run([tuple(map(len, SEQUENCES))], pad_to=80), mixed, tolerance=0)
    assert_close(Driver(model, SEQUENCES[2:]).run([(1,)] * len(SEQUENCES[2])), mixed[2:], tolerance=0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_chosen_columns_equal_those_of_the_full_logits(saved, family, deterministic):
    model = tiny.load(saved(family)[0], deterministic=deterministic)
    hidden = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)).to(model.device)
    ids = torch.tensor([159, 0, 7], device=model.device)
    assert_close(model.logits(hidden, ids), model.logits(hidden)[:, ids], tolerance=0 if deterministic else 1e-5)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_latent_attention_stores_only_the_latent(saved, family):
    model = tiny.load(saved(family)[0])
    config = model.config
    latent_bytes = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim) * 4
    assert model.kv_bytes_per_token == latent_bytes
    for keys, values in model.pool.layers.values():
        assert values.data_ptr() == keys.data_ptr()


def test_layers_that_share_keys_and_values_store_none(saved):
    assert tiny.load(saved("gemma4")[0]).kv_bytes_per_token == 2 * 2 * (16 + 32) * 4


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize(("name", "error"), [("fp8_e5m2", 0.15), ("fp8_e4m3", 0.08)])
def test_fp8_kv_takes_one_byte_a_number_and_stays_near(saved, family, name, error):
    folder, reference = saved(family)
    model = tiny.load(folder, kv_cache_dtype=name, dtype="bfloat16")
    assert 2 * model.kv_bytes_per_token == tiny.load(folder, dtype="bfloat16").kv_bytes_per_token
    assert typical_error(Driver(model).run(), reference_logits(reference)) < error
