"""From a GGUF file's metadata to transformers' config, for each architecture that we have compared with its source.

transformers has such a mapping too, but it drops settings that change the logits, such as RoPE's scaling.
"""

import math
from collections.abc import Callable

import numpy as np

from structgen.models.gguf.header import Header, Json, rope_of

_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_GEMMA3_27B_LAYERS = 62  # It alone scales its queries by the width for each head. No file says so.


def model_config(header: Header) -> Json:
    if header.architecture == "clip":
        raise ValueError("it holds only a vision encoder (mmproj). Name the model's own file.")
    if header.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"GGUF files of the architecture {header.architecture!r} are not supported, only those of "
            f"{', '.join(_ARCHITECTURES)}. Use the model's safetensors checkpoint."
        )
    if rotations := [key for key in header.values if "hadamard" in key]:
        raise ValueError(f"its weights are rotated ({rotations[0]}), which is not supported")
    if "token_embd.weight" not in header.tensors:
        raise ValueError("it holds no model's weights")
    shared = {
        "dtype": "bfloat16",
        "vocab_size": int(header.tensors["token_embd.weight"].shape[1]),
        "hidden_size": header("embedding_length"),
        "intermediate_size": header("feed_forward_length", 0),
        "num_hidden_layers": header.layers,
        "num_attention_heads": header("attention.head_count"),
        "num_key_value_heads": header("attention.head_count_kv", header("attention.head_count")),
        "head_dim": header.head_dim,
        "max_position_embeddings": header("context_length"),
        "rms_norm_eps": header("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": header.has("attn_q.bias"),
        "rope_parameters": rope_of(header),
    }
    return shared | _ARCHITECTURES[header.architecture](header)


def _experts(header: Header) -> Json:
    return {"num_experts": header("expert_count"), "num_experts_per_tok": header("expert_used_count")}


def _llama(header: Header) -> Json:
    """Also Mistral's and Mixtral's. Llama 3's RoPE is stored as the number that divides each frequency."""
    config: Json = {"model_type": "llama", "mlp_bias": header.has("ffn_up.bias")}
    if header("expert_count", 0):
        config |= {"model_type": "mixtral", "num_local_experts": header("expert_count"), **_experts(header)}
    if header.has("rope_freqs.weight"):
        divisors, rope = header.tensors["rope_freqs.weight"].data, rope_of(header)
        factor, (low, high, length) = float(divisors.max()), _LLAMA3_ROPE.values()
        turns = length / (2 * math.pi) * rope["rope_theta"] ** -np.linspace(0, 1, len(divisors), endpoint=False)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        if not np.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-3):
            raise ValueError("its RoPE frequencies are scaled, and not as Llama 3's are")
        config["rope_parameters"] = rope | _LLAMA3_ROPE | {"rope_type": "llama3", "factor": factor}
    return config


def _qwen3_moe(header: Header) -> Json:
    width = header("expert_feed_forward_length")
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, "moe_intermediate_size": width, **_experts(header)}


def _qwen3_5(header: Header) -> Json:
    attends = [f"blk.{layer}.attn_q.weight" in header.tensors for layer in range(header.layers)]
    sections = {"mrope_section": header("rope.dimension_sections")[:3], "mrope_interleaved": True}
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["full_attention" if own else "linear_attention" for own in attends],
        "linear_conv_kernel_dim": header("ssm.conv_kernel"),
        "linear_key_head_dim": header("ssm.state_size"),
        "linear_num_key_heads": header("ssm.group_count"),
        "linear_num_value_heads": header("ssm.time_step_rank"),
        "linear_value_head_dim": header("ssm.inner_size") // header("ssm.time_step_rank"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope_of(header) | sections,
    }


def _qwen3_5_moe(header: Header) -> Json:
    shared = {"shared_expert_intermediate_size": header("expert_shared_feed_forward_length")}
    return _qwen3_5(header) | _qwen3_moe(header) | shared | {"model_type": "qwen3_5_moe_text"}


def _gemma3(header: Header) -> Json:
    pattern = header("attention.sliding_window_pattern", 6 if header("attention.sliding_window", 0) else 1)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(header.layers)]
    local = {"rope_type": "default", "rope_theta": header("rope.freq_base_swa", 1e4)}
    wide = header("embedding_length") // header("attention.head_count")
    return {
        "model_type": "gemma3_text",
        "sliding_window": header("attention.sliding_window", 0) or header("context_length"),
        "layer_types": ["sliding_attention" if own else "full_attention" for own in slides],
        "rope_parameters": {"full_attention": rope_of(header), "sliding_attention": local},
        "final_logit_softcapping": header("final_logit_softcapping", None),
        "query_pre_attn_scalar": wide if header.layers == _GEMMA3_27B_LAYERS else header.head_dim,
    }


def _gemma4(header: Header) -> Json:
    """A setting that differs between layers is a list. The first layer slides, and the last does not."""
    config: Json = _gemma3(header) | {"model_type": "gemma4_text"}
    del config["query_pre_attn_scalar"]
    widths, heads = (np.atleast_1d(header(key)).tolist() for key in ("feed_forward_length", "attention.head_count_kv"))
    turning = float((header.tensors["rope_freqs.weight"].data == 1).mean())
    config["rope_parameters"]["full_attention"] |= {"rope_type": "proportional", "partial_rotary_factor": turning}
    table = header.tensors.get("per_layer_token_embd.weight") or header.tensors["token_embd.weight"]
    first_full = config["layer_types"].index("full_attention")
    if header("expert_count", 0):
        config |= {"enable_moe_block": True, "num_experts": header("expert_count")}
        config |= {
            "top_k_experts": header("expert_used_count"),
            "moe_intermediate_size": header("expert_feed_forward_length"),
        }
    return config | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": header("attention.key_length_swa"),
        "global_head_dim": header.head_dim,
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": header("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": header("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": int(table.shape[1]),
    }


def _gpt_oss(header: Header) -> Json:
    rope = rope_of(header)
    return {
        "model_type": "gpt_oss",
        "num_local_experts": header("expert_count"),
        "num_experts_per_tok": header("expert_used_count"),
        "sliding_window": header("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _phi3(header: Header) -> Json:
    original = header("rope.scaling.original_context_length", header("context_length"))
    window = header("attention.sliding_window", 0) or None
    return {"model_type": "phi3", "original_max_position_embeddings": original, "sliding_window": window}


def _lfm2(header: Header) -> Json:
    heads = header("attention.head_count_kv")  # For each layer, and 0 for a convolution.
    return {
        "model_type": "lfm2",
        "num_key_value_heads": max(heads),
        "layer_types": ["full_attention" if own else "conv" for own in heads],
        "norm_eps": header("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": header("shortconv.l_cache"),
        "conv_bias": header.has("shortconv.in_proj.bias"),
        "block_auto_adjust_ff_dim": False,
    }


_ARCHITECTURES: dict[str, Callable[[Header], Json]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda _: {"model_type": "qwen2"},
    "qwen3": lambda _: {"model_type": "qwen3"},
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
}
