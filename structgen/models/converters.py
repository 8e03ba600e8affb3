"""The built-in converters: Baichuan as Llama, and ChatGLM as GLM."""

from typing import Any

from torch import Tensor, nn
from transformers import GlmConfig, LlamaConfig

from structgen.models.registry import Converter

Json = dict[str, Any]
Tensors = dict[str, Tensor]

_BAICHUAN_13B_WIDTH = 5120  # The 13B models use ALiBi, which their configs do not state.
_BAICHUAN2_VOCABULARY = 125696  # Marks Baichuan 2, which normalises the rows of its output head.
_CHATGLM_NAMES = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.encoder": "model",
    "transformer.output_layer": "lm_head",
    "self_attention.dense": "self_attn.o_proj",
    "self_attention": "self_attn",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}
_CHATGLM_FIXED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "quantization_bit": 0,
    "quantization_config": None,
    "pre_seq_len": None,
}


def _shared_settings(raw: Json) -> Json:
    return {
        "hidden_size": raw["hidden_size"],
        "num_attention_heads": raw["num_attention_heads"],
        "tie_word_embeddings": False,
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
        **{name: raw.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }


def _baichuan_config(raw: Json) -> Any:
    if raw.get("quantization_config"):
        raise ValueError("its weights are quantized; use the unquantized checkpoint")
    return LlamaConfig(
        **_shared_settings(raw),
        **{name: raw[name] for name in ("vocab_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps")},
        max_position_embeddings=raw.get("max_position_embeddings") or raw.get("model_max_length", 4096),
        alibi_replaces_rope=raw["hidden_size"] == _BAICHUAN_13B_WIDTH or "max_position_embeddings" not in raw,
    )


def _baichuan_weights(raw: Json, tensors: Tensors) -> Tensors:
    converted = _split_qkv(tensors, "W_pack", [raw["hidden_size"]] * 3)
    if raw["vocab_size"] == _BAICHUAN2_VOCABULARY:
        converted["lm_head.weight"] = nn.functional.normalize(converted["lm_head.weight"].float())
    return converted


def _chatglm_config(raw: Json) -> Any:
    if "padded_vocab_size" not in raw or "vision_config" in raw:
        raise ValueError("only the text models of ChatGLM2, ChatGLM3 and GLM-4 are supported")
    for name, value in _CHATGLM_FIXED.items():
        if raw.get(name, value) != value:
            raise ValueError(f"{name} must be {value} in a ChatGLM checkpoint")
    return GlmConfig(
        **_shared_settings(raw),
        vocab_size=raw["padded_vocab_size"],
        intermediate_size=raw["ffn_hidden_size"],
        num_hidden_layers=raw["num_layers"],
        num_key_value_heads=_chatglm_kv_heads(raw),
        head_dim=raw["kv_channels"],
        rms_norm_eps=raw["layernorm_epsilon"],
        attention_bias=raw.get("add_qkv_bias", False),
        max_position_embeddings=raw["seq_length"],
        rope_parameters=_chatglm_rope(raw),
    )


def _chatglm_kv_heads(raw: Json) -> int:
    if not raw.get("multi_query_attention"):
        raise ValueError("multi_query_attention must be True in a ChatGLM checkpoint")
    return raw["multi_query_group_num"]


def _chatglm_rope(raw: Json) -> Json:
    ratio = float(raw.get("rope_ratio", 1))
    if "chatglm2" in raw.get("_name_or_path", "").lower() and ratio != 1:  # ChatGLM2-32K divides positions by it.
        return {"rope_type": "linear", "factor": ratio, "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    return {"rope_type": "default", "rope_theta": 10000.0 * ratio, "partial_rotary_factor": 0.5}


def _chatglm_weights(raw: Json, tensors: Tensors) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in _CHATGLM_NAMES.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    query, kv = (heads * raw["kv_channels"] for heads in (raw["num_attention_heads"], _chatglm_kv_heads(raw)))
    return _split_qkv(renamed, "query_key_value", [query, kv, kv])


def _split_qkv(tensors: Tensors, packed: str, sizes: list[int]) -> Tensors:
    """Split each packed projection in three, and drop the stored RoPE frequencies."""
    split = {}
    for name, tensor in tensors.items():
        if packed in name:
            for part, rows in zip(("q_proj", "k_proj", "v_proj"), tensor.split(sizes), strict=True):
                split[name.replace(packed, part)] = rows
        elif not name.endswith("inv_freq"):
            split[name] = tensor
    return split


BUILT_IN = {
    "baichuan": Converter(_baichuan_config, _baichuan_weights),
    "chatglm": Converter(_chatglm_config, _chatglm_weights),
}
