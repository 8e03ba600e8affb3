"""Fields that the routes do not implement. One is ignored only if honouring it would give the same answer."""

# ruff: noqa: SIM905 (long lists of names read better as words)

import logging
from collections.abc import Iterator
from typing import Any, TypeVar

from structgen.engine.errors import RequestError
from structgen.engine.wire.lookalikes import is_neutral, refuse_lookalikes
from structgen.engine.wire.requests import GenerateRequest
from structgen.engine.wire.validation import WireModel, parse, quote, suggest
from structgen.server.openai.requests import ChatRequest, CompletionRequest, EmbeddingRequest

logger = logging.getLogger(__name__)

Body = TypeVar("Body", ChatRequest, CompletionRequest, EmbeddingRequest)

_HARMLESS = frozenset(
    "conversation_id custom_labels external_trace_header guided_decoding_backend kv_hints length_penalty log_metrics "
    "metadata mm_hashes no_logs prediction priority received_time routed_dp_rank routing_key safety_identifier "
    "service_tier session_id store user".split()
)
_HARMLESS_PREFIXES = ("prompt_cache_",)

_UNSUPPORTED = frozenset(
    "allowed_token_ids audio audio_data bad_words beam_width best_of chat_template choice documents function_call "
    "functions grammar guided_whitespace_pattern input_embeds logits_processors logprob_token_ids max_thinking_tokens "
    "mm_processor_kwargs modalities moderation prompt_embeds prompt_logprobs require_reasoning schema session_params "
    "suffix token_ids_logprob_rows truncate_prompt_tokens use_beam_search video_data watermark "
    "web_search_options".split()
).union(*(body.model_fields for body in (GenerateRequest, ChatRequest, CompletionRequest, EmbeddingRequest)))
_UNSUPPORTED_PREFIXES = ("bootstrap_", "return_")

# Other servers' defaults that are not null, false or empty.
_DEFAULTS: dict[str, list[Any]] = {
    "beam_width": [1],
    "best_of": [1],
    "function_call": ["none", "auto"],
    "logprob_start_len": [-1],
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
    "top_logprobs": [0],
    "top_logprobs_num": [0],
}
_ALWAYS_ON = ("include_reasoning", "separate_reasoning", "stream_reasoning")
_INSTEAD = {
    "choice": "use structured_outputs.choice",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "grammar": "use ebnf",
    "image_data": "use an image_url part of a chat message",
    "sampling_params": "its keys go at the top level",
    "schema": "use response_format",
}
# Refused even among free-form keys, where a `schema` or a `response_format` may well be meant for the template.
_ENGINES_OWN = "guided_choice guided_grammar guided_json guided_regex structural_tag structured_outputs".split()
# Dropping a misspelling of these would give free text to one who asked for structure.
_STRUCTURE = sorted([*_ENGINES_OWN, "json_schema", "response_format", "tool_choice"])
_REMEDY = "give it at the top level of the body, as response_format or structured_outputs"


def parse_request(model: type[Body], body: dict[str, Any]) -> Body:
    """Validate a body, refusing each unknown field that would have changed the answer."""
    request = parse(model, body)
    unknown = {name: value for name, value in (request.model_extra or {}).items() if _is_unknown(model, name, value)}
    if unknown:
        refuse_lookalikes(unknown, _REMEDY)
        logger.warning("ignored unknown request fields: %s", quote(list(unknown)))
    for place, fields in _free_form_objects(request):
        if named := {name: fields[name] for name in _ENGINES_OWN if name in fields}:
            refuse_lookalikes({place: named}, _REMEDY)
    return request


def _free_form_objects(request: WireModel) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those whose keys are the caller's or the template's."""
    if isinstance(metadata := (request.model_extra or {}).get("metadata"), dict):
        yield "metadata", metadata
    if isinstance(request, ChatRequest):
        yield "chat_template_kwargs", request.chat_template_kwargs
        for index, message in enumerate(request.messages):
            if message.model_extra:
                yield f"messages[{index}]", message.model_extra


def _is_unknown(model: type[WireModel], name: str, value: Any) -> bool:
    if name == "add_special_tokens" or name in _ALWAYS_ON:
        fixed = name in _ALWAYS_ON or model is not ChatRequest  # A chat template brings its own special tokens.
        if value is not fixed:
            raise RequestError(f"can only be {quote(fixed)}", name)
        return False
    if name in _HARMLESS or name.startswith(_HARMLESS_PREFIXES) or is_neutral(value):
        return False
    if value in _DEFAULTS.get(name, ()):
        return False
    if name in _UNSUPPORTED or name.startswith(_UNSUPPORTED_PREFIXES):
        instead = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise RequestError(f"is not supported on this route{instead}", name[:80])
    if hint := suggest(name, _STRUCTURE):
        raise RequestError(f"is not a known field{hint}", name[:80])
    return True
