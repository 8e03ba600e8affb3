"""The shapes of the engine's replies. They are plain dicts; these types document them and feed OpenAPI."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

Logprob = tuple[float | None, int, str | None]


class FinishReason(TypedDict):
    """`matched` is a token id, a stop string, a stop pattern, or null where the constraint ended the output."""

    type: Literal["stop", "length", "abort"]
    matched: NotRequired[int | str | None]
    matched_text: NotRequired[str]
    length: NotRequired[int]
    message: NotRequired[str]
    status_code: NotRequired[int | None]
    err_type: NotRequired[str | None]


class FieldReport(TypedDict):
    pointer: str
    span: tuple[int, int]
    confidence: float
    allowed_mass: float
    forced: bool
    source_span: NotRequired[tuple[int, int]]


class MetaInfo(TypedDict):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    forced_tokens: int
    reasoning_tokens: NotRequired[int]
    drafted_tokens: NotRequired[int]
    e2e_latency: NotRequired[float]
    num_retractions: NotRequired[int]
    dropped_prompt_tokens: NotRequired[int]
    valid: NotRequired[bool]
    steered: NotRequired[bool]
    fields: NotRequired[list[FieldReport]]
    input_token_logprobs: NotRequired[list[Logprob]]
    output_token_logprobs: NotRequired[list[Logprob]]
    input_top_logprobs: NotRequired[list[list[Logprob] | None]]
    output_top_logprobs: NotRequired[list[list[Logprob]]]
    input_token_ids_logprobs: NotRequired[list[list[Logprob] | None]]
    output_token_ids_logprobs: NotRequired[list[list[Logprob]]]


class GenerateReply(TypedDict):
    text: str
    reasoning_content: NotRequired[str]
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]


class EncodeMetaInfo(TypedDict):
    id: str
    prompt_tokens: int
    e2e_latency: float
    dropped_prompt_tokens: NotRequired[int]


class EncodeReply(TypedDict):
    embedding: list[float]
    meta_info: EncodeMetaInfo


class TokenizeReply(TypedDict):
    tokens: list[int] | list[list[int]]
    count: int | list[int]
    max_model_len: int


class DetokenizeReply(TypedDict):
    text: str | list[str]


class CheckReply(TypedDict):
    ok: bool
    errors: list[Any]
    warnings: list[Any]
    example: Any
    passed: NotRequired[bool]
    instances: NotRequired[list[Any]]
    fuzz: NotRequired[Any]


class ModelInfo(TypedDict):
    model_path: str
    served_model_name: str
    tokenizer_path: str
    is_generation: bool
    preferred_sampling_params: dict[str, Any] | None
    weight_version: str
    has_image_understanding: bool
    has_audio_understanding: bool
    has_thinking: bool
    model_type: str
    architectures: list[str]
    max_model_len: int
    lora_adapters: list[str]
