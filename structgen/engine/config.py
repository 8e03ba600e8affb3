"""The engine's settings: the launch flags, in snake_case."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from pydantic import ConfigDict, Field, ValidationError, field_validator
from pydantic.dataclasses import dataclass

from structgen.engine.errors import ConfigError
from structgen.engine.wire.validation import explain, suggest
from structgen.host.cores import usable_cores

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
_COMPILE_WORKERS = min(8, max(2, usable_cores() // 2))

Config = TypeVar("Config")
ReasoningParser = Literal[
    "auto", "none", "deepseek-r1", "deepseek_r1", "deepseek-v3", "gemma4", "glm45", "gpt-oss", "mistral",
    "openai_gptoss", "qwen3", "qwen3-thinking",
]  # fmt: skip


@dataclass(frozen=True, config=STRICT)
class EngineConfig:
    """Settings of one engine. None means that the engine chooses."""

    model_path: str = Field(
        default=DEFAULT_MODEL,
        min_length=1,
        description="model directory, Hugging Face id, or GGUF file (PATH.gguf or REPO:FILE.gguf)",
    )
    tokenizer_path: str | None = Field(default=None, description="tokenizer directory or id, if not the model's")
    revision: str | None = Field(default=None, description="branch, tag or commit of the model")
    served_model_name: str | None = Field(default=None, description="the name that clients see")
    trust_remote_code: bool = Field(default=False, description="run Python code that comes with the model")
    load_format: Literal["auto", "safetensors", "dummy"] = Field(
        default="auto", description="dummy makes random weights from the config alone"
    )
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = Field(
        default="auto", description="auto is the checkpoint's type on a GPU and float32 on a CPU"
    )
    quantization: Literal["fp8", "int8"] | None = Field(
        default=None, description="8-bit weights and products: fp8 for a GPU, int8 for an x86 CPU"
    )
    device: str | None = Field(default=None, description="cpu, cuda or cuda:N")
    random_seed: int | None = Field(
        default=None, ge=0, lt=2**63, description="seeds dummy weights and requests that bring no seed"
    )

    context_length: int | None = Field(default=None, ge=2, description="most tokens of prompt plus output")
    max_running_requests: int | None = Field(default=None, ge=1, description="samples decoded together")
    chunked_prefill_size: int | None = Field(default=None, description="prompt tokens a step; -1 turns chunking off")
    mem_fraction_static: float | None = Field(
        default=None, gt=0, le=1, description="share of memory for weights plus KV cache"
    )
    max_total_tokens: int | None = Field(default=None, ge=1, description="size of the KV cache in tokens")
    page_size: int | None = Field(default=None, ge=1, description="tokens in a KV page, a power of two")
    cuda_graph_max_bs: int | None = Field(default=None, ge=1, description="most tokens in a CUDA graph's step")

    disable_radix_cache: bool = Field(default=False, description="turn the prefix cache off")
    disable_cuda_graph: bool = Field(default=False, description="run every step eagerly")
    disable_jump_forward: bool = Field(default=False, description="sample even the tokens that a grammar forces")
    disable_drafts: bool = Field(default=False, description="guess no tokens ahead")
    enable_deterministic_inference: bool = Field(default=False, description="make logits independent of the batch")

    grammar_backend: Literal["auto", "llguidance", "xgrammar", "outlines"] = Field(
        default="auto", description="force one mask engine; what it cannot enforce is refused"
    )
    grammar_cache_dir: str | None = Field(default=None, description="keep compiled grammars here across restarts")
    constrained_json_disable_any_whitespace: bool = Field(
        default=False, description="refuse requests for flexible whitespace"
    )
    # The function itself may be given where the core shares the caller's process.
    logit_processors: Mapping[str, str | Callable[..., Any]] = Field(
        default_factory=dict, description="NAME=module:function, for requests to choose by name"
    )

    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2"] = Field(
        default="auto", description="a byte a number in the KV cache; fp8_e4m3 is the more exact"
    )
    tp_size: int = Field(default=1, ge=1, description="devices that one copy of the model is split over")
    is_embedding: bool = Field(default=False, description="serve embeddings and generate nothing")
    lora_paths: Mapping[str, str] = Field(default_factory=dict, description="PEFT adapters, each NAME=PATH or PATH")
    max_lora_rank: int | None = Field(default=None, ge=1, description="refuse adapters of a higher rank")
    max_loras_per_batch: int | None = Field(default=None, ge=1, description="most adapters in one step")

    chat_template: str | None = Field(default=None, description="a Jinja template, or its file, for the model's own")
    default_chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="JSON object of chat template variables for requests that leave them out"
    )
    reasoning_parser: ReasoningParser = Field(
        default="auto", description="how the model marks its thinking; auto reads it from the chat template"
    )
    preferred_sampling_params: dict[str, Any] = Field(
        default_factory=dict, description="JSON object of sampling parameters for requests that leave them out"
    )
    allow_auto_truncate: bool = Field(default=False, description="shorten a request that exceeds the context")
    stream_interval: int = Field(default=1, ge=1, description="tokens between stream events")
    incremental_streaming_output: bool = Field(default=False, description="stream deltas on /generate")

    max_batch_size: int = Field(default=8192, ge=1, description="most samples (prompts times n) in one request")
    max_prompt_chars: int = Field(default=8_000_000, ge=1, description="longest text that is tokenized")
    max_source_chars: int = Field(default=1_000_000, ge=1, description="longest source of verbatim strings")
    max_stop_work: int = Field(
        default=128, ge=1, description="most states that a request's stop patterns follow for each character"
    )
    max_logprob_alternatives: int = Field(
        default=20_000_000, ge=1, description="most alternatives, over all positions, that one request may ask for"
    )
    max_pending_logprobs: int = Field(
        default=60_000_000, ge=1, description="most alternatives that all the requests in flight hold"
    )
    max_queued_requests: int = Field(default=16384, ge=0, description="most samples that wait for their turn")
    max_inflight_bytes: int = Field(
        default=2 << 30, ge=1, description="most memory for the prompts, sources and grammars of requests in flight"
    )
    max_constrained_tokens: int = Field(
        default=32768, ge=1, description="output limit of a constrained request that sets none"
    )
    request_timeout: float = Field(default=21600.0, gt=0, description="seconds that one request may take in all")
    compile_workers: int = Field(default=_COMPILE_WORKERS, ge=1, description="processes that compile grammars")
    compile_timeout: float = Field(
        default=4.5, gt=0, description="seconds of CPU time that one grammar may take to compile"
    )
    max_pending_compiles: int = Field(default=1024, ge=1, description="most grammars that wait to be compiled")
    max_batch_grammar_bytes: int = Field(
        default=128 << 20, ge=1, description="most memory of one request's compiled grammars"
    )
    max_image_bytes: int = Field(default=32 << 20, ge=1, description="largest image file")
    max_image_pixels: int = Field(default=64_000_000, ge=1, description="most pixels in one image")
    max_image_tokens: int = Field(
        default=2816, ge=1, description="scale an image down to this many tokens, for the Qwen families"
    )
    max_pending_images: int = Field(default=128, ge=1, description="most images in all the requests in flight")
    allowed_media_dir: str | None = Field(
        default=None, min_length=1, description="let requests name image files inside this folder"
    )
    allowed_media_hosts: list[str] = Field(
        default_factory=list, description="let requests name image URLs on these hosts, each HOST or HOST:PORT"
    )
    watchdog_timeout: float = Field(
        default=600.0, gt=0, description="seconds that one step may take before the server gives up"
    )

    @property
    def max_loaded_bytes(self) -> int:
        """The memory of one request's loaded grammars and sources, beyond which the rest of them wait."""
        return self.max_inflight_bytes // 4

    @field_validator("chunked_prefill_size")
    @classmethod
    def _check_chunk(cls, size: int | None) -> int | None:
        if size is not None and size < 1 and size != -1:
            raise ValueError(f"must be -1 or at least 1, got {size}")
        return size

    @field_validator("page_size")
    @classmethod
    def _check_page(cls, size: int | None) -> int | None:
        if size is not None and size & (size - 1):
            raise ValueError(f"must be a power of two, got {size}")
        return size

    @field_validator("lora_paths", "logit_processors", mode="before")
    @classmethod
    def _name_entries(cls, entries: Any) -> Any:
        """Take a list of NAME=VALUE, as on the command line. A bare value is its own name."""
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            return entries
        named: dict[str, str] = {}
        for entry in entries:
            name, equals, value = entry.partition("=")
            if not name or (equals and not value):
                raise ValueError(f"{entry!r} is not NAME=VALUE")
            if name in named:
                raise ValueError(f"the name {name!r} is given twice")
            named[name] = value or name
        return named


def configure(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    """Build a config from a user's settings, or raise a ConfigError that names the one at fault."""
    known = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in settings:
        if name not in known:
            raise ConfigError(f"{name}: is not a setting{suggest(name, known)}")
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        return kind(**given)
    except ValidationError as error:
        raise ConfigError(": ".join(filter(None, explain(error, given)))) from None
