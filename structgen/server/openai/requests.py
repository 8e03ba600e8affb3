"""The bodies of the OpenAI routes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from structgen.engine.wire.requests import Alternatives, ImagePart, Message, PerPrompt, TextPart
from structgen.engine.wire.sampling_params import JsonText, SamplingParams, TokenId
from structgen.engine.wire.validation import Items, Text, WireModel, quote

_Count = Annotated[int, Field(ge=0)]
_Prompts = Text | Items[Text] | Items[TokenId] | Items[Items[TokenId]]
_Schema = JsonText | bool
_OTHER_NAMES_FOR_PARAMETERS = (
    *("parameters", "parameter", "params", "arguments", "args", "properties"),
    *("schema", "json_schema", "input_schema", "inputSchema", "args_schema", "parameters_json_schema"),
)


class _Tolerant(WireModel, extra="ignore"):
    """An object in which clients put keys of their own."""


class TextFormat(WireModel):
    type: Literal["text"]


class JsonObjectFormat(WireModel):
    type: Literal["json_object"]
    json_schema: _Schema | None = Field(default=None, alias="schema", description="Enforced, as llama.cpp does.")


class NamedSchema(_Tolerant):
    """The schema is enforced whatever `strict` says."""

    json_schema: _Schema = Field(alias="schema")
    name: Text | None = None
    description: Text | None = None
    strict: bool = False


class JsonSchemaFormat(WireModel):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class StructuralTagFormat(WireModel, extra="allow"):
    """Either form of structural tag."""

    type: Literal["structural_tag"]


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat | StructuralTagFormat


class StructuredOutputs(WireModel, extra="allow"):
    """vLLM's way to state a constraint: exactly one of these."""

    json_schema: _Schema | None = Field(default=None, alias="json")
    regex: Text | None = None
    choice: Items[Text] | None = None
    grammar: Text | None = None
    structural_tag: JsonText | None = None
    json_object: bool = False


class StreamOptions(_Tolerant):
    include_usage: bool = Field(default=False, description="End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool = Field(default=False, description="Put its choice's usage so far in every chunk.")


class Prediction(_Tolerant):
    """Text that the output is expected to repeat in large part."""

    type: Literal["content"] = "content"
    content: Text | Items[TextPart] = ""

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class GenerationRequest(SamplingParams, extra="allow"):
    """What chat and completions share. Every native sampling parameter is a field of theirs."""

    null_is_a_value: ClassVar[frozenset[str]] = frozenset()

    model: Text = Field(default="", description="Any name. An adapter is chosen by `<base>:<adapter>` or by its name.")
    n: int = Field(default=1, ge=1, le=128, description="Choices for each prompt.")
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_completion_tokens: _Count | None = Field(default=None, description="Output limit, thinking included.")
    max_tokens: _Count | None = Field(default=None, description="The older name of max_completion_tokens.")
    max_new_tokens: _Count | None = Field(default=None, description="The native name of max_completion_tokens.")
    min_tokens: _Count = Field(default=0, description="The same as min_new_tokens.")
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63, description="Makes the draws repeatable.")
    include_stop_str_in_output: bool = Field(default=False, description="The same as no_stop_trim.")

    response_format: Annotated[ResponseFormat, Field(discriminator="type")] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: Text | None = None
    guided_choice: Items[Text] | None = None
    guided_grammar: Text | None = None

    rid: Text | Items[Text] | None = Field(default=None, description="The reply's id, which /abort_request takes.")
    request_id: Text | None = Field(default=None, description="The same as rid.")
    source: PerPrompt = Field(default=None, description="What x-verbatim strings come from.")
    prediction: Prediction | None = Field(default=None, description="Drafts guess from it. It only saves time.")
    lora_path: PerPrompt = Field(default=None, description="The name of a loaded adapter.")
    custom_logit_processor: PerPrompt = Field(default=None, description="A processor registered at start.")
    cache_salt: PerPrompt = Field(default=None, description="Keeps cached prefixes apart.")
    extra_key: PerPrompt = Field(default=None, description="Like cache_salt.")


class CompletionRequest(GenerationRequest):
    """A raw prompt, or a batch of them."""

    prompt: _Prompts
    echo: bool = Field(default=False, description="Put the prompt, and its logprobs, before the output.")
    logprobs: Alternatives | Literal[False] | None = Field(default=None, description="Alternatives at each position.")
    add_special_tokens: bool = Field(default=True, description="False adds no opening token to a prompt of text.")
    best_of: int = Field(default=1, ge=1, description="At most n.")


def _without_stray_schema(given: Any, function: Any) -> Any:
    """Were a schema under another name ignored, the function would be called with no arguments."""
    if isinstance(function, dict) and function.get("parameters") is None:
        for name in _OTHER_NAMES_FOR_PARAMETERS:
            if isinstance(given.get(name), dict) and given[name]:
                raise ValueError(
                    f"{name} would be ignored; give the schema as `parameters`, beside the function's name"
                )
    return given


class FunctionDefinition(_Tolerant):
    """The arguments are enforced whatever `strict` says."""

    name: Text = Field(max_length=256, pattern=r'^[^\x00-\x1f"\\<>]+$')
    description: Text = ""
    parameters: dict[str, Any] = Field(
        default_factory=lambda: {"type": "object", "properties": {}}, description="The schema of an object."
    )
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _check_has_no_stray_schema(cls, given: Any) -> Any:
        return _without_stray_schema(given, given)

    @field_validator("parameters")
    @classmethod
    def _check_is_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        kind = schema.get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            raise ValueError(f"must describe an object, but its type is {quote(kind)}")
        return schema


class Tool(_Tolerant):
    type: Literal["function"] = "function"
    function: FunctionDefinition

    @model_validator(mode="before")
    @classmethod
    def _check_has_no_stray_schema(cls, given: Any) -> Any:
        return _without_stray_schema(given, isinstance(given, dict) and given.get("function"))


class FunctionName(_Tolerant):
    name: Text


class NamedToolChoice(_Tolerant):
    type: Literal["function"] = "function"
    function: FunctionName


class PastFunctionCall(FunctionName):
    arguments: JsonText = ""


class PastToolCall(_Tolerant):
    id: Text = ""
    type: Literal["function"] = "function"
    function: PastFunctionCall


class RefusalPart(_Tolerant):
    type: Literal["refusal"]
    refusal: Text


class ThinkingPart(_Tolerant):
    """Past thinking, as Anthropic's, Mistral's or LangChain's clients send it back."""

    type: Literal["thinking", "reasoning", "redacted_thinking"]
    thinking: Text | Items[TextPart] = ""
    reasoning: Text = ""
    text: Text = ""

    def thought(self) -> str:
        own = self.thinking if isinstance(self.thinking, str) else "".join(part.text for part in self.thinking)
        return own or self.reasoning or self.text


_Part = Annotated[TextPart | ImagePart | RefusalPart | ThinkingPart, Field(discriminator="type")]


class ChatMessage(Message):
    """One turn of a conversation. Further keys, such as `reasoning_content`, are handed to the chat template."""

    content: Text | Items[_Part] | None = None  # type: ignore[assignment]
    refusal: Text | None = Field(default=None, description="Stands for the content, if there is none.")
    tool_calls: Items[PastToolCall] = Field(default_factory=list, description="The calls of an assistant's turn.")
    tool_call_id: Text | None = Field(default=None, description="The call that a tool's turn answers.")

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_call_id is None and self.role == "tool":
            raise ValueError("a tool message needs a tool_call_id")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message cannot have tool_calls")
        if self.role != "assistant" and any(isinstance(part, RefusalPart | ThinkingPart) for part in self.parts()):
            raise ValueError(f"a {self.role} message cannot have a refusal or thinking among its parts")
        for name in ("audio", "function_call"):
            if (self.model_extra or {}).get(name):
                raise ValueError(f"{name} is not supported")
        return self


class ChatRequest(GenerationRequest):
    """A conversation, and how to answer it."""

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = Field(default=True, description="False allows at most one call.")
    logprobs: bool = False
    top_logprobs: Alternatives = Field(default=0, description="Alternatives at each position. Needs logprobs.")
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, description="Such as enable_thinking.")
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(default=False, description="Carry on the last message, an assistant's.")
    reasoning_effort: Text | None = Field(default=None, description="For the chat template. `none` stops thinking.")
    verbosity: Text | None = Field(default=None, description="For the chat template.")


class EmbeddingRequest(WireModel, extra="allow"):
    """Texts to embed."""

    input: _Prompts
    model: Text = ""
    encoding_format: Literal["float", "base64"] = Field(default="float", description="base64 is little-endian float32.")
    dimensions: int | None = Field(default=None, ge=1, description="Must be the model's own.")
    rid: Text | Items[Text] | None = None
