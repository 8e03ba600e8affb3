"""Which architectures can run, and why the others cannot."""

import logging
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from structgen.models.errors import ModelError
from structgen.models.experts import has_plain_experts
from structgen.models.options import ModelOptions
from structgen_kernels.linear_fp8 import has_fp8_products
from structgen_kernels.linear_int8 import has_int8_products

logger = logging.getLogger(__name__)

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

_FP8_GPU = "a GPU of compute capability 8.9 or more, such as an L4, an RTX 4090 or an H100"
_PAGED_LAYER_TYPES = frozenset({"attention", "full_attention", "sliding_attention"})
_RECURRENT_LAYER_TYPES = frozenset({"conv", "hybrid", "linear_attention", "mamba"})


def refusal(config: Any, reason: str) -> ModelError:
    return ModelError(f"The {config.model_type} model {config.name_or_path!r} cannot be served: {reason}.")


def check_config(config: Any, *, generates: bool) -> None:
    """Refuse what the config alone shows to be out of reach, before any weight is fetched."""
    text = config.get_text_config()
    if getattr(config, "quantization_config", None):
        raise refusal(config, "its weights are quantized; use the unquantized checkpoint")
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


def check_quantization(options: ModelOptions, skeleton: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a --quantization or --kv-cache-dtype that this model or device cannot have."""
    name = options.quantization
    if name == "fp8" and not has_fp8_products(device):
        raise ModelError(f"--quantization fp8 needs {_FP8_GPU}. Leave it out.")
    if options.kv_cache_dtype == "fp8_e4m3" and not has_fp8_products(device):
        raise ModelError(f"--kv-cache-dtype fp8_e4m3 needs {_FP8_GPU}. Use fp8_e5m2.")
    if name is None:
        return
    if name not in ("fp8", "int8"):
        raise ModelError(f"--quantization must be fp8 or int8, got {name!r}.")
    if name == "int8":
        _check_int8(dtype, device)
    elif device.type == "cpu":
        logger.warning("On a CPU, --quantization fp8 only shows what its rounding does. For speed, use int8.")
    if not all(has_plain_experts(module.experts) for module in skeleton.modules() if hasattr(module, "experts")):
        raise ModelError(
            f"--quantization {name} cannot be used with {skeleton.config.model_type}: it does not cover this "
            "family's experts, which hold most of the weights."
        )


def _check_int8(dtype: torch.dtype, device: torch.device) -> None:
    if device.type != "cpu":
        raise ModelError(f"--quantization int8 runs on a CPU, and the device is {device}. Use fp8, or --device cpu.")
    if not has_int8_products():
        raise ModelError("--quantization int8 needs an x86 processor with AVX2, and a PyTorch with oneDNN.")
    if dtype != torch.float32:
        raise ModelError("--quantization int8 computes in float32 between its products. Leave --dtype out.")
