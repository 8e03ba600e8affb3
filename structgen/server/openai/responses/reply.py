"""The shape of a response. It is a plain dict; these types document it and feed OpenAPI."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

from structgen.server.openai.replies import ChatToken, CompletionTokensDetails, PromptTokensDetails


class _Item(TypedDict):
    id: str
    status: Literal["completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[ChatToken]


class OutputMessage(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputThought(TypedDict):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class OutputReasoning(_Item):
    type: Literal["reasoning"]
    summary: list[OutputThought]
    content: NotRequired[list[OutputThought]]
    encrypted_content: NotRequired[str]


class OutputCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class InputTokensDetails(PromptTokensDetails):
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: CompletionTokensDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseObject(TypedDict):
    """It also repeats the request's settings. `completed` output satisfies the request's format or tools."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["completed", "incomplete", "cancelled"]
    incomplete_details: IncompleteDetails | None
    output: list[OutputMessage | OutputReasoning | OutputCall]
    usage: ResponseUsage
    matched_stop: int | str | None
    valid: NotRequired[bool]
    steered: NotRequired[bool]
