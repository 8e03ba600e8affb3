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
        "glm",
        "glm4",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
    }
)

_PAGED_LAYER_TYPES = frozenset({"attention", "full_attention", "sliding_attention"})
_RECURRENT_LAYER_TYPES = frozenset({"conv", "hybrid", "linear_attention", "mamba"})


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
    if masked_lm or getattr(text, "use_bidirectional_attention", False) is True:
        raise refusal(config, "it is a bidirectional encoder; start it with --is-embedding")


def check_skeleton(model: Any) -> None:
    """Refuse what the modules show to be out of reach. A skeleton is the model built without its weights."""
    config = model.config
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ()) - _PAGED_LAYER_TYPES
    if getattr(model, "_is_stateful", False) or kinds & _RECURRENT_LAYER_TYPES:
        raise refusal(config, "it has state-space or recurrent layers, whose state a paged KV pool cannot hold")
    if kinds:
        raise refusal(config, f"it has {' and '.join(sorted(kinds))} layers, which a paged KV pool cannot serve")
    if not model._can_set_attn_implementation():
        raise refusal(config, "its attention does not go through transformers' AttentionInterface")
