"""GGUF files, written with the gguf package. benchmarks/engine/gguf_families.py tries llama.cpp's own converter."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from structgen.models import ModelError, devices
from structgen.models.gguf import files
from structgen.models.gguf.blocks import layout_of, read_blocks
from structgen.models.hub import described_in, read_json
from structgen.models.tokenizer import load_tokenizer
from tests.models import tiny
from tests.models.driver import Driver, reference_logits, typical_error

TYPES = gguf.GGMLQuantizationType
SETTINGS = {
    "context_length": 128,
    "embedding_length": 64,
    "block_count": 2,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.dimension_count": 16,
    "rope.freq_base": 1e4,
}
DELTA = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 4}
DELTA |= {"ssm.inner_size": 128, "full_attention_interval": 2, "rope.dimension_sections": [4, 2, 2, 0]}
ATTENTION = {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64), "attn_norm": (64,)}
HEAD_NORMS = {"attn_q_norm": (16,), "attn_k_norm": (16,)}
MLP = {"ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
LLAMA = ATTENTION | MLP | {"ffn_norm": (64,)}
EXPERTS = {f"{name}_exps": (4, *shape) for name, shape in MLP.items()} | {"ffn_gate_inp": (4, 64), "ffn_norm": (64,)}
RECURRENT = {"attn_qkv": (192, 64), "attn_gate": (128, 64), "ssm_beta": (4, 64), "ssm_alpha": (4, 64)}
RECURRENT |= {"ssm_conv1d": (192, 4), "ssm_norm": (32,), "ssm_out": (64, 128), "ssm_a": (4,), "ssm_dt": (4,)}
QWEN35 = MLP | {"attn_norm": (64,), "post_attention_norm": (64,)}
QWEN35_LAYERS = [QWEN35 | RECURRENT, QWEN35 | ATTENTION | HEAD_NORMS | {"attn_q": (128, 64)}]
MIXED = {
    "attn_q": "Q4_0",
    "attn_k": "Q4_0",
    "attn_v": "Q5_1",
    "ffn_down": "Q4_1",
    "ffn_gate_inp": "F32",
    "output": "F16",
}
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
WORDS = {"tokens": [*BYTES, "12", "ab", "<|im_end|>", "<|endoftext|>", "<think>", "[PAD261]"], "merges": ["1 2", "a b"]}
WORDS |= {"model": "gpt2", "pre": "qwen2", "token_type": [1] * 258 + [3, 3, 4, 5], "eos_token_id": 258}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))


def random_tensors(layers):
    generator, tensors = np.random.default_rng(0), {}
    shapes = {"token_embd": (262, 64), "output": (262, 64), "output_norm": (64,)}
    shapes |= {f"blk.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        values = generator.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        ending = {"ssm_a": "", "ssm_dt": ".bias"}.get(name.rpartition(".")[2], ".weight")
        tensors[name + ending] = values if ending else -values
    return tensors


def write(file, architecture="llama", tensors=None, settings=(), words=WORDS, **options):
    writer = gguf.GGUFWriter(file, architecture, **options)
    kinds = {} if architecture == "qwen35" else MIXED  # transformers reads few types of those.
    values = {f"{architecture}.{key}": value for key, value in (SETTINGS | dict(settings)).items()}
    values |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    values |= {"tokenizer.chat_template": "{{ messages[0].content }}<think>", "general.sampling.temp": 0.7}
    for key, value in values.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors or random_tensors([LLAMA] * 2)).items():
        kind = TYPES[kinds.get(name.split(".")[-2], "Q8_0") if values.ndim > 1 and values.shape[-1] > 4 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return file


def logits_of(path, **options):
    return Driver(tiny.load(path, **options)).run()


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "MXFP4", "Q3_K"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_blocks_mean_what_the_gguf_package_says(kind):
    count, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    data = np.random.default_rng(0).integers(0, 256, (64, 512 // count * size), np.uint8)
    expected, matrix = torch.from_numpy(gguf.dequantize(data, TYPES[kind])), read_blocks(kind, torch.from_numpy(data))
    assert matrix.kind == layout_of(kind).kind and (matrix.kind == "int4") == kind.startswith("Q4")
    # Random bytes make some scales overflow, or vanish, in the float16 that holds them.
    expected, found = (own.view(-1, count) for own in (expected, matrix.dense(torch.float32)))
    largest = expected.abs().amax(1)
    usual = (largest < 1e4) & (largest > 0.1)
    assert usual.sum() > 20 and ((found - expected).abs().amax(1) <= 2e-3 * largest)[usual].all()


@pytest.mark.parametrize(
    ("architecture", "layers", "settings"),
    [
        ("llama", [LLAMA] * 2, {}),
        ("qwen3", [LLAMA | HEAD_NORMS] * 2, {}),
        ("qwen35", QWEN35_LAYERS, DELTA),
    ],
)
def test_a_file_gives_the_logits_of_transformers_own_reading(tmp_path, architecture, layers, settings):
    file = write(tmp_path / "a.gguf", architecture, random_tensors(layers), settings)
    config = transformers.AutoConfig.from_pretrained(tmp_path, gguf_file=file.name, head_dim=16)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=file.name, config=config, dtype=torch.float32
    )
    assert typical_error(logits_of(file), reference_logits(reference)) < 0.02


def test_experts_are_those_of_a_plain_mlp_if_all_are_alike(tmp_path):
    plain, mixture = random_tensors([LLAMA] * 2), random_tensors([ATTENTION | EXPERTS] * 2)
    for name, values in plain.items():
        stacks = name.split(".")[-2] in MLP
        mixture[name.replace(".weight", "_exps.weight") if stacks else name] = (
            np.stack([values] * 4) if stacks else values
        )
    found = logits_of(write(tmp_path / "a.gguf", "llama", mixture, {"expert_count": 4, "expert_used_count": 2}))
    assert typical_error(found, logits_of(write(tmp_path / "b.gguf", "llama", plain))) < 0.1  # ffn_down's type differs.


def test_merged_tensors_and_several_parts_change_nothing(tmp_path):
    tensors = random_tensors(QWEN35_LAYERS)
    expected = logits_of(write(tmp_path / "a.gguf", "qwen35", tensors, DELTA))
    for merged, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        tensors[f"blk.0.{merged}.weight"] = np.concatenate([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    write(tmp_path / "b.gguf", "qwen35", tensors, DELTA, split_max_tensors=15)
    torch.testing.assert_close(logits_of(tmp_path / "b-00001-of-00002.gguf"), expected, rtol=0, atol=0)


def llama3_tensors():
    """With the divisors of the frequencies that transformers computes for Llama 3.2."""
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 8192
    config = transformers.LlamaConfig(head_dim=16, max_position_embeddings=2**17, rope_parameters=rope)
    scaled = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0].numpy()
    divisors = (1e4 ** -np.linspace(0, 1, 8, endpoint=False) / scaled).astype(np.float32)
    return random_tensors([LLAMA] * 2) | {"rope_freqs.weight": divisors}, rope


def test_ropes_scaling_is_kept(tmp_path):
    tensors, rope = llama3_tensors()
    assert read_json(str(write(tmp_path / "a.gguf", tensors=tensors)), "config.json")[
        "rope_parameters"
    ] == pytest.approx(rope)
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32}
    assert tiny.load(write(tmp_path / "b.gguf", settings=yarn)).config.rope_parameters["rope_type"] == "yarn"


def test_the_tokenizer_template_and_defaults_come_from_the_file(tmp_path):
    path = str(write(tmp_path / "a.gguf"))
    tokenizer = load_tokenizer(described_in(path))
    assert tokenizer.tokenize("ab12<think><|im_end|>") == ["ab", "1", "2", "<think>", "<|im_end|>"]
    assert tokenizer.decode(tokenizer.encode("é <think><|im_end|>"), skip_special_tokens=True) == "é <think>"
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi<think>"
    assert len(tokenizer) == 261 and tiny.load(path).eos_token_ids == (258, 259)
    assert read_json(path, "generation_config.json")["temperature"] == 0.7
    write(tmp_path / "a.gguf", words=WORDS | {"pre": "llama-bpe", "bos_token_id": 259})
    assert load_tokenizer(described_in(path)).encode("12") == [259, 256]


def test_sentencepiece_merges_follow_the_scores(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "▁a", "ab"]
    words = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6] + [1] * 5, "bos_token_id": 1}
    path = str(write(tmp_path / "a.gguf", words=words | {"scores": [0.0] * 7 + [-2.0, -1.0]}))
    tokenizer = load_tokenizer(described_in(path))
    assert tokenizer.encode("ab a!") == [1, 4, 8, 7, 3] and tokenizer.decode([4, 8, 7, 3]) == "ab a!"


def test_an_unknown_tokenizer_is_not_guessed(tmp_path, caplog):
    with pytest.raises(ModelError, match="tokenizer"):
        load_tokenizer(described_in(str(write(tmp_path / "a.gguf", words=WORDS | {"pre": "novel"}))))
    assert "'novel'" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba' are not supported, only those of gemma3"),
        ({"architecture": "clip"}, "mmproj"),
        ({"tensors": random_tensors([LLAMA | HEAD_NORMS] * 2)}, "no place for, such as blk.0.attn_q_norm.weight"),
        ({"tensors": random_tensors([LLAMA])}, "tensors are missing, among them model.layers.1"),
        ({"tensors": random_tensors([LLAMA] * 2) | {"rope_freqs.weight": np.arange(1, 9, dtype="f")}}, "RoPE"),
    ],
)
def test_what_cannot_be_read_right_is_refused(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        tiny.load(write(tmp_path / "a.gguf", **changes))


def test_a_missing_or_cut_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"there is no file .*a\.gguf"):
        tiny.load(tmp_path / "a.gguf")
    (tmp_path / "b.gguf").write_bytes(write(tmp_path / "a.gguf").read_bytes()[:-5000])
    with pytest.raises(ModelError, match=r"b\.gguf.*cut short"):
        tiny.load(tmp_path / "b.gguf")


@pytest.fixture
def hub_file(tmp_path, monkeypatch):
    """A stand-in for the Hub with one file, and how many bytes of it each request got."""
    content, sent = write(tmp_path / "a.gguf", tensors=llama3_tensors()[0]).read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self, status=200, size=None):
            self.send_response(status)
            for name, value in {"Content-Length": size or len(content), "ETag": "1", "X-Repo-Commit": "c" * 40}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            if "/resolve/" not in self.path:  # The client asks for other things too.
                return self.send_error(404)
            span = self.headers["Range"]
            first, last = map(int, span.removeprefix("bytes=").split("-")) if span else (0, len(content) - 1)
            sent.append(last + 1 - first)
            self.do_HEAD(206 if span else 200, sent[-1])
            self.wfile.write(content[first : last + 1])

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(files, "_HEADER_BYTES", 8192)
        yield "some/repo:folder/a.gguf", sent
        server.shutdown()


def test_a_file_on_the_hub_is_judged_by_its_header_and_fetched_once(hub_file, tmp_path, monkeypatch):
    path, sent = hub_file
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Too little memory"):
        patch.setattr(devices, "free_bytes", lambda device: 1000)
        tiny.load(path)
    assert sent == [8192, 32]
    for _ in range(2):
        torch.testing.assert_close(logits_of(path), logits_of(tmp_path / "a.gguf"), rtol=0, atol=0)
    assert sent[2:] == [(tmp_path / "a.gguf").stat().st_size]
    assert json.dumps(read_json(path, "config.json")) == json.dumps(read_json(str(tmp_path / "a.gguf"), "config.json"))
