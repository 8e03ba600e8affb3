"""The body of POST /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from structgen.engine.errors import RequestError
from structgen.engine.wire.lookalikes import is_neutral
from structgen.engine.wire.sizes import outweighs
from structgen.engine.wire.validation import Items, Text, WireModel, parse, quote
from structgen.server.openai.requests import (
    FunctionDefinition,
    GenerationRequest,
    JsonObjectFormat,
    NamedSchema,
    TextFormat,
)

LOGPROBS = "message.output_text.logprobs"
ENCRYPTED_REASONING = "reasoning.encrypted_content"
NOT_ENCRYPTED = "plain:"  # Opens an `encrypted_content` of ours, for clients that send back nothing else of a thought.

_REPEATED = ("instructions", "metadata", "model", "reasoning", "text", "tools")  # In the reply; thrice in a stream
_MOST_REPEATED = 8_000_000  # One value is written in one go, on the event loop.
_REASONING_ID = "rs_"
_STATELESS = "this server stores nothing between requests"
_REFUSED = {
    "previous_response_id": f"{_STATELESS}; send the earlier input and output items in input",
    "conversation": f"{_STATELESS}; send the earlier input and output items in input",
    "background": f"{_STATELESS}; wait for the reply, or stream it",
    "prompt": f"{_STATELESS}; send the prompt's text as instructions or input",
    "context_management": "shorten the input before sending it",
    "messages": "use input",
}


def _of_type(*kinds: str, instead: str) -> BeforeValidator:
    """Refuse an object of another type by saying what to do, before any of its fields is found wanting."""

    def check(data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, *kinds):
            raise ValueError(f"the type {quote(data['type'])} is not supported; {instead}")
        return data

    return BeforeValidator(check)


class InputText(WireModel, extra="ignore"):
    type: Literal["input_text", "output_text", "text"]
    text: Text


class InputRefusal(WireModel, extra="ignore"):
    type: Literal["refusal"]
    refusal: Text


class InputImage(WireModel, extra="ignore"):
    type: Literal["input_image"]
    image_url: Text = Field(description="A data: URL, or an address that the server is allowed to open.")

    @model_validator(mode="before")
    @classmethod
    def _check_not_stored(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id") and not data.get("image_url"):
            raise ValueError(f"has a file_id, but {_STATELESS}; send the image as a data: URL in image_url")
        return data


Part = InputText | InputRefusal | InputImage
_KNOWN_PART = _of_type(
    "input_text", "output_text", "text", "refusal", "input_image", instead="use input_text or input_image"
)
Content = Text | Items[Annotated[Part, Field(discriminator="type"), _KNOWN_PART]]


class InputMessage(WireModel, extra="ignore"):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @model_validator(mode="before")
    @classmethod
    def _check_no_calls(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("tool_calls"):
            raise ValueError("has tool_calls; send each as a function_call item")
        return data


class InputCall(WireModel, extra="ignore"):
    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: Text


class InputCallOutput(WireModel, extra="ignore"):
    type: Literal["function_call_output"]
    call_id: Text
    output: Content


class ThoughtText(WireModel, extra="ignore"):
    text: Text


class InputReasoning(WireModel, extra="ignore"):
    """Earlier thinking, which the chat template gets as `reasoning_content`."""

    type: Literal["reasoning"]
    content: Items[ThoughtText] = Field(default_factory=list)
    summary: Items[ThoughtText] = Field(default_factory=list)
    encrypted_content: Text = ""

    def thought(self) -> str:
        """The fullest text that can be read. Another server's encrypted thinking cannot."""
        if not self.content and self.encrypted_content.startswith(NOT_ENCRYPTED):
            return self.encrypted_content.removeprefix(NOT_ENCRYPTED)
        return "\n\n".join(part.text for part in self.content or self.summary)


def _typed(data: Any) -> Any:
    """A message or a reference may leave its type out. A conversation is whole without its past thinking."""
    if not isinstance(data, dict):
        return data
    kind = data.get("type") or ("item_reference" if data.keys() - {"type"} == {"id"} else "message")
    if kind != "item_reference":
        return {**data, "type": kind}
    if isinstance(data.get("id"), str) and data["id"].startswith(_REASONING_ID):
        return {"type": "reasoning"}
    raise ValueError(
        f"is an item_reference, but {_STATELESS}; send the item itself "
        "(Vercel's AI SDK does with providerOptions: {openai: {store: false}})"
    )


InputItem = InputMessage | InputCall | InputCallOutput | InputReasoning
_KNOWN_ITEM = _of_type(
    *("message", "function_call", "function_call_output", "reasoning"),
    instead="use message, function_call, function_call_output or reasoning",
)
_Input = Annotated[
    Items[Annotated[InputItem, Field(discriminator="type"), _KNOWN_ITEM, BeforeValidator(_typed)]], Field(min_length=1)
]


def _flat(wrapper: str) -> BeforeValidator:
    """Refuse the chat route's nesting by name."""

    def check(data: Any) -> Any:
        if isinstance(data, dict) and data.get(wrapper) is not None:
            raise ValueError(f"has the key {wrapper}, as in a chat request; here its contents go beside type")
        return data

    return BeforeValidator(check)


class FunctionTool(FunctionDefinition):
    """The arguments are enforced whatever `strict` says."""

    type: Literal["function"] = "function"


class ChosenFunction(WireModel, extra="ignore"):
    type: Literal["function"] = "function"
    name: Text


_ONLY_FUNCTIONS = _of_type("function", instead="the server runs no tools, so offer a function and run it yourself")


class AllowedTools(WireModel, extra="ignore"):
    """The model is shown every tool, and can call only these."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[Annotated[ChosenFunction, _flat("function"), _ONLY_FUNCTIONS]], Field(min_length=1)]


_ToolChoice = Annotated[
    Literal["none", "auto", "required"] | Annotated[ChosenFunction | AllowedTools, Field(discriminator="type")],
    _flat("function"),
    _of_type("function", "allowed_tools", instead="use function or allowed_tools"),
]


class SchemaFormat(NamedSchema):
    """The schema is enforced whatever `strict` says."""

    type: Literal["json_schema"]


_Format = Annotated[TextFormat | JsonObjectFormat | SchemaFormat, Field(discriminator="type"), _flat("json_schema")]


class TextOptions(WireModel):
    format: _Format | None = None
    verbosity: Text | None = Field(default=None, description="For the chat template.")


_Summary = Literal["auto", "concise", "detailed"] | None


class ReasoningOptions(WireModel):
    effort: Text | None = Field(default=None, description="For the chat template. `none` stops thinking.")
    summary: _Summary = Field(
        default=None, description="If set, the thinking is given, whole, as its item's summary and not as its content."
    )
    generate_summary: _Summary = Field(default=None, description="The older name of summary.")
    context: Literal["auto", "current_turn", "all_turns"] | None = Field(
        default=None, description="`current_turn` leaves out the thinking before the last user message."
    )
    mode: Literal["standard"] | None = None


class ResponsesRequest(GenerationRequest):
    """A whole conversation, and how to answer it. Further fields mean what they do on the chat route."""

    input: Text | _Input
    instructions: Text | None = Field(default=None, description="Opens the system turn.")
    text: TextOptions = Field(default_factory=TextOptions)
    tools: Items[Annotated[FunctionTool, _flat("function"), _ONLY_FUNCTIONS]] = Field(default_factory=list)
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = Field(default=True, description="False allows at most one call.")
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    max_output_tokens: int | None = Field(default=None, ge=0, description="Output limit, thinking included.")
    include: Items[Text] = Field(default_factory=list, description=f"{LOGPROBS} and {ENCRYPTED_REASONING} count.")
    top_logprobs: int = Field(default=0, ge=0, le=20, description="Alternatives at each position of the text.")
    metadata: dict[str, Any] | None = Field(default=None, description="Returned as it is.")
    truncation: Literal["auto", "disabled"] = Field(
        default="disabled", description="`auto` drops the oldest turns of an input that does not fit the context."
    )
    max_tool_calls: int | None = Field(default=None, description="Concerns only tools that a server runs.")
    n: int = Field(default=1, ge=1, le=1, description="A response has one output.")
    rid: Text | None = Field(default=None, description="The reply's id, which /abort_request takes.")

    def turn_starts(self) -> list[int]:
        """The places of the user's messages in `input`."""
        items = () if isinstance(self.input, str) else self.input
        return [index for index, item in enumerate(items) if isinstance(item, InputMessage) and item.role == "user"]

    @field_validator("include")
    @classmethod
    def _check_includes(cls, names: list[str]) -> list[str]:
        """The other names are of things that no reply here has, so only a misspelling of these could mislead."""
        for name in names:
            if "logprob" in name and name != LOGPROBS:
                raise ValueError(f"{quote(name)} is not known; did you mean {LOGPROBS}?")
        return names


def parse_responses_request(body: dict[str, Any]) -> ResponsesRequest:
    """What needs stored state is refused first, since it explains whatever else the body lacks."""
    for name, instead in _REFUSED.items():
        if not is_neutral(body.get(name)):
            raise RequestError(f"is not supported: {instead}", name)
    for name in _REPEATED:
        if outweighs(body.get(name), _MOST_REPEATED, 8):
            cause = f"is over {_MOST_REPEATED} characters, at 8 for each value, and the reply would have to repeat it"
            raise RequestError(cause, name)
    return parse(ResponsesRequest, body)
