"""Quantised checkpoints against the same numbers in a plain one, on a GPU if there is one."""

import functools
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from structgen.models import ModelError
from structgen.models.checkpoint import Checkpoint
from structgen.models.options import ModelOptions
from tests.models import quantizing, tiny
from tests.models.driver import SEQUENCES, Driver, Graph, assert_close, reference_logits, typical_error
from tests.models.ranks import run_on_two_ranks
from tests.models.tiny_vision import vision_model

ON_GPU = tiny.DEVICE == "cuda"
NEAR, FP8_NEAR = 0.03, 0.2  # A CPU's 4-bit product rounds to bfloat16. Rounding the weights to 4 bits gives 0.3.
SIZES = {"intermediate_size": 192, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
FORMATS = {
    "awq": quantizing.awq,
    "awq-by-gptqmodel": lambda: (quantizing.gptq(version="gemm")[0], quantizing.awq()[1]),
    "gptq": quantizing.gptq,
    "gptq-act-order": lambda: quantizing.gptq(act_order=True),
    "gptq-short-last-group": lambda: quantizing.gptq(group=128, act_order=True, version="gptq_v2"),
    "gptq-8-bit-rows": lambda: quantizing.gptq(bits=8, group=-1),
    "gptq-symmetric": lambda: quantizing.symmetric_gptq(4, stored_zero=7),
    "gptq-symmetric-as-qwen3.5": lambda: quantizing.symmetric_gptq(4, stored_zero=8),
    "gptq-symmetric-8-bit": lambda: quantizing.symmetric_gptq(8, stored_zero=128),
    "fp8-blocks": quantizing.block_fp8,
    "fp8-short-last-block": lambda: quantizing.block_fp8(128),
    "W4A16": lambda: quantizing.compressed("W4A16", group_size=32),
    "W4A16_ASYM": lambda: quantizing.compressed("W4A16_ASYM", group_size=32),
    "W4A16-act-order": quantizing.compressed_act_order,
    "W8A16": lambda: quantizing.compressed("W8A16", group_size=64),
    "W8A8": lambda: quantizing.compressed("W8A8"),
    "fbgemm_fp8": lambda: ({"quant_method": "fbgemm_fp8"}, quantizing.compressed("FP8_DYNAMIC")[1]),
    "FP8": lambda: quantizing.compressed("FP8"),
    "FP8_DYNAMIC": lambda: quantizing.compressed("FP8_DYNAMIC"),
    "FP8_BLOCK": lambda: quantizing.compressed("FP8_BLOCK", block_structure=[32, 32]),
    "mxfp4": quantizing.mxfp4,
}
STACKS = r".*experts\.(gate_up|down)_proj"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """(family, format) -> the folder, and transformers' model with the numbers that it means."""

    @functools.cache
    def source(family):
        folder = tmp_path_factory.mktemp(family)
        tiny.save(family, folder, **SIZES)
        return folder

    @functools.cache
    def save(family, name, layers=quantizing.LAYERS):
        packed, plain = quantizing.rewrite(source(family), tmp_path_factory.mktemp(name), *FORMATS[name](), layers)
        return packed, transformers.AutoModelForCausalLM.from_pretrained(plain, attn_implementation="eager")

    return save


def weights_of(model):
    return model.apply(lambda module: {name: own.cpu() for name, own in module.named_parameters()})[0]


def assert_same_model(model, reference, name):
    near = FP8_NEAR if ON_GPU and "fp8" in name.lower() else NEAR
    assert typical_error(Driver(model).run(), reference_logits(reference)) < near
    # A CPU widens to float16.
    torch.testing.assert_close(weights_of(model), dict(reference.named_parameters()), rtol=2**-11, atol=1e-7)
    assert_close(Driver(model).run(), reference_logits(reference), 0.02)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "mxfp4"])
def test_each_format_means_its_numbers(quantized, name):
    folder, reference = quantized("llama", name)
    assert_same_model(tiny.load(folder), reference, name)


@pytest.mark.parametrize(
    ("family", "name", "layers"),
    [
        ("qwen3_moe", "awq", quantizing.LAYERS),
        ("qwen2_moe", "gptq-act-order", quantizing.LAYERS),
        ("mixtral", "fp8-blocks", quantizing.LAYERS),
        ("qwen3_5_moe", "gptq-8-bit-rows", quantizing.LAYERS),  # in_proj_a and in_proj_b are left out.
        ("phi3", "gptq", quantizing.LAYERS),
        ("gemma3", "awq", quantizing.LAYERS),
        ("deepseek_v3", "fp8-blocks", quantizing.LAYERS),
        ("gpt_oss", "mxfp4", STACKS),
        # Layers that share a product differ in format, one expert is left out, and the head is not.
        ("qwen3_moe", "awq", r".*(k_proj|layers\.0\.mlp\.up_proj|experts\.[012]\..*|lm_head)\.weight"),
    ],
)
def test_families_are_read_under_their_checkpoints_names(quantized, family, name, layers):
    folder, reference = quantized(family, name, layers)
    assert_same_model(tiny.load(folder), reference, name)


def test_a_decoder_under_a_vision_model_is_found_and_the_tower_is_widened(tmp_path):
    tiny.save_with_vision("llava", tmp_path / "source", SIZES)
    packed, plain = quantizing.rewrite(tmp_path / "source", tmp_path, *quantizing.awq())
    assert "language_model.model.layers.0.mlp.up_proj.qweight" in load_file(packed / "model.safetensors")
    assert_same_model(tiny.load(packed), transformers.AutoModelForImageTextToText.from_pretrained(plain), "awq")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5_moe"])
def test_qwens_vision_models_are_read_under_their_published_names(tmp_path, family):
    source, layers = Path(vision_model(family).folder), r"(?!.*visual).*(_proj|_qkv|_z)\.weight"
    packed, plain = quantizing.rewrite(source, tmp_path, *quantizing.block_fp8(), layers)
    example = "language_model.layers.0.mlp.experts.3.up_proj" if "moe" in family else "model.layers.0.mlp.up_proj"
    assert any(name.endswith(f"{example}.weight_scale_inv") for name in load_file(packed / "model.safetensors"))
    assert_same_model(tiny.load(packed), transformers.AutoModelForImageTextToText.from_pretrained(plain), "fp8")


def test_experts_may_be_stored_together(tmp_path):
    reference = tiny.build(tiny.FAMILIES["qwen3_moe"][0], tiny.FAMILIES["qwen3_moe"][1] | {"moe_intermediate_size": 96})
    reference.save_pretrained(tmp_path / "source", save_original_format=False)
    packed, plain = quantizing.rewrite(tmp_path / "source", tmp_path, *quantizing.block_fp8(), STACKS)
    reference = transformers.AutoModelForCausalLM.from_pretrained(plain)
    assert_same_model(tiny.load(packed), reference, "fp8")
    tensors = load_file(packed / "model.safetensors")  # Qwen3-VL has them the other way round.
    turned = {name: own.mT.contiguous() if own.ndim == 3 else own for name, own in tensors.items()}
    save_file(turned, packed / "model.safetensors")
    assert_same_model(tiny.load(packed), reference, "fp8")


@pytest.mark.parametrize(
    ("family", "name", "layers"), [("qwen2_moe", "gptq-act-order", quantizing.LAYERS), ("gpt_oss", "mxfp4", STACKS)]
)
def test_steps_are_invariant_when_asked_and_fit_a_graph(quantized, family, name, layers):
    folder, reference = quantized(family, name, layers)
    model = tiny.load(folder, deterministic=True)
    mixed = Driver(model).run(pad_to=80, execute=Graph(model) if ON_GPU else None)
    assert typical_error(mixed, reference_logits(reference)) < NEAR
    assert_close(Driver(model, SEQUENCES[2:]).run([(1,)] * len(SEQUENCES[2])), mixed[2:], tolerance=0)


def test_adapters_work_on_packed_weights(quantized, tmp_path):
    folder, reference = quantized("llama", "awq")
    adapted = tiny.save_peft_adapter(reference, tmp_path, r=4, target_modules=["k_proj", "o_proj", "down_proj"])
    found = Driver(tiny.load(folder, lora_paths={"a": str(tmp_path)}), adapters=[0, -1, 0]).run()
    with_it, without = reference_logits(adapted), reference_logits(reference)
    assert typical_error(found[:1], with_it[:1]) < NEAR < typical_error(found[:1], without[:1])
    assert typical_error(found[1:2], without[1:2]) < NEAR


@pytest.mark.parametrize(
    ("family", "name", "layers"),
    [
        ("qwen2_moe", "awq", quantizing.LAYERS),
        ("llama", "fp8-short-last-block", quantizing.LAYERS),
        ("qwen3_moe", "gptq", r".*experts\.[012]\..*weight"),
        ("gpt_oss", "mxfp4", STACKS),
    ],
)
def test_shards_add_up(quantized, family, name, layers, tmp_path):
    folder, reference = quantized(family, name, layers)
    for found in run_on_two_ranks(ModelOptions(str(folder), tp_size=2), tmp_path):
        assert typical_error(found, reference_logits(reference, SEQUENCES[2:])) < NEAR


def test_act_order_cannot_be_sharded(quantized):
    with pytest.raises(ModelError, match=r"--tp-size must be 1.*act-order"):
        tiny.load(quantized("llama", "gptq-act-order")[0], tp_size=2, device="cpu")


def test_a_cpu_keeps_4_bits_and_says_what_it_widens(quantized, caplog):
    tiny.load(quantized("llama", "awq")[0], device="cpu")
    assert "widened" not in caplog.text
    tiny.load(quantized("llama", "fp8-blocks")[0], device="cpu")
    assert "cpu has no kernel for these FP8 weights, so they were widened to 16 bits and take 0.2 MiB" in caplog.text


@pytest.mark.parametrize(("name", "rounding"), [("fp8-blocks", "fp8"), ("FP8_DYNAMIC", "fp8"), ("gptq", "int8")])
def test_the_flag_chooses_how_a_cpu_computes(quantized, name, rounding, caplog):
    folder, reference = quantized("llama", name)
    found = Driver(tiny.load(folder, device="cpu", quantization=rounding)).run()
    assert 0.01 < typical_error(found, reference_logits(reference)) < FP8_NEAR
    assert "widened" not in caplog.text


def test_tuning_and_embedding_get_widened_weights(quantized, caplog):
    folder, reference = quantized("qwen3_moe", "awq")
    module = Checkpoint(ModelOptions(str(folder)), torch.device("cpu")).load()
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert "Only generation keeps AWQ weights packed" in caplog.text
    assert tiny.load(folder, is_embedding=True).embed([[3, 4]]).isfinite().all()


@pytest.mark.parametrize(("family", "name"), [("qwen3_moe", "awq"), ("llama", "fp8-blocks"), ("gpt_oss", "mxfp4")])
def test_dummy_weights_are_made_packed(saved, tmp_path, family, name):
    config = transformers.AutoConfig.from_pretrained(saved(family)[0], **SIZES)
    config.quantization_config = FORMATS[name]()[0]
    config.save_pretrained(tmp_path)
    module, unread = Checkpoint(ModelOptions(str(tmp_path), load_format="dummy"), torch.device("cpu")).load_packed(
        as_stored=False
    )
    packed = [
        own for name, own in module.named_parameters() if "up_proj" in name and own.ndim > 1 and "bias" not in name
    ]
    assert packed and all(own in unread and own.untyped_storage().nbytes() == 4 for own in packed)
    first, again, other = (
        torch.cat(Driver(tiny.load(tmp_path, load_format="dummy", random_seed=seed)).run()) for seed in (1, 1, 2)
    )
    assert first.isfinite().all() and first.std() > 0.1 and torch.equal(first, again) and not torch.equal(first, other)


def weights(**settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | settings}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "modelopt"}, "the method 'modelopt'"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the gemv layout"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 in e5m2"),
        (weights(type="float") | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (weights(num_bits=3), "3-bit int"),
        (weights() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        (weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_an_unknown_format_is_refused_by_name_from_its_config(tmp_path, config, name):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    quantizing.set_config(tmp_path, quantization_config=config)
    with pytest.raises(ModelError, match=f"cannot be served: its weights are quantized with .*{name}.*AWQ, GPTQ"):
        tiny.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("awq", "qzeros", None, r"up_proj\.qzeros is missing"),
        ("awq", "scales", lambda scales: scales[:1].repeat(3, 1), r"up_proj\.weight cannot be read: scales of shape"),
        ("gptq", "g_idx", lambda groups: groups.index_fill(0, torch.tensor(0), 1), "groups of unequal sizes"),
        ("fp8-blocks", "weight_scale_inv", None, r"up_proj\.weight is of type torch\.float8_e4m3fn and has no scales"),
        ("fp8-blocks", "weight", lambda weight: weight.to(torch.float8_e5m2), "not supported: torch.float8_e5m2"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_never_misread(quantized, tmp_path, name, ending, change, cause):
    folder = quantized("llama", name)[0]
    tensors, key = load_file(folder / "model.safetensors"), f"model.layers.1.mlp.up_proj.{ending}"
    tensor = tensors.pop(key)
    save_file(tensors | ({key: change(tensor)} if change else {}), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(ModelError, match=cause):
        tiny.load(tmp_path)


def test_a_cut_file_is_named(quantized, tmp_path):
    folder = quantized("llama", "awq")[0]
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    (tmp_path / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-5000])
    with pytest.raises(ModelError, match=r"model\.safetensors is cut short.*Fetch it again"):
        tiny.load(tmp_path)


def test_scales_that_the_config_does_not_mention_are_not_dropped(saved, tmp_path):
    packed, _ = quantizing.rewrite(saved("llama")[0], tmp_path, None, quantizing.block_fp8()[1])
    with pytest.raises(ModelError, match=r"weight_scale_inv shows quantized weights"):
        tiny.load(packed)


def test_awqs_scales_on_an_activation_are_not_dropped(quantized, tmp_path):
    folder = quantized("llama", "awq")[0]
    tensors = load_file(folder / "model.safetensors") | {"model.layers.0.mlp.act.scales": torch.full((192,), 2.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(ModelError, match=r"act\.scales.*not supported.*GPTQ"):
        tiny.load(tmp_path)
