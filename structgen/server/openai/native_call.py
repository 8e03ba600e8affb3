"""One call of the native /generate on behalf of an OpenAI request."""

import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

from structgen.engine.errors import EngineError, RequestError
from structgen.engine.wire.requests import ChatOptions, GenerateOptions
from structgen.engine.wire.sampling_params import CONSTRAINT_FIELDS, SamplingParams
from structgen.server.exchange import Exchange
from structgen.server.openai.envelope import Envelope
from structgen.server.openai.output_grammar import OutputGrammar
from structgen.server.openai.requests import GenerationRequest
from structgen.server.openai.served_model import ServedModel
from structgen.server.openai.stated_constraint import stated_constraint

# Each sampling parameter's names in a request. The first that is given counts.
_NAMES = {
    **{name: (name,) for name in SamplingParams.model_fields if name not in CONSTRAINT_FIELDS},
    "max_new_tokens": ("max_completion_tokens", "max_tokens", "max_new_tokens"),
    "min_new_tokens": ("min_tokens", "min_new_tokens"),
    "no_stop_trim": ("include_stop_str_in_output", "no_stop_trim"),
    "sampling_seed": ("seed", "sampling_seed"),
}
_PASSED_ON = ("cache_salt", "custom_logit_processor", "extra_key", "lora_path", "source", "stream")


class NativeCall:
    """Holds the native body, to which a route adds its prompt, and gives errors the request's own field names."""

    def __init__(self, request: GenerationRequest, served: ServedModel, id_prefix: str) -> None:
        self.params: dict[str, Any] = {}
        self.fields: dict[str, str] = {"sampling_params.max_new_tokens": "max_tokens"}  # Native name: the request's.
        for native, names in _NAMES.items():
            if given := [name for name in names if name in request.model_fields_set]:
                # A client that serialises a default under one name may have set the other.
                name = next((name for name in given if getattr(request, name)), given[0])
                self.params[native], self.fields[f"sampling_params.{native}"] = getattr(request, name), name
        self._preferred = served.preferred_params
        self.answer = stated_constraint(request)
        # A model that opens with "{" and is denied its line break goes on with a token such as '":', a spoilt key.
        if self.answer and self.answer.is_any_object and served.allows_flexible and "whitespace" not in self.settings:
            self.params["whitespace"] = "flexible"
        self.envelope = Envelope(request, served, id_prefix, self.settings.get("n", 1))
        self.body = {name: getattr(request, name) for name in _PASSED_ON}
        self.body["prediction"] = request.prediction and request.prediction.text
        self.body["rid"] = request.rid or self.envelope.id
        if request.request_id and not request.rid:
            self.fields["rid"] = "request_id"
        if adapter := served.adapter_in(request.model):
            if request.lora_path and request.lora_path != adapter:
                raise RequestError("names another adapter than model does", "lora_path")
            self.body["lora_path"] = adapter

    @property
    def settings(self) -> dict[str, Any]:
        """The sampling parameters that the request or the operator has set."""
        return {**self._preferred, **self.params}

    async def send(self, exchange: Exchange, grammar: OutputGrammar, chat: ChatOptions | None = None) -> Any:
        """The native reply or replies, or an async iterator of native events that carry deltas."""
        options = GenerateOptions(
            chat=chat or ChatOptions(),
            constraint=grammar.constraint,
            constraint_param=grammar.param,
            incremental=True,
            token_bytes=True,
            thinking=grammar.thinking,
            shield=grammar.readers.shield if grammar.tools else None,
            is_native=False,
        )
        try:
            reply = await exchange.generate({**self.body, "sampling_params": self.params}, options)
        except EngineError as error:
            raise renamed(grammar.builder.located(error), self.fields) from None
        return reply if isinstance(reply, dict | list) else self._follow(reply)

    async def _follow(self, events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[dict[str, Any]]:
        try:
            async for event in events:
                yield event
        except EngineError as error:
            raise renamed(error, self.fields) from None


def prompt_field(prompts: str | list[Any]) -> str:
    """The native field for OpenAI's `prompt` or `input`."""
    return "text" if isinstance(prompts, str) or not prompts or isinstance(prompts[0], str) else "input_ids"


def renamed(error: EngineError, fields: Mapping[str, str]) -> EngineError:
    """The error with the start of its `param` replaced as `fields` says."""
    param = error.param
    if param is None:
        return error
    ends = [match.start() for match in re.finditer(r"[.\[]|$", param)]
    known = next((param[:end] for end in reversed(ends) if param[:end] in fields), None)
    param = param.removeprefix("sampling_params.") if known is None else fields[known] + param[len(known) :]
    return type(error)(error.cause, param, error.status, error.details)
