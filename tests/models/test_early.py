"""What is judged from a model's config and the machine, before any weight is fetched. These folders hold none."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from structgen.engine.config import EngineConfig
from structgen.engine.core.loop import _model_options
from structgen.models import ModelError, devices, memory
from structgen.models.checkpoint import Checkpoint
from structgen.models.options import ModelOptions
from structgen.models.quantized.assembly import layouts
from tests.models import quantizing, tiny
from tests.models.driver import Driver, assert_close, reference_logits

GIB = 2**30
GPU = torch.device("cuda")
LLAMA_8B = {"vocab_size": 128_256, "intermediate_size": 14336, "num_key_value_heads": 8, "dtype": "bfloat16"}
AWQ = quantizing.awq(128)[0]
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11080). Please update your GPU driver"


def folder_of(tmp_path, model_type="llama", quantization=None, **settings):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    quantizing.set_config(tmp_path, quantization_config=quantization)
    return str(tmp_path)


@pytest.fixture
def gpu(monkeypatch):
    """Sets how many GiB are free on a pretended GPU, which has every kernel."""
    monkeypatch.setattr(memory, "has_products", lambda kind, device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return lambda free: monkeypatch.setattr(devices, "free_bytes", lambda device: int(free * GIB))


def load_on_gpu(folder, **options):
    Checkpoint(ModelOptions(folder, **options), GPU).load_packed(as_stored=False)


@pytest.mark.parametrize(
    ("quantization", "options", "weights", "ways_out"),
    [
        (
            None,
            {},
            15.0,
            r"a smaller model or an AWQ or GPTQ checkpoint of it \(about 5\.4 GiB\) or --quantization fp8",
        ),
        (None, {"quantization": "fp8"}, 8.5, r"a smaller model or an AWQ"),
        (quantizing.block_fp8(128)[0], {}, 8.7, r"a smaller model or an AWQ"),
        (AWQ, {}, 5.4, r"a smaller model(\.| or more GPUs)"),
        (AWQ | {"modules_to_not_convert": ["model.layers.*.self_attn", "mlp.gate"]}, {}, 7.2, "a smaller model"),
    ],
)
def test_weights_count_as_they_will_be_held_beside_a_least_pool(
    tmp_path, gpu, quantization, options, weights, ways_out
):
    folder = folder_of(tmp_path, quantization=quantization, **LLAMA_8B)
    gpu(weights + 1)
    with pytest.raises(ModelError, match=rf"\({weights} GiB\) and a KV pool of 1024 tokens.*Use {ways_out}"):
        load_on_gpu(folder, **options)
    gpu(weights + 1.2)
    with pytest.raises(ModelError, match="Cannot load the weights"):
        load_on_gpu(folder, **options)


@pytest.mark.parametrize("setting", [{"max_total_tokens": 512}, {"mem_fraction_static": 0.98}])
def test_a_pool_that_the_settings_size_needs_no_room_to_spare(tmp_path, gpu, setting):
    folder = folder_of(tmp_path, **LLAMA_8B)
    checkpoint = Checkpoint(_model_options(EngineConfig(folder, **setting)), GPU)
    gpu(15.5)
    with pytest.raises(ModelError, match="Cannot load the weights"):
        checkpoint.load_packed(as_stored=False)
    gpu(14.5)
    with pytest.raises(ModelError, match=r"15\.0 GiB is needed"):
        checkpoint.load_packed(as_stored=False)


def test_weights_that_a_cpu_widens_count_as_wide(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 12 * GIB)
    folder = folder_of(tmp_path, quantization=quantizing.block_fp8(128)[0], **LLAMA_8B)
    with pytest.raises(ModelError, match=r"\(15\.9 GiB\).*--quantization int8"):
        tiny.load(folder, device="cpu")
    with pytest.raises(ModelError, match="weight files are missing"):
        tiny.load(folder, device="cpu", quantization="int8")


@pytest.mark.parametrize(
    "config",
    [
        quantizing.gptq()[0] | {"dynamic": {"-:.*attn.*": {}}},
        quantizing.block_fp8()[0] | {"modules_to_not_convert": ["self_attn", "mlp.gate"]},
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"a": {"targets": ["Linear"], "weights": {"num_bits": 4}}},
            "ignore": ["re:.*self_attn", "re:.*mlp.gate$"],
        },
    ],
)
def test_each_format_has_its_way_to_leave_layers_out(saved, tmp_path, config):
    folder = folder_of(tmp_path, "qwen3_moe", config, **tiny.FAMILIES["qwen3_moe"][1])
    checkpoint = Checkpoint(ModelOptions(folder), torch.device("cpu"))
    assert {name.removeprefix("model.layers.") for name in layouts(checkpoint.skeleton, checkpoint.scheme)} == {
        *(f"0.mlp.{part}_proj.weight" for part in ("gate", "up", "down")),
        *(f"1.mlp.experts.{part}_proj" for part in ("gate_up", "down")),
    }


def pretend_a_t4(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 5), "get_device_name": "Tesla T4"}
    for name, answer in (answers | {"set_device": None}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def test_an_old_gpu_is_refused(monkeypatch):
    pretend_a_t4(monkeypatch)
    with pytest.raises(ModelError, match=r"Tesla T4\) has compute capability 7\.5.*need 8\.0.*--device cpu"):
        tiny.load("any/model", device=None)


def test_embedding_needs_none_of_our_kernels_and_so_takes_an_old_gpu(monkeypatch, tmp_path):
    pretend_a_t4(monkeypatch)
    with pytest.raises(ModelError, match=r"no config\.json"):
        tiny.load(tmp_path, device=None, is_embedding=True)
    with pytest.raises(ModelError, match="compute capability"):
        tiny.load(tmp_path, device=None, is_embedding=True, deterministic=True)


@pytest.mark.parametrize("error", [OLD_DRIVER, "Found no NVIDIA driver on your system."])
def test_an_old_driver_is_named_and_a_missing_one_is_no_fault(monkeypatch, caplog, error):
    def start():
        raise RuntimeError(error)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    cause = "its driver is for CUDA 11.8, and this PyTorch needs CUDA 13.0. Update the NVIDIA driver"
    assert devices.use_device(None).type == "cpu" and (cause in caplog.text) == (error == OLD_DRIVER)
    with pytest.raises(ModelError, match=cause if error == OLD_DRIVER else "finds no NVIDIA GPU"):
        devices.use_device("cuda")


def test_the_type_may_stand_in_the_text_config_alone(tmp_path):
    folder = folder_of(tmp_path, "qwen3_vl", text_config={"dtype": "bfloat16", "num_hidden_layers": 1})
    quantizing.set_config(tmp_path, dtype=None)
    assert Checkpoint(ModelOptions(folder), GPU).dtype == torch.bfloat16


def test_a_quantized_checkpoint_that_names_no_type_computes_in_bfloat16(tmp_path):
    """As gpt-oss is published."""
    folder = folder_of(tmp_path, "gpt_oss", quantizing.mxfp4()[0], num_hidden_layers=2)
    assert Checkpoint(ModelOptions(folder), GPU).dtype == torch.bfloat16
    quantizing.set_config(tmp_path, quantization_config=None)
    assert Checkpoint(ModelOptions(folder), GPU).dtype == torch.float32


def test_a_tower_that_is_never_run_needs_no_package(tmp_path):
    if transformers.utils.is_timm_available():
        pytest.skip("timm is installed")
    text = tiny.GROUPED | {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
    text |= {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 16, "laurel_rank": 8}
    reference = tiny.build("gemma3n_text", text)
    folder_of(tmp_path, "gemma3n", text_config=text, eos_token_id=[2, 9])
    tensors = {f"model.language_model.{name}": own for name, own in reference.model.state_dict().items()}
    save_file(
        tensors | {"model.vision_tower.timm_model.conv_stem.weight": torch.ones(2)}, tmp_path / "model.safetensors"
    )
    model = tiny.load(tmp_path)
    assert_close(Driver(model).run(), reference_logits(reference))
    assert set(model.eos_token_ids) == {2, 9}
