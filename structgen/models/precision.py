"""Which number formats a model and its device can have."""

import logging
from typing import Any

import torch

from structgen.models.errors import ModelError
from structgen.models.experts import has_plain_experts
from structgen.models.options import ModelOptions
from structgen.models.support import refusal
from structgen_kernels.linear_fp8 import has_fp8_products
from structgen_kernels.linear_int8 import has_int8_products

logger = logging.getLogger(__name__)

_FP8_GPU = "a GPU of compute capability 8.9 or more, such as an L4, an RTX 4090 or an H100"


def check_stored_format(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise refusal(config, "its weights are quantized; use the unquantized checkpoint")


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
