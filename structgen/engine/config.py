"""The engine's settings: the launch flags, in snake_case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class EngineConfig:
    """Settings of one engine. None means that the engine chooses."""

    model_path: str = DEFAULT_MODEL
    tokenizer_path: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    load_format: str = "auto"
    dtype: str = "auto"
    device: str | None = None
    random_seed: int | None = None

    context_length: int | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    page_size: int | None = None
    cuda_graph_max_bs: int | None = None

    disable_radix_cache: bool = False
    disable_cuda_graph: bool = False
    disable_jump_forward: bool = False
    enable_deterministic_inference: bool = False

    grammar_backend: str = "auto"
    grammar_cache_dir: str | None = None
    # Name to "module:function", or to the function itself where the core shares the caller's process.
    logit_processors: Mapping[str, str | Callable[..., Any]] = field(default_factory=dict)

    kv_cache_dtype: str = "auto"
    tp_size: int = 1
    is_embedding: bool = False
    lora_paths: Mapping[str, str] = field(default_factory=dict)
    max_lora_rank: int | None = None
    max_loras_per_batch: int | None = None
