import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from structgen.models import ModelError
from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, Graph, assert_close, reference_logits, typical_error

ADAPTERS = [1, -1, 0]  # Of the three sequences.
TARGETS = {
    "llama": ["k_proj", "up_proj"],
    "phi3": ["qkv_proj"],
    "gemma2": ["q_proj", "down_proj"],
    "gpt2": ["c_attn"],
    "mixtral": ["q_proj"],
}


@pytest.mark.parametrize("family", TARGETS)
def test_two_adapters_and_none_in_one_batch_equal_peft(saved, family, tmp_path):
    folder, reference = saved(family)
    some = TARGETS[family]
    first = tiny.save_peft_adapter(reference, tmp_path / "a", r=3, target_modules=some, use_rslora=True)
    second = tiny.save_peft_adapter(
        reference,
        tmp_path / "b",
        r=4,
        target_modules=["q_proj", "o_proj"] if family == "mixtral" else "all-linear",
        rank_pattern={some[0]: 2},
        alpha_pattern={some[-1]: 3},
    )
    model = tiny.load(folder, lora_paths={"a": str(tmp_path / "a"), "b": str(tmp_path / "b")})
    expected = [reference_logits(own)[i] for i, own in enumerate((second, reference, first))]
    assert model.adapter_names == ("a", "b")
    assert_close(Driver(model, adapters=ADAPTERS).run(), expected)
    assert typical_error(expected[:1], reference_logits(reference)[:1]) > 0.1
    assert_close(Driver(model).run(), reference_logits(reference))


def write_adapter(folder, tensors=None, **config):
    """An adapter in PEFT's format, made without PEFT."""
    generator = torch.Generator().manual_seed(len(folder.name))
    shapes = tensors or {
        "model.layers.0.self_attn.q_proj.lora_A.weight": (4, 64),
        "model.layers.0.self_attn.q_proj.lora_B.weight": (64, 4),
        "model.layers.1.mlp.down_proj.lora_A.weight": (3, 88),
        "model.layers.1.mlp.down_proj.lora_B.weight": (64, 3),
    }
    folder.mkdir()
    weights = {
        f"base_model.model.{name}": torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config))
    return str(folder)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_adapters_are_batch_invariant_and_replay_in_a_cuda_graph(saved, family, tmp_path):
    paths = {name: write_adapter(tmp_path / name) for name in ("a", "bb")}
    model = tiny.load(saved(family)[0], lora_paths=paths, deterministic=True, dtype="bfloat16")
    assert model.graph_safe
    execute = Graph(model) if tiny.DEVICE == "cuda" else None
    mixed = Driver(model, adapters=ADAPTERS).run(pad_to=32, execute=execute)
    for sequence, adapter, found in zip(SEQUENCES, ADAPTERS, mixed, strict=True):
        assert_close(Driver(model, [sequence], [adapter]).run([(len(sequence),)]), [found], tolerance=0)
    assert [torch.equal(*pair) for pair in zip(mixed, Driver(model).run(), strict=True)] == [False, True, False]


def test_an_adapter_follows_a_layer_that_is_wrapped(saved, tmp_path):
    def wrap(module):
        mlp = module.model.layers[1].mlp
        mlp.down_proj = torch.nn.Sequential(mlp.down_proj)

    model = tiny.load(saved("llama")[0], lora_paths={"a": write_adapter(tmp_path / "a")})
    before = Driver(model, adapters=[0, -1, 0]).run()
    model.apply(wrap)
    assert_close(Driver(model, adapters=[0, -1, 0]).run(), before)


def test_an_adapter_that_would_spoil_other_requests_is_refused(saved, tmp_path):
    file = Path(write_adapter(tmp_path / "a"), "adapter_model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"][0, 0] = torch.nan
    save_file(weights, file)
    with pytest.raises(ModelError, match=r"adapter 'mine'.*q_proj\.lora_B\.weight holds NaN"):
        tiny.load(saved("llama")[0], lora_paths={"mine": str(file.parent)})


def pair(target, down=(4, 64), up=(64, 4)):
    return {f"{target}.lora_A.weight": down, f"{target}.lora_B.weight": up}


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"peft_type": "IA3"}, "IA3 adapter"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base weights"),
        ({"tensors": {"lm_head.weight": (160, 64)}}, "lm_head.weight is not a low-rank update"),
        ({"tensors": pair("lm_head", up=(160, 4))}, "lm_head cannot be adapted"),
        ({"tensors": pair("model.layers.7.mlp.up_proj")}, "the model has no model.layers.7"),
        ({"tensors": pair("model.layers.0.mlp.up_proj")}, r"is \(88, 64\) in the model and \(64, 64\) in the adapter"),
        ({"tensors": {"model.layers.0.mlp.up_proj.lora_A.weight": (4, 64)}}, "lora_B.weight is missing"),
        ({"tensors": pair("model.layers.0.self_attn.q_proj", (9, 64), (64, 9))}, "rank 9, above --max-lora-rank 8"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(saved, tmp_path, adapter, cause):
    with pytest.raises(ModelError, match=f"adapter 'mine'.*{cause}"):
        tiny.load(saved("llama")[0], lora_paths={"mine": write_adapter(tmp_path / "a", **adapter)}, max_lora_rank=8)
