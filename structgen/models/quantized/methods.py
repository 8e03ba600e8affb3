"""Which format a config names."""

from collections.abc import Callable
from typing import Any

from structgen.models.gguf.weights import Gguf
from structgen.models.quantized.compressed import CompressedTensors
from structgen.models.quantized.floats import Fp8, Mxfp4
from structgen.models.quantized.integers import Awq, Gptq
from structgen.models.quantized.scheme import Json, Scheme, UnknownFormat

READABLE = "FP8, AWQ, GPTQ, compressed-tensors, MXFP4 or GGUF"
_METHODS: dict[str, Callable[[Json], Scheme]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gguf": Gguf,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def take_scheme(config: Any) -> Scheme | None:
    """Return the format, and remove it from the config, so that transformers builds its plain modules."""
    found = [vars(own).pop("quantization_config", None) for own in (config, config.get_text_config())]
    settings = found[0] or found[1]
    if not settings:
        return None
    method = settings.get("quant_method")
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if method == "gptq" and settings.get("checkpoint_format") == "gemm":  # GPTQModel's, in AWQ's layout.
        method = "awq"
    if str(method).lower() not in _METHODS:
        raise UnknownFormat(f"the method {method!r}" if method else "a format that names no quant_method, as MLX's")
    return _METHODS[method.lower()](settings)
