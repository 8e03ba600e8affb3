"""The bodies of the native routes."""

# ruff: noqa: SIM905 (long lists of names read better as words)

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from pydantic import Field

from structgen.engine.errors import RequestError
from structgen.engine.thinking.markers import Thinking
from structgen.engine.wire.lookalikes import is_neutral, refuse_lookalikes
from structgen.engine.wire.sampling_params import CONSTRAINT_FIELDS, JsonText, SamplingParams, TokenId
from structgen.engine.wire.validation import Items, Text, WireModel, parse, quote, suggest
from structgen_grammars import Constraint

logger = logging.getLogger(__name__)

MAX_ALTERNATIVES = 1024
MAX_INSTANCES = 1000

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
PerPrompt = Text | Items[Text | None] | None
_Rid = Annotated[Text, Field(max_length=256)]
_Start = Annotated[int, Field(ge=-1)]
_Chosen = Annotated[Items[TokenId], Field(max_length=MAX_ALTERNATIVES)]

# Other servers' fields that cannot change the answer.
_HARMLESS = frozenset(
    "conversation_id custom_labels external_trace_header kv_hints log_metrics mm_hashes modalities model no_logs "
    "priority received_time routed_dp_rank routing_key session_id".split()
)
# Other servers' fields that would change it.
_UNSUPPORTED = frozenset(
    "audio_data beam_width chat_template dimensions input_embeds max_thinking_tokens "
    "require_reasoning return_entropy return_hidden_states return_prompt_token_ids return_routed_experts "
    "return_sampling_mask session_params token_ids_logprob_rows tool_choice tools video_data watermark".split()
)
_UNSUPPORTED_PREFIXES = ("bootstrap_", "return_flat_raw_")
# What other protocols call a sampling parameter or a constraint.
_FOREIGN_SAMPLING = frozenset(
    "choice grammar guided_choice guided_grammar guided_json guided_regex max_completion_tokens max_tokens "
    "min_tokens response_format schema seed structured_outputs".split()
)
# No template reads these. A `schema` or a `json_schema` may well be meant for one.
_NO_VARIABLES = "guided_choice guided_grammar guided_json guided_regex structural_tag structured_outputs".split()


class TextPart(WireModel, extra="ignore"):
    type: Literal["text"]
    text: Text


class ImageUrl(WireModel, extra="ignore"):
    url: Text


class ImagePart(WireModel, extra="ignore"):
    """An image in its place. One without `image_url` stands for the next entry of `image_data`."""

    type: Literal["image", "image_url"]
    image_url: ImageUrl | Text | None = None

    @property
    def source(self) -> str | None:
        """Base64, a URL or a file name."""
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url


class Message(WireModel, extra="allow"):
    """One turn of a conversation. Further keys, such as `tool_calls`, are handed to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None

    def parts(self) -> list[TextPart | ImagePart]:
        """The content as a list."""
        if isinstance(self.content, list):
            return self.content
        return [TextPart(type="text", text=self.content or "")]

    def texts(self) -> list[str]:
        """The content without its images."""
        if isinstance(self.content, list):
            return [part.text for part in self.content if isinstance(part, TextPart)]
        return [self.content or ""]


_Messages = Annotated[Items[Message], Field(min_length=1)]


class PromptRequest(WireModel, extra="allow"):
    """The fields of every request that runs the model. A list is a batch, with one value for each prompt."""

    exactly_one: ClassVar[tuple[str, ...]] = ("text", "input_ids")
    text: Text | Items[Text] | None = Field(default=None, description="The raw prompt, with no chat template.")
    input_ids: Items[TokenId] | Items[Items[TokenId]] | None = Field(default=None, description="The prompt's tokens.")
    rid: _Rid | Items[_Rid] | None = Field(default=None, description="Returned as meta_info.id; names it for aborts.")


class EncodeRequest(PromptRequest):
    """Texts to embed."""


class GenerateRequest(PromptRequest):
    """A prompt (exactly one of `text`, `input_ids` and `messages`) and how to continue it."""

    exactly_one = ("text", "input_ids", "messages")
    messages: _Messages | None = Field(default=None, description="One conversation, for the chat template.")
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, description="Variables for the chat template.")
    add_special_tokens: bool | None = Field(default=None, description="False adds no opening token to `text`.")
    sampling_params: SamplingParams | Items[SamplingParams] = Field(default_factory=dict, validate_default=True)  # type: ignore[assignment]
    json_schema: JsonText | bool | None = Field(default=None, description="As in sampling_params, for every prompt.")
    structural_tag: JsonText | None = Field(default=None, description="As in sampling_params, for every prompt.")
    source: PerPrompt = Field(default=None, description="What x-verbatim strings come from.")
    prediction: PerPrompt = Field(default=None, description="Text that the output may repeat. It only saves time.")
    return_fields: bool | Items[bool] = Field(default=False, description="Report each value's place and confidence.")
    stream: bool = Field(default=False, description="Reply with server-sent events.")
    incremental_streaming_output: bool | None = Field(
        default=None, description="Whether events carry deltas. By default, as the server was started."
    )
    return_logprob: bool | Items[bool] = False
    top_logprobs_num: Alternatives | Items[Alternatives] = Field(
        default=0, description="Best alternatives to report a position."
    )
    logprob_start_len: _Start | Items[_Start] = Field(default=-1, description="Where prompt logprobs begin.")
    token_ids_logprob: _Chosen | Items[_Chosen | None] | None = Field(
        default=None, description="Ids to report at every position."
    )
    return_text_in_logprobs: bool = False
    custom_logit_processor: PerPrompt = Field(default=None, description="The name of a processor registered at start.")
    lora_path: PerPrompt = Field(default=None, description="The name of a loaded adapter.")
    image_data: Text | Items[Text | Items[Text] | None] | None = Field(
        default=None, description="Base64 images: one, one for each prompt, or several for each."
    )
    cache_salt: PerPrompt = Field(default=None, description="Keeps cached prefixes apart.")
    extra_key: PerPrompt = Field(default=None, description="Like cache_salt.")


class TokenizeRequest(WireModel):
    """Exactly one of `prompt` and `messages`."""

    exactly_one = ("prompt", "messages")
    model: str | None = None
    prompt: Text | Items[Text] | None = None
    messages: _Messages | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, description="Variables for the chat template.")
    add_special_tokens: bool = Field(default=True, description="For `prompt`: add those that the model expects.")

    @property
    def prompts(self) -> list[str]:
        """`prompt` as a list."""
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt or []


class DetokenizeRequest(WireModel):
    model: str | None = None
    tokens: Items[TokenId] | Items[Items[TokenId]]
    skip_special_tokens: bool = True


class AbortRequest(WireModel, extra="ignore"):
    rid: Text = ""
    abort_all: bool = False


class CheckRequest(WireModel):
    """Exactly one constraint. An instance is an output's text, or else a value that stands for its JSON text."""

    exactly_one = CONSTRAINT_FIELDS
    json_schema: JsonText | bool | None = None
    regex: Text | None = None
    ebnf: Text | None = None
    structural_tag: JsonText | None = None
    valid: Items[Any] = Field(default_factory=list, max_length=MAX_INSTANCES, description="Must be accepted.")
    invalid: Items[Any] = Field(default_factory=list, max_length=MAX_INSTANCES, description="Must be rejected.")
    fuzz: int = Field(default=0, ge=0, le=MAX_INSTANCES, description="Random outputs to draw and validate.")
    seed: int = Field(default=0, ge=0, lt=2**63)
    whitespace: Literal["standard", "compact", "flexible"] = "standard"
    key_order: Literal["schema", "any"] = "schema"
    extra_keys: bool = False


@dataclass(frozen=True)
class ChatOptions:
    """What the chat template is told beside the messages."""

    tools: list[dict[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thinks: bool | None = None  # Whether the prompt ends inside a thought or past one. None is the template's way.
    is_tuned: bool = False  # An adapter has learnt its prompt with no server's defaults, and its first token.
    is_probe: bool = False  # A first system turn reaches even a template that refuses or drops it.


class Run(NamedTuple):
    """A part of an output's text. Only a free one may be cut by a stop."""

    text: str
    is_free: bool


class Shield(Protocol):
    """Parts one output's text into runs as it arrives."""

    def push(self, text: str) -> list[Run]: ...

    def flush(self) -> list[Run]: ...


@dataclass(frozen=True)
class GenerateOptions:
    """What a route that translates another protocol needs beyond the body of /generate."""

    chat: ChatOptions = field(default_factory=ChatOptions)
    constraint: Constraint | None = None  # For every prompt, in place of one in the body.
    constraint_param: str = "constraint"  # The field that errors about it name.
    incremental: bool | None = None  # Whether streams carry deltas. None is the server's setting.
    thinking: Thinking | None = None  # Its tokens are counted, and `skip_special_tokens` does not hide its markers.
    shield: Callable[[], Shield] | None = None  # Makes one for each output that has stops.
    token_bytes: bool = False  # The third item of a logprob triple is the token's bytes.
    is_native: bool = True  # No route translates, so the engine itself sees to the thought.


Body = TypeVar("Body", bound=PromptRequest)


def parse_prompt_request(model: type[Body], body: Any, preferred: Mapping[str, Any] | None = None) -> Body:
    """Validate a body, refusing each unknown field that would have changed the answer."""
    try:
        request = parse(model, body, preferred)
    except RequestError as error:
        if error.cause == "is not a known field" and error.param:
            hint = SamplingParams.hint_for(error.param.rpartition(".")[2])
            raise RequestError(f"is not a sampling parameter{hint}", error.param) from None
        raise
    extras = request.model_extra or {}
    unknown = [name for name, value in extras.items() if _is_unknown(model, name, value)]
    remedy = "give it as json_schema, regex, ebnf or structural_tag inside the sampling_params of /generate"
    if unknown:
        refuse_lookalikes({name: extras[name] for name in unknown}, remedy)
        logger.warning("ignored unknown request fields: %s", quote(unknown))
    if isinstance(request, GenerateRequest) and (variables := request.chat_template_kwargs):
        refuse_lookalikes({"chat_template_kwargs": {name: variables.get(name) for name in _NO_VARIABLES}}, remedy)
    return request


def _is_unknown(model: type[PromptRequest], name: str, value: Any) -> bool:
    if name in _HARMLESS or is_neutral(value) or (name, value) == ("beam_width", 1):
        return False
    if name in _UNSUPPORTED or name.startswith(_UNSUPPORTED_PREFIXES) or name in GenerateRequest.model_fields:
        raise RequestError("is not supported on this route", name)
    if model is GenerateRequest and name in SamplingParams.model_fields:
        raise RequestError("belongs inside sampling_params", name)
    if model is GenerateRequest and name in _FOREIGN_SAMPLING:
        raise RequestError("is not a field of /generate; limits and constraints go inside sampling_params", name)
    # Dropping a misspelt `sampling_params` or `json_schema` would give free text to one who asked for structure.
    hint = suggest(name, ("sampling_params", "json_schema", "structural_tag"))
    if model is GenerateRequest and hint:
        raise RequestError(f"is not a known field{hint}", name[:80])
    return True
