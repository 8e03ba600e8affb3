"""The body and the reply of /extract."""

from typing import Annotated, Any, ClassVar, NotRequired

import orjson
from pydantic import Field
from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

from structgen.client import exact_json
from structgen.client.extract.documents import Document, ImageData
from structgen.client.extract.extraction import ExtractOptions
from structgen.client.extract.result import Result
from structgen.engine.wire.replies import FieldReport
from structgen.engine.wire.sampling_params import JsonText, SamplingParams
from structgen.engine.wire.validation import Items, Text, WireModel

MAX_SHOTS = 64  # Each one that does not fit the context costs a count of the whole prompt.


class LabelledText(WireModel):
    """A text and its right record."""

    null_is_a_value: ClassVar[frozenset[str]] = frozenset({"value"})
    text: Text
    value: Any


_Pair = Annotated[list[Any], Field(min_length=2, max_length=2)]


class ExtractRequest(WireModel):
    """A document, its schema, and the options of the Python client's `extract`."""

    text: Text = Field(default="", description="The document. It may be empty beside an image.")
    json_schema: JsonText = Field(description="The schema of the record, as an object or as JSON text.")
    images: Items[Text] = Field(default_factory=list, description="As `image_data` of /generate.")
    stream: bool = Field(default=False, description="Reply with server-sent events.")

    instructions: Text = Field(default="", description="Added to the prompt.")
    examples: Items[LabelledText | _Pair] = Field(default_factory=list, description="Worked examples.")
    shots: int | None = Field(
        default=None, ge=1, le=MAX_SHOTS, description="Show only this many examples, those most like the text."
    )
    locale: Text | None = Field(default=None, description="How the text writes dates and numbers, such as en-GB.")
    sampling_params: SamplingParams | None = Field(
        default=None, description="As for /generate, with no constraint and no `n`. The temperature defaults to 0."
    )
    chunk_tokens: int | None = Field(default=None, ge=1, description="Split documents longer than this.")
    lora_path: Text | None = Field(default=None, description="The name of a loaded adapter.")
    chat_template_kwargs: dict[str, Any] | None = Field(default=None, description="Variables for the chat template.")
    thinking_token_budget: int | None = Field(
        default=None, ge=0, description="Let the model think first, for at most this many tokens."
    )

    def document(self) -> Document:
        """Its images are marked as ready, or the client would take them for the names of files to read."""
        return Document(self.text, [ImageData(image) for image in self.images])

    def options(self) -> dict[str, Any]:
        """The options that were given, so that the client's defaults hold for the rest."""
        options = self.model_dump(include=set(ExtractOptions.__annotations__) - {"examples"}, exclude_unset=True)
        pairs = [(one.text, one.value) if isinstance(one, LabelledText) else one for one in self.examples]
        return {**options, "examples": pairs}


class OtherOption(TypedDict):
    value: Any
    probability: float


class PageBox(TypedDict):
    page: int
    left: float
    top: float
    right: float
    bottom: float


class ExtractedField(FieldReport):
    """The client's field report. Only a client that has read the file itself gives `page`, `boxes` or `attachment`."""

    page: NotRequired[int]
    boxes: NotRequired[list[PageBox]]
    attachment: NotRequired[str]
    alternatives: NotRequired[list[OtherOption]]
    doubtful: NotRequired[str]


class ExtractReply(TypedDict):
    """A record. In a stream, all but the last are `partial`: not validated, and with no field reports yet."""

    value: Any
    fields: list[ExtractedField]
    confidence: float
    text: str
    steered: bool
    partial: bool
    notices: list[str]
    reasoning_content: NotRequired[str]


def reply_of(result: Result, notices: list[str]) -> ExtractReply:
    """What is sent for a result."""
    value: Any = result.value
    if not result.partial:  # Written from the text, which has every digit, and on one line, as an event must be.
        value = orjson.Fragment(exact_json.dumps(exact_json.loads(result.text)).encode(errors="backslashreplace"))
    fields: Any = result.fields
    reply: ExtractReply = {
        "value": value,
        "fields": fields,
        "confidence": result.confidence,
        "text": result.text.encode(errors="backslashreplace").decode(),
        "steered": result.steered,
        "partial": result.partial,
        "notices": notices,
    }
    if result.reasoning_content:
        reply["reasoning_content"] = result.reasoning_content
    return reply
