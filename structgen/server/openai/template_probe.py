"""Finding out what a chat template can do, by rendering small conversations with it."""

import json
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from structgen.engine.async_engine import ChatProfile
from structgen.engine.errors import RequestError
from structgen.engine.wire.requests import ChatOptions
from structgen.server.backend import Backend
from structgen.server.openai.call_families import BY_FLAG, HERMES, MISTRAL
from structgen.server.openai.call_reader import CallReader
from structgen.server.openai.call_syntax import CallSyntax
from structgen_grammars.schema.styles.reading import likeliest_reading
from structgen_grammars.schema.styles.table import STYLES

Message = dict[str, Any]
# Where the text that came with some calls is kept: in their turn, in one before it, or before a word from the user.
TextPlace = Literal["beside", "before", "apart"]

_NAME, _ARGUMENTS = "probe_function", {"probe_flag": True, "probe_key": "probe_value"}
_SYSTEM = {"role": "system", "content": "probe_rules"}
_USER = {"role": "user", "content": "probe_question"}
_REMARK = {"role": "assistant", "content": "probe_remark"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_RESULT = {"role": "tool", "tool_call_id": "probe0000", "content": "probe_result"}
_PROPERTIES = {"probe_flag": {"type": "boolean"}, "probe_key": {"type": "string", "description": "A key."}}
_FUNCTION = {"name": _NAME, "description": "probe_use", "parameters": {"type": "object", "properties": _PROPERTIES}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_NUMBERED = {"type": "object", "properties": {"probe_key": {"enum": [1, 2], "default": 1}}}
_WITH_DEFAULT = [{"type": "function", "function": {**_FUNCTION, "parameters": _NUMBERED}}]


@dataclass(frozen=True)
class TemplateSkills:
    """The server writes into the messages whatever the template cannot render."""

    syntax: CallSyntax
    takes_system: bool
    lists_tools: bool
    lists_system_tools: bool  # It lists those that the system message has as JSON text, under `tools`.
    needs_text_defaults: bool  # It fails on a default that is no string, beside a list of choices.
    replays_calls: bool  # It renders past calls.
    replays_results: bool
    trained_to_call: bool  # The template or the operator says that the model knows some syntax for calls.
    one_call_a_turn: bool  # It refuses or drops a turn's further calls.
    text_place: TextPlace
    thought_key: str  # Under which it finds the thinking that led to some calls


async def probe_template(
    backend: Backend, profile: ChatProfile, parser_flag: str, *, has_styles: bool = True
) -> TemplateSkills:
    """A template whose calls are in none of our syntaxes is not shown the tools, since it would teach its own.

    Unless the grammar back end `has_styles`, only syntaxes with JSON arguments are looked for.
    """

    async def render(*messages: Message, tools: list[dict[str, Any]] | None = _TOOLS) -> str:
        try:
            return await backend.render_chat(list(messages), ChatOptions(tools=tools, is_probe=True))
        except RequestError:
            return ""

    call, candidates = _calling(_ARGUMENTS), BY_FLAG[parser_flag]
    if parser_flag == "auto" and not has_styles:
        candidates = tuple(syntax for syntax in candidates if syntax.style == "json")
    listing, replay = await render(_USER), await render(_USER, call, _RESULT)
    system_listing = await render({**_SYSTEM, "tools": json.dumps([_FUNCTION])}, _USER, tools=None)
    # Some templates take arguments only as text. Their past calls are then spelt by the server.
    spelt = replay or await render(_USER, _calling(json.dumps(_ARGUMENTS)), _RESULT)
    shown = next((syntax for syntax in candidates if _is_read_back(syntax, spelt)), None)
    if shown is None and "probe_value" not in spelt:
        shown = _hinted(candidates, profile, lists="probe_use" in listing + system_listing)
    if shown is None and HERMES in candidates and '<tool_call>{"name":' in "".join((listing + spelt).split()):
        shown = HERMES  # It only describes the syntax, or puts other whitespace in it.
    trusted = shown is not None or parser_flag != "auto"
    replays_calls = trusted and "probe_value" in replay and "probe_result" in replay
    replays_results = replays_calls or (shown is not None and "probe_result" in await render(_USER, _REMARK, _RESULT))
    if shown is None and parser_flag == "mistral" and "[ARGS]" in profile.added_tokens:
        shown = MISTRAL

    syntax = shown or candidates[0]
    thinks = await render(_USER, {**call, "thinking": "probe_thinking", "reasoning_content": "probe_usual"}, _RESULT)
    two_calls = await render(_USER, _calling(_ARGUMENTS, {"probe_key": "probe_other"}), _RESULT)
    after_system = await render(_SYSTEM, _USER, call, _RESULT) if replays_calls else await render(_SYSTEM, _USER)
    return TemplateSkills(
        syntax=syntax,
        takes_system="probe_rules" in after_system,
        lists_tools=trusted and _NAME in listing,
        lists_system_tools=trusted and _NAME not in listing and _NAME in system_listing,
        needs_text_defaults=bool(listing) and not await render(_USER, tools=_WITH_DEFAULT),
        replays_calls=replays_calls,
        replays_results=replays_results,
        trained_to_call=trusted or _NAME in listing + replay,
        one_call_a_turn=replays_calls and "probe_other" not in two_calls,
        text_place=await _text_place(render, syntax) if replays_calls else "beside",
        thought_key="thinking" if "probe_thinking" in thinks else "reasoning_content",
    )


async def _text_place(render: Callable[..., Awaitable[str]], syntax: CallSyntax) -> TextPlace:
    """The first place at which the text comes before the results, in one round of calls after another."""

    async def keeps(*turns: Message) -> bool:
        prompt = await render(_USER, *[*turns, _RESULT] * 2, _ANSWER, _USER)
        return prompt.rpartition("probe_result")[0].count("probe_remark") == 2

    call = _calling(_ARGUMENTS)
    if await keeps({**call, **_REMARK}):
        return "beside"
    # Some templates end the text's turn and open none for the calls.
    between = (await render(_USER, _REMARK, call, _RESULT)).partition("probe_remark")[2].partition(syntax.trigger)[0]
    is_cut_off = between and f"probe_remark{between}" in await render(_USER, _REMARK, _USER)
    return "before" if not is_cut_off and await keeps(_REMARK, call) else "apart"


def _calling(*arguments: Any) -> Message:
    calls = [
        {"id": f"probe000{index}", "type": "function", "function": {"name": _NAME, "arguments": given}}
        for index, given in enumerate(arguments)
    ]
    return {"role": "assistant", "tool_calls": calls}


def _is_read_back(syntax: CallSyntax, prompt: str) -> bool:
    """Whether the call that the template has spelt reads, in this syntax, as the call that it was given."""
    before = prompt.partition("probe_value")[0]
    start = before.rfind(syntax.trigger)
    pieces = CallReader(syntax, [_NAME], "nothing").push(prompt[start:]) if start >= 0 else []
    if len(pieces) < 2 or pieces[0].kind != "call":
        return False
    try:
        text = pieces[1].text
        value = json.loads(text) if syntax.style == "json" else likeliest_reading(text, STYLES[syntax.style])[0]
    except ValueError:
        return False
    return bool(value == _ARGUMENTS)


def _hinted(candidates: Collection[CallSyntax], profile: ChatProfile, *, lists: bool) -> CallSyntax | None:
    """For a template that renders no calls, but lists tools or names a trigger: the model has a token for its own."""
    known = (syntax for syntax in candidates if syntax.trigger in profile.added_tokens)
    return next((syntax for syntax in known if lists or syntax.trigger in profile.template), None)
