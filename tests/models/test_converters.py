"""Foreign checkpoints against plain statements of their architectures, which share no code with the loader."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import LlamaConfig
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from structgen.models import Converter, ModelError, converters, register_converter, registry
from structgen.models.positions import alibi_slopes
from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits

HEADS, DIM, INNER = 6, 16, 40
WIDTH = HEADS * DIM
BAICHUAN = {
    "model_type": "baichuan",
    "vocab_size": tiny.VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-6,
    "model_max_length": 64,
    "eos_token_id": 2,
    "auto_map": {"AutoConfig": "configuration_baichuan.BaichuanConfig"},
}
CHATGLM = {
    "model_type": "chatglm",
    "padded_vocab_size": tiny.VOCAB,
    "hidden_size": WIDTH,
    "ffn_hidden_size": INNER,
    "num_attention_heads": HEADS,
    "kv_channels": DIM,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "num_layers": 1,
    "layernorm_epsilon": 1e-6,
    "seq_length": 64,
    "rope_ratio": 5,
    "torch_dtype": "float16",
}


def write(folder, config, shapes):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) / 8 + (len(shape) == 1) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return list(tensors.values())


def norm(x, weight):
    return F.rms_norm(x, (WIDTH,), weight, 1e-6)


def turn(x, first, second, base):
    """Rotate the pairs (x[first], x[second]) of [heads, length, DIM] by position."""
    pairs = torch.complex(x[..., first], x[..., second])
    angles = torch.arange(x.shape[1])[:, None] * base ** -(torch.arange(pairs.shape[-1]) / pairs.shape[-1])
    pairs, x = pairs * torch.exp(1j * angles), x.clone()
    x[..., first], x[..., second] = pairs.real, pairs.imag
    return x


def attend(q, k, v, bias=0.0):
    mask = torch.full((q.shape[1],) * 2, -math.inf).triu(1) + bias
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1).flatten(1)


def bloom_slopes(heads):
    return build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]


@pytest.mark.parametrize(("alibi", "second_generation"), [(False, False), (True, False), (True, True)])
def test_baichuan(tmp_path, monkeypatch, alibi, second_generation):
    if second_generation:
        monkeypatch.setattr(converters, "_BAICHUAN2_VOCABULARY", tiny.VOCAB)
    shapes = {
        "model.embed_tokens.weight": (tiny.VOCAB, WIDTH),
        "model.layers.0.input_layernorm.weight": (WIDTH,),
        "model.layers.0.self_attn.W_pack.weight": (3 * WIDTH, WIDTH),
        "model.layers.0.self_attn.o_proj.weight": (WIDTH, WIDTH),
        "model.layers.0.post_attention_layernorm.weight": (WIDTH,),
        "model.layers.0.mlp.gate_proj.weight": (INNER, WIDTH),
        "model.layers.0.mlp.up_proj.weight": (INNER, WIDTH),
        "model.layers.0.mlp.down_proj.weight": (WIDTH, INNER),
        "model.norm.weight": (WIDTH,),
        "lm_head.weight": (tiny.VOCAB, WIDTH),
    }
    config = BAICHUAN if alibi else BAICHUAN | {"max_position_embeddings": 64}
    embed, norm1, pack, out, norm2, gate, up, down, norm3, head = write(tmp_path, config, shapes)

    def logits(ids):
        x = embed[ids]
        q, k, v = (norm(x, norm1) @ pack.T).view(len(ids), 3, HEADS, DIM).permute(1, 2, 0, 3)
        if alibi:
            x = x + attend(q, k, v, bloom_slopes(HEADS)[:, None, None] * torch.arange(len(ids))) @ out.T
        else:
            x = x + attend(*(turn(part, slice(DIM // 2), slice(DIM // 2, DIM), 1e4) for part in (q, k)), v) @ out.T
        x = x + (F.silu(norm(x, norm2) @ gate.T) * (norm(x, norm2) @ up.T)) @ down.T
        return norm(x, norm3) @ (F.normalize(head) if second_generation else head).T

    model = tiny.load(tmp_path)
    assert (model.context_length, model.eos_token_ids) == (64, (2,))
    assert_close(Driver(model).run(), list(map(logits, SEQUENCES)))


@pytest.mark.parametrize("heads", [1, 8, 12, 40])
def test_alibi_slopes_equal_blooms(heads):
    assert_close(alibi_slopes(heads), bloom_slopes(heads), tolerance=1e-6)


def test_chatglm(tmp_path):
    block = "transformer.encoder.layers.0"
    shapes = {
        "transformer.embedding.word_embeddings.weight": (tiny.VOCAB, WIDTH),
        f"{block}.input_layernorm.weight": (WIDTH,),
        f"{block}.self_attention.query_key_value.weight": (WIDTH + 4 * DIM, WIDTH),
        f"{block}.self_attention.query_key_value.bias": (WIDTH + 4 * DIM,),
        f"{block}.self_attention.dense.weight": (WIDTH, WIDTH),
        f"{block}.post_attention_layernorm.weight": (WIDTH,),
        f"{block}.mlp.dense_h_to_4h.weight": (2 * INNER, WIDTH),
        f"{block}.mlp.dense_4h_to_h.weight": (WIDTH, INNER),
        "transformer.encoder.final_layernorm.weight": (WIDTH,),
        "transformer.output_layer.weight": (tiny.VOCAB, WIDTH),
        "transformer.rotary_pos_emb.inv_freq": (DIM // 4,),
    }
    embed, norm1, qkv, bias, out, norm2, widen, narrow, norm3, head, _ = write(tmp_path, CHATGLM, shapes)

    def logits(ids):
        x = embed[ids]
        q, k, v = F.linear(norm(x, norm1), qkv, bias).view(len(ids), -1, DIM).transpose(0, 1).split([HEADS, 2, 2])
        x = x + attend(*(turn(part, slice(0, DIM // 2, 2), slice(1, DIM // 2, 2), 5e4) for part in (q, k)), v) @ out.T
        gate, up = (norm(x, norm2) @ widen.T).chunk(2, -1)
        return norm(x + (F.silu(gate) * up) @ narrow.T, norm3) @ head.T

    assert_close(Driver(tiny.load(tmp_path)).run(), list(map(logits, SEQUENCES)))


def test_a_chatglm_variant_that_glm_cannot_express_is_refused(tmp_path):
    write(tmp_path, CHATGLM | {"rmsnorm": False}, {})
    with pytest.raises(ModelError, match="rmsnorm must be True"):
        tiny.load(tmp_path)


def test_a_user_registers_a_family_stored_in_pytorch_shards(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    reference = saved("llama")[1]
    files = {name.upper(): f"part{index % 2}.bin" for index, name in enumerate(reference.state_dict())}
    for file in set(files.values()):
        torch.save(
            {n.upper(): t for n, t in reference.state_dict().items() if files[n.upper()] == file}, tmp_path / file
        )
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "shouting", "llama": tiny.FAMILIES["llama"][1]}))
    with pytest.raises(ModelError, match="shouting"):
        tiny.load(tmp_path)
    register_converter(
        "shouting",
        Converter(
            config=lambda raw: LlamaConfig(**raw["llama"]),
            weights=lambda raw, tensors: {name.lower(): tensor for name, tensor in tensors.items()},
        ),
    )
    assert_close(Driver(tiny.load(tmp_path)).run(), reference_logits(reference))


def test_an_installed_package_declares_a_converter(tmp_path, monkeypatch):
    metadata = tmp_path / "plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[structgen.converters]\nmine = converter_plugin:converter\n")
    (tmp_path / "converter_plugin.py").write_text("import structgen.models as m\nconverter = m.Converter(len, max)")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.find_converter("mine") == Converter(len, max)
