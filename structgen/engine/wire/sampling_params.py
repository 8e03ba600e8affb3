"""The `sampling_params` object of a request."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from structgen.engine.wire.sizes import outweighs
from structgen.engine.wire.validation import Items, Table, Text, WireModel, quote, suggest

CONSTRAINT_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag")
MAX_STOPS = 32
MAX_STOP_CHARS = 4096
MAX_PARAM_SIZE = 1_200_000  # More tokens than any vocabulary has, at 4 for each.

TokenId = Annotated[int, Field(ge=0)]
JsonText = Text | dict[str, Any]
_Scalar = Text | bool | int | float | None
_Stop = Annotated[Text, Field(max_length=MAX_STOP_CHARS)]
_Stops = _Stop | Annotated[Items[_Stop], Field(max_length=MAX_STOPS)]


class SamplingParams(WireModel):
    """How tokens are chosen, what constrains them and when the output ends."""

    null_is_a_value: ClassVar[frozenset[str]] = frozenset({"max_new_tokens"})

    temperature: float = Field(default=1.0, ge=0, description="Divides the logits. Below 1e-6 is greedy.")
    top_p: float = Field(default=1.0, ge=0, le=1, description="Keep the likeliest tokens up to this total.")
    top_k: int = Field(default=-1, ge=-1, description="Keep the k likeliest tokens. -1 and 0 are off.")
    min_p: float = Field(default=0.0, ge=0, le=1, description="Drop tokens below this share of the likeliest.")
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0, le=2)
    logit_bias: Table[int | str, Annotated[float, Field(ge=-1e30, le=1e30)]] = Field(
        default_factory=dict, description="Token id to a number that is added to its logit."
    )
    sampling_seed: int | None = Field(default=None, ge=-(2**63), lt=2**63, description="Makes the draws repeatable.")
    n: int = Field(default=1, ge=1, le=4096, description="Independent samples for each prompt.")
    custom_params: Table[str, _Scalar | Items[_Scalar] | Table[str, _Scalar]] | None = Field(
        default=None, description="Handed to the request's custom logit processor."
    )

    max_new_tokens: int | None = Field(
        default=None,
        ge=0,
        description="Output limit. Null is the room left in the context; absent is 128, or that room if constrained.",
    )
    min_new_tokens: int = Field(default=0, ge=0, description="No stop token until this many tokens exist.")
    thinking_token_budget: int | None = Field(default=None, ge=0, description="The most tokens that a thought gets.")
    use_remaining_context: bool = Field(default=False, description="An absent limit is the room left in the context.")
    stop: _Stops = Field(default_factory=list, description="Strings that end the output.")
    stop_regex: _Stops = Field(default_factory=list, description="Patterns that end the output.")
    stop_token_ids: Items[TokenId] = Field(default_factory=list, description="Tokens that end the output, beside EOS.")
    no_stop_trim: bool = Field(default=False, description="Keep the stop string, match or token in the text.")
    ignore_eos: bool = Field(default=False, description="Neither EOS nor stop_token_ids ends the output.")
    skip_special_tokens: bool = Field(default=True, description="Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = Field(default=True, description="Fast tokenizers add no spaces either way.")
    stream_interval: int | None = Field(default=None, ge=1, description="Tokens between stream events.")

    json_schema: JsonText | bool | None = Field(default=None, description="The output is JSON valid under this schema.")
    regex: Text | None = Field(default=None, description="The whole output matches this pattern.")
    ebnf: Text | None = Field(default=None, description="The whole output derives from this grammar, in GBNF or Lark.")
    structural_tag: JsonText | None = Field(default=None, description="Free text with constrained spans.")
    whitespace: Literal["standard", "compact", "flexible"] = "standard"
    key_order: Literal["schema", "any"] = "schema"
    extra_keys: bool = Field(default=False, description="Allow every undeclared key that the schema allows.")
    finish_within_budget: bool = Field(default=False, description="Steer to a valid ending before the token limit.")

    @model_validator(mode="before")
    @classmethod
    def _add_server_defaults(cls, data: Any, info: ValidationInfo) -> Any:
        """The context of the validation holds the server's preferred parameters."""
        if not info.context or not isinstance(data, dict):
            return data
        # A request's own budget asks for thinking, and the server's only limits it.
        preferred = {name: value for name, value in info.context.items() if name != "thinking_token_budget"}
        return {**preferred, **cls._drop_nulls(data)}  # type: ignore[operator]

    @field_validator("top_k")
    @classmethod
    def _read_top_k(cls, top_k: int) -> int:
        return top_k or -1

    @field_validator("logit_bias")
    @classmethod
    def _check_bias_keys(cls, bias: dict[int | str, float]) -> dict[int | str, float]:
        for key in bias:
            if not (str(key).isascii() and str(key).isdigit() and len(str(key)) < 10):
                raise ValueError(f"the key {quote(key)} is not a token id")
        return bias

    @field_validator("custom_params", "stop_token_ids", mode="before")
    @classmethod
    def _check_size(cls, value: Any) -> Any:
        """These go to the core in one piece."""
        if value and outweighs(value, MAX_PARAM_SIZE, 4):
            raise ValueError(f"is too large: it may hold {MAX_PARAM_SIZE // 4} values or {MAX_PARAM_SIZE} characters")
        return value

    @cached_property
    def stop_token_set(self) -> frozenset[int]:
        """Built once: it may be as large as the vocabulary, and thousands of samples may share it."""
        return frozenset(self.stop_token_ids)

    @cached_property
    def bias_by_id(self) -> dict[int, float]:
        """`logit_bias` with integer keys, likewise built once."""
        return {int(key): bias for key, bias in self.logit_bias.items()}

    @classmethod
    def hint_for(cls, name: str) -> str:
        """The tail of the message about an unknown parameter."""
        elsewhere = {"max_tokens": "max_new_tokens", "seed": "sampling_seed", "choice": "regex", "grammar": "ebnf"}
        return suggest(elsewhere.get(name, name), cls.model_fields)
