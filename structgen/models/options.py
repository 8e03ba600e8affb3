"""How to load a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelOptions:
    """The launch settings that bear on the model. None means that the loader chooses."""

    model_path: str
    revision: str | None = None
    trust_remote_code: bool = False
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    device: str | None = None
    random_seed: int | None = None  # For dummy weights.
    deterministic: bool = False
    kv_cache_dtype: str = "auto"
    tp_size: int = 1
    is_embedding: bool = False
    lora_paths: Mapping[str, str] = field(default_factory=dict)
    max_lora_rank: int | None = None
    pool_is_sized: bool = False  # Whether the settings give the KV pool's size, and so decide how much is to spare.
