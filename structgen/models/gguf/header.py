"""Reading settings from a GGUF file's metadata."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Json = dict[str, Any]

_REQUIRED = object()
_YARN = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate"}


@dataclass(frozen=True)
class Header:
    values: Json
    tensors: Json  # The gguf package's, by name.

    @property
    def architecture(self) -> str:
        return self.values.get("general.architecture", "")

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.values.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ValueError(f"its metadata lacks {self.architecture}.{key}")
        return float(str(np.float32(value))) if isinstance(value, float) else value  # 1e-5, and not 9.99999974e-6.

    @property
    def layers(self) -> int:
        return self("block_count") - self("nextn_predict_layers", 0)

    @property
    def head_dim(self) -> int:
        return self("attention.key_length", None) or self("embedding_length") // self("attention.head_count")

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


def rope_of(header: Header) -> Json:
    """As transformers' `rope_parameters`."""
    rope = {"rope_type": "default", "rope_theta": header("rope.freq_base", 1e4)}
    if (rotated := header("rope.dimension_count", header.head_dim)) != header.head_dim:
        rope["partial_rotary_factor"] = rotated / header.head_dim
    scaling = header("rope.scaling.type", "none")
    if scaling in ("linear", "yarn"):
        rope |= {"rope_type": scaling, "factor": header("rope.scaling.factor")}
    if scaling == "yarn":
        rope["original_max_position_embeddings"] = header("rope.scaling.original_context_length")
        stated = {name: header(f"rope.scaling.yarn_{key}", None) for key, name in _YARN.items()}
        rope |= {name: value for name, value in stated.items() if value is not None}
    if header.has("rope_factors_long.weight"):
        rope |= {
            f"{kind}_factor": header.tensors[f"rope_factors_{kind}.weight"].data.tolist() for kind in ("long", "short")
        }
        original = header("rope.scaling.original_context_length")
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
    elif scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"RoPE's scaling {scaling!r} is not supported")
    return rope
