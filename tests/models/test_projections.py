"""Weights on a CPU: one copy of them, and --quantization int8."""

import copy
import weakref

import pytest
import torch

from structgen.models import ModelError, precision
from structgen.models.checkpoint import Checkpoint
from structgen.models.matrices import DenseMatrix, Fp8Matrix, Int8Matrix
from structgen.models.options import ModelOptions
from structgen_kernels.linear_int8 import has_int8_products
from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits, typical_error
from tests.models.ranks import run_on_two_ranks

pytestmark = pytest.mark.skipif(not has_int8_products(), reason="needs an x86 processor")

INT8 = {"device": "cpu", "quantization": "int8"}
NEAR = 0.08  # The typical error of a tiny random model in int8 is half of this or less.


@pytest.fixture(scope="module")
def narrow(saved, tmp_path_factory):
    """A tied model saved in bfloat16, and transformers' own in float32."""
    folder = tmp_path_factory.mktemp("narrow")
    copy.deepcopy(saved("qwen3")[1]).bfloat16().save_pretrained(folder)
    return folder, type(saved("qwen3")[1]).from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("make", [DenseMatrix, Int8Matrix.of, Fp8Matrix.of])
def test_a_matrix_is_merged_sharded_and_selected_as_its_numbers_are(make):
    first, second = (make(torch.randn(rows, 128, generator=torch.Generator().manual_seed(rows))) for rows in (6, 4))
    merged, ids = first.merge([second]), torch.tensor([9, 0, 9])
    numbers = torch.cat([first.dense(torch.float32), second.dense(torch.float32)])
    assert merged.shape == (10, 128)
    assert_close(merged.select(ids).dense(torch.float32), numbers[ids], 1e-5)
    assert_close(merged.shard(slice(2, 8), slice(64, 128)).dense(torch.float32), numbers[2:8, 64:], 1e-5)
    assert_close(merged.shard(slice(None), slice(40, 80)).dense(torch.float32), numbers[:, 40:80], 0.04)


@pytest.mark.parametrize("options", [{"device": "cpu"}, INT8])
def test_modules_keep_only_the_embeddings_and_those_in_the_checkpoints_type(narrow, options):
    model = tiny.load(narrow[0], **options)
    held = [p for p in model.module.parameters() if p.ndim == 2 and p.untyped_storage().nbytes() > 4]
    assert [(p.shape, p.dtype) for p in held] == [((tiny.VOCAB, 64), torch.bfloat16)]
    table = weakref.ref(held.pop())
    model.close()
    assert table() is None


def test_a_16_bit_checkpoint_is_computed_in_float32_and_given_back_so(narrow):
    folder, reference = narrow
    model, ids = tiny.load(folder, device="cpu"), torch.tensor([159, 0, 7])
    assert_close(Driver(model).run(), reference_logits(reference))
    assert_close(model.logits(torch.ones(1, 64), ids), reference.lm_head(torch.ones(1, 64))[:, ids])
    [module] = model.apply(lambda module: module)
    assert_close(module.state_dict(), reference.state_dict(), 1e-7)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert_close(Driver(model).run(), reference_logits(reference))


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_gemmas_embeddings_are_scaled_in_float32(family, tmp_path):
    model_type, settings = tiny.FAMILIES[family]
    built = tiny.build(model_type, settings | {"hidden_size": 72})  # Its root is not exact in 16 bits.
    built.bfloat16().save_pretrained(tmp_path)
    reference = type(built).from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    model = tiny.load(tmp_path, device="cpu")
    assert_close(Driver(model).run(), reference_logits(reference))
    model.apply(lambda module: None)
    assert_close(Driver(model).run(), reference_logits(reference))


def test_a_few_vectors_in_float32_stay_exact_and_widen_nothing_else(tmp_path):
    """As in Qwen3.5's own files."""
    built = tiny.build(*tiny.FAMILIES["qwen3_5"])
    for name, parameter in built.named_parameters():
        if not name.endswith(("A_log", "linear_attn.norm.weight")):
            parameter.data = parameter.bfloat16()
    built.save_pretrained(tmp_path, save_original_format=False)
    model = tiny.load(tmp_path, device="cpu")
    assert model.module.lm_head.weight.dtype == torch.bfloat16
    assert_close(Driver(model).run(), reference_logits(built.float()))


def test_a_config_that_names_a_narrower_type_than_the_files_costs_no_precision(saved, tmp_path):
    reference = saved("llama")[1]
    reference.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    assert_close(Driver(tiny.load(tmp_path, device="cpu")).run(), reference_logits(reference))


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3", "gpt2", "gpt_neox", "qwen2_moe", "deepseek_v3"])
def test_int8_stays_near_and_is_batch_invariant_when_asked(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder, deterministic=True, **INT8)
    mixed = Driver(model).run()
    assert 0.002 < typical_error(mixed, reference_logits(reference)) < NEAR
    assert_close(Driver(model).run([tuple(map(len, SEQUENCES))], pad_to=80), mixed, tolerance=0)
    assert_close(Driver(model, SEQUENCES[2:]).run([(1,)] * len(SEQUENCES[2])), mixed[2:], tolerance=0)


def test_int8_halves_the_kv_cache_whose_keys_then_saturate(saved):
    folder = saved("llama")[0]
    model = tiny.load(folder, **INT8)
    assert 2 * model.kv_bytes_per_token == tiny.load(folder, device="cpu").kv_bytes_per_token
    model.apply(lambda module: module.model.layers[0].self_attn.k_proj.weight.mul_(1e6))
    assert torch.cat(Driver(model).run()).isfinite().all()


def test_an_untested_family_passes_its_trial_in_int8(tmp_path):
    reference = tiny.build("olmo2", tiny.GROUPED)
    reference.save_pretrained(tmp_path)
    assert typical_error(Driver(tiny.load(tmp_path, **INT8)).run(), reference_logits(reference)) < NEAR


@pytest.mark.parametrize("family", ["llama", "glm"])
def test_adapters_work_in_int8(saved, family, tmp_path):
    folder, reference = saved(family)
    adapted = tiny.save_peft_adapter(reference, tmp_path, r=4, target_modules=["k_proj", "o_proj", "down_proj"])
    found = Driver(tiny.load(folder, lora_paths={"a": str(tmp_path)}, **INT8), adapters=[0, -1, 0]).run()
    with_it, without = reference_logits(adapted), reference_logits(reference)
    assert typical_error(found[:1], with_it[:1]) < NEAR < typical_error(found[:1], without[:1])
    assert typical_error(found[1:2], without[1:2]) < NEAR


def test_edits_are_rounded_to_int8_again(saved):
    folder, reference = saved("llama")
    model, edited = tiny.load(folder, deterministic=True, **INT8), copy.deepcopy(reference).requires_grad_(False)
    before = Driver(model).run()
    model.apply(lambda module: None)
    assert model.is_fused and typical_error(Driver(model).run(), before) < 0.002

    def edit(module):
        module.model.layers[0].mlp.up_proj.weight.neg_()
        module.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _module, _inputs, y: -y)

    model.apply(edit)
    edit(edited)
    assert typical_error(Driver(model).run(), reference_logits(edited)) < NEAR


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_int8_shards_add_up(saved, family, tmp_path):
    folder, reference = saved(family)
    for found in run_on_two_ranks(ModelOptions(str(folder), tp_size=2, quantization="int8"), tmp_path):
        assert typical_error(found, reference_logits(reference, SEQUENCES[2:])) < NEAR


def test_int8_is_refused_where_it_cannot_work(saved, monkeypatch):
    folder = saved("llama")[0]
    with pytest.raises(ModelError, match="does not cover this family's experts"):
        tiny.load(saved("dbrx")[0], **INT8)
    with pytest.raises(ModelError, match="Leave --dtype out"):
        tiny.load(folder, dtype="bfloat16", **INT8)
    with pytest.raises(ModelError, match="runs on a CPU, and the device is cuda:0"):
        Checkpoint(ModelOptions(str(folder), quantization="int8"), torch.device("cuda:0"))
    monkeypatch.setattr(precision, "has_int8_products", lambda: False)
    with pytest.raises(ModelError, match="needs an x86 processor"):
        tiny.load(folder, **INT8)
