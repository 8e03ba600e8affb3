"""Finding out what a chat template can do, by rendering small conversations with it."""

from dataclasses import dataclass
from typing import Any

from structgen.engine.async_engine import ChatProfile
from structgen.engine.errors import RequestError
from structgen.engine.wire.requests import ChatOptions
from structgen.server.backend import Backend
from structgen.server.openai.call_syntax import BY_FLAG, HERMES, MISTRAL, CallSyntax

_ID = "probe0001"
_SYSTEM = {"role": "system", "content": "probe_rules"}
_USER = {"role": "user", "content": "probe_question"}
_FUNCTION = {"name": "probe_function", "arguments": {"probe_key": "probe_value"}}
_CALL = {"role": "assistant", "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "probe_result"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe_function", "description": "A tool.", "parameters": _PARAMETERS},
}


@dataclass(frozen=True)
class TemplateSkills:
    """The server writes into the messages whatever the template cannot render."""

    syntax: CallSyntax
    takes_system: bool
    lists_tools: bool
    replays_calls: bool  # It renders past calls and their results.
    trained_to_call: bool  # The template or the operator says that the model knows some syntax for calls.


async def probe_template(backend: Backend, profile: ChatProfile, parser_flag: str) -> TemplateSkills:
    """A template whose calls are in none of our syntaxes is not shown the tools, since it would teach its own."""

    async def render(*messages: dict[str, Any], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return await backend.render_chat(list(messages), ChatOptions(tools=tools))
        except RequestError:
            return ""

    listing = await render(_USER, tools=[_TOOL])
    replay = await render(_USER, _CALL, _RESULT, tools=[_TOOL])
    candidates = BY_FLAG[parser_flag]
    shown = next((syntax for syntax in candidates if _is_shown(syntax, listing, replay)), None)
    trusted = shown is not None or parser_flag != "auto"
    if shown is None and parser_flag == "mistral" and "[ARGS]" in profile.added_tokens:
        shown = MISTRAL
    return TemplateSkills(
        syntax=shown or candidates[0],
        takes_system="probe_rules" in await render(_SYSTEM, _USER),
        lists_tools=trusted and "probe_function" in listing,
        replays_calls=trusted and "probe_value" in replay and "probe_result" in replay,
        trained_to_call=trusted or "probe_function" in listing + replay,
    )


def _is_shown(syntax: CallSyntax, listing: str, replay: str) -> bool:
    call = syntax.opening + syntax.head("probe_function") + '{"probe_key"'
    if call in replay.replace(f"[CALL_ID]{_ID}", ""):
        return True
    # Some templates only describe the syntax, or put other whitespace in it.
    return syntax is HERMES and '<tool_call>{"name":' in "".join((listing + replay).split())
