import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from structgen.models import ModelError, devices
from structgen.models.tokenizer import load_tokenizer
from tests.models import tiny
from tests.models.driver import Driver, assert_close, reference_logits


@pytest.fixture
def llama(saved, tmp_path):
    """A folder that the test may change."""
    return shutil.copytree(saved("llama")[0], tmp_path / "llama")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "--device must be cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "--device cuda:99"),
        ({"dtype": "int8"}, "--dtype must be one of"),
        ({"load_format": "gguf"}, "--load-format must be one of"),
        ({"kv_cache_dtype": "int4"}, "--kv-cache-dtype must be"),
        ({"quantization": "int4"}, "--quantization must be fp8 or int8"),
        ({"quantization": "int8", "is_embedding": True}, "--quantization cannot be used with --is-embedding"),
        ({"tp_size": 0}, "--tp-size must be at least 1"),
        ({"tp_size": 3, "device": "cpu"}, "--tp-size 3 does not divide the model's 4 attention heads"),
        ({"is_embedding": True, "lora_paths": {"a": "b"}}, "--lora-paths cannot be used with --is-embedding"),
    ],
)
def test_a_bad_option_is_named(saved, options, cause):
    with pytest.raises(ModelError, match=cause):
        tiny.load(saved("llama")[0], **options)


@pytest.mark.parametrize("load", [tiny.load, load_tokenizer])
def test_a_wrong_path_is_named(load, tmp_path):
    with pytest.raises(ModelError, match=r"absent.*is no folder"):
        load(str(tmp_path / "absent"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_folder_without_tokenizer_files_gives_no_empty_tokenizer(saved, family):
    with pytest.raises(ModelError, match="tokenizer"):
        load_tokenizer(str(saved(family)[0]))


def test_missing_tensors_are_not_filled_in_at_random(llama):
    tensors = load_file(llama / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, llama / "model.safetensors")
    with pytest.raises(ModelError, match=r"missing, among them model\.norm\.weight"):
        tiny.load(llama)


def test_too_little_memory_is_reported_before_it_is_taken(saved, monkeypatch):
    model = tiny.load(saved("llama")[0])
    monkeypatch.setattr(devices, "free_bytes", lambda device: 1000)
    with pytest.raises(ModelError, match="Too little memory for the weights"):
        tiny.load(saved("llama")[0])
    with pytest.raises(ModelError, match="Too little memory for a KV pool of 160 tokens"):
        model.allocate_kv(10, 16)


def test_dummy_weights_need_only_a_config_and_follow_the_seed(llama):
    (llama / "model.safetensors").unlink()
    state = torch.get_rng_state()
    first, again, other = (
        torch.cat(Driver(tiny.load(llama, load_format="dummy", random_seed=seed, dtype="bfloat16")).run())
        for seed in (1, 1, -2)
    )
    assert first.isfinite().all() and torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_end_tokens_come_from_both_configs(llama, load_format):
    (llama / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}))
    assert set(tiny.load(llama, load_format=load_format).eos_token_ids) == {2, 7, 9}


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("t5", {}, "cross-attention"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("mamba", {"num_hidden_layers": 1}, "state-space"),
        ("bert", {}, "--is-embedding"),
        ("vit", {}, "not a causal language model"),
        ("bloom", {}, "AttentionInterface"),
        ("jamba", {"num_hidden_layers": 2}, "only those of Qwen3.5"),
    ],
)
def test_an_architecture_that_cannot_work_is_refused_with_the_reason(tmp_path, model_type, settings, reason):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"{model_type} model.*cannot be served.*{reason}"):
        tiny.load(tmp_path, load_format="dummy")


@pytest.mark.parametrize(("model_type", "settings"), [("granite", {"logits_scaling": 4.0}), ("olmo2", {})])
def test_an_unlisted_family_runs_if_it_matches_transformers(tmp_path, model_type, settings):
    reference = tiny.build(model_type, tiny.GROUPED | settings)
    reference.save_pretrained(tmp_path)
    assert_close(Driver(tiny.load(tmp_path)).run(), reference_logits(reference))


def test_an_unlisted_family_that_differs_from_transformers_is_refused(tmp_path):
    # OLMo 2 has no logit scale, so this stray key stands for one that a family uses in a way of its own.
    tiny.build("olmo2", tiny.GROUPED | {"logit_scale": 3.0}).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="differ from transformers"):
        tiny.load(tmp_path)
