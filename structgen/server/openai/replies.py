"""The shapes of the OpenAI routes' replies. They are plain dicts; these types document them and feed OpenAPI."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.


class PromptTokensDetails(TypedDict):
    cached_tokens: int
    dropped_tokens: NotRequired[int]


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class _Reply(TypedDict):
    id: str
    created: int
    model: str
    usage: Usage


class _Choice(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"]
    matched_stop: int | str | None
    valid: NotRequired[bool]
    steered: NotRequired[bool]
    aborted: NotRequired[Literal[True]]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatAlternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(ChatAlternative):
    top_logprobs: list[ChatAlternative]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]
    refusal: None


class ChatChoice(_Choice):
    """`valid` says whether the output, as returned, satisfies the request's constraint or tools."""

    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Reply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Reply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class ModelCard(TypedDict):
    """An adapter has the served model as its `parent`."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
