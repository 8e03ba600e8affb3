"""Which architectures can run, and why the others cannot."""

from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING

from structgen.models.errors import ModelError

# The tests compare these families' logits with transformers' own. Any other family is compared at start.
TESTED_FAMILIES = frozenset(
    {
        "cohere",
        "dbrx",
        "deepseek_v2",
        "deepseek_v3",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "glm",
        "glm4",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "lfm2",
        "lfm2_moe",
        "llama",
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_moe",
        "qwen3_next",
    }
)

_PAGED_LAYER_TYPES = frozenset({"attention", "full_attention", "sliding_attention"})
_RECURRENT_LAYER_TYPES = frozenset({"conv", "hybrid", "linear_attention", "mamba"})
_RECURRENT_FAMILIES = frozenset({"lfm2", "lfm2_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"})


def refusal(config: Any, reason: str) -> ModelError:
    return ModelError(f"The {config.model_type} model {config.name_or_path!r} cannot be served: {reason}.")


def check_config(config: Any, *, generates: bool) -> None:
    """Refuse what the config alone shows to be out of reach, before any weight is fetched."""
    text = config.get_text_config()
    if not generates:
        return
    crosses = getattr(text, "add_cross_attention", False) or getattr(text, "cross_attention_layers", None)
    if config.is_encoder_decoder or crosses:
        raise refusal(config, "it uses cross-attention, and only decoder-only models are supported")
    masked_lm = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if masked_lm or getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        raise refusal(config, "it is a bidirectional encoder; start it with --is-embedding")


def check_skeleton(model: Any) -> None:
    """Refuse what the modules show to be out of reach. A skeleton is the model built without its weights."""
    config = model.config
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ()) - _PAGED_LAYER_TYPES
    if text.model_type in _RECURRENT_FAMILIES and getattr(text, "hidden_act", "silu") == "silu":
        kinds -= _RECURRENT_LAYER_TYPES
    elif getattr(model, "_is_stateful", False) or kinds & _RECURRENT_LAYER_TYPES:
        served = "only those of Qwen3.5, Qwen3-Next and LFM2 are served"
        raise refusal(config, f"it has state-space or recurrent layers, and {served}")
    if kinds:
        raise refusal(config, f"it has {' and '.join(sorted(kinds))} layers, which a paged KV pool cannot serve")
    if not model._can_set_attn_implementation():
        raise refusal(config, "its attention does not go through transformers' AttentionInterface")
