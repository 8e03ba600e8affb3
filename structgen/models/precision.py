"""Which number formats a model and its device can have."""

import logging
from typing import Any

import torch

from structgen.models.errors import ModelError
from structgen.models.experts import has_stacked_experts
from structgen.models.options import ModelOptions
from structgen.models.quantized.composite import UNSHARDABLE
from structgen.models.quantized.methods import READABLE, take_scheme
from structgen.models.quantized.scheme import Scheme, UnknownFormat
from structgen.models.support import refusal
from structgen_kernels.linear_fp8 import has_fp8_products
from structgen_kernels.linear_int8 import has_int8_products

logger = logging.getLogger(__name__)

_FP8_GPU = "a GPU of compute capability 8.9 or more, such as an L4, an RTX 4090 or an H100"


def read_scheme(config: Any, options: ModelOptions) -> Scheme | None:
    """Return the format of a quantised checkpoint, or refuse it by name. The config is left as an unquantised one's."""
    try:
        scheme = take_scheme(config)
    except UnknownFormat as error:
        reason = f"its weights are quantized with {error}; use the original checkpoint, or one in {READABLE}"
        raise refusal(config, reason) from None
    if scheme and scheme.reorders and options.tp_size > 1:
        raise ModelError(UNSHARDABLE)
    return scheme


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
    if not all(has_stacked_experts(module.experts) for module in skeleton.modules() if hasattr(module, "experts")):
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
