"""Turning a request's messages into turns that the model's chat template can render."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from structgen.engine.intake.prompts import check_data, check_turns
from structgen.server.openai import embedded_json
from structgen.server.openai.call_syntax import CallSyntax
from structgen.server.openai.requests import ChatMessage, PastToolCall, RefusalPart, ThinkingPart
from structgen.server.openai.template_probe import TemplateSkills
from structgen.server.openai.tools import ToolUse

_SYSTEM_ROLES = ("system", "developer")
# Wording for a model that never learnt to call, tried on SmolLM2. Told of <tool_response>, it writes its calls in one.
_WHEN_TO_ANSWER = "If you need none, or already have its result, answer in plain words."
_NEXT_CALL = "That is done. Now call the next function."
_NEXT_JSON = "Do not repeat that call. Unless you need another function, reply with the facts as JSON: {...}"
_NEXT_TEXT = "Now answer in plain words, unless you need another function."


class Turn(NamedTuple):
    """A native message, and the place in the request's messages of the one that it was made from."""

    message: dict[str, Any]
    origin: int


def fit_conversation(
    messages: list[ChatMessage], tools: ToolUse | None, skills: TemplateSkills, note: str = "", *, in_json: bool = False
) -> list[Turn]:
    """What the template has no words for (tools, calls, results or a system turn) becomes plain text.

    `note` ends the system turn. `in_json` says that an answer is held to a schema.
    """
    arguments = [call.function.arguments for message in messages for call in message.tool_calls]
    check_turns(len(messages) + len(arguments) * skills.syntax.one_call_a_turn)
    check_data([arguments, tools and tools.listed])
    if skills.replays_calls:
        embedded_json.check_count(arguments, "messages")
        turns = [Turn(one, i) for i, message in enumerate(messages) for one in _with_calls(message, skills.syntax)]
    else:
        turns = list(_as_text(messages, skills))
    if tools is not None and not skills.lists_tools:
        _add_to_system_turn(turns, _instructions(tools, skills))
    if tools is not None and not skills.trained_to_call and messages[-1].role == "tool":
        # Left with a result alone, such a model makes the same call again.
        cue = _NEXT_CALL if tools.required else _NEXT_JSON if in_json else _NEXT_TEXT
        turns[-1].message["content"].append(_text(cue))
    if note:
        _add_to_system_turn(turns, note)
    unrendered = (() if skills.takes_system else _SYSTEM_ROLES) + (() if skills.replays_calls else ("tool",))
    return _give_to_user(turns, unrendered)


def _plain(message: ChatMessage) -> dict[str, Any]:
    native = {**(message.model_extra or {}), "role": message.role}
    if not isinstance(message.content, list):
        return {**native, "content": message.refusal if message.refusal and not message.content else message.content}
    if thoughts := [part.thought() for part in message.content if isinstance(part, ThinkingPart)]:
        native["reasoning_content"] = native.get("reasoning_content") or "".join(thoughts)
    said = (part for part in message.content if not isinstance(part, ThinkingPart))
    parts = [_text(part.refusal) if isinstance(part, RefusalPart) else part.model_dump() for part in said]
    return {**native, "content": parts}


def _with_calls(message: ChatMessage, syntax: CallSyntax) -> Iterator[dict[str, Any]]:
    """Templates test for the key `tool_calls`, so a turn without calls must not have it."""
    native = _plain(message)
    if message.tool_call_id is not None:
        native["tool_call_id"] = _fit_id(message.tool_call_id, syntax)
    calls = [
        {
            "id": _fit_id(call.id, syntax),
            "type": "function",
            "function": {"name": call.function.name, "arguments": _parsed(call.function.arguments)},
        }
        for call in message.tool_calls
    ]
    if not calls:
        yield native
    elif syntax.one_call_a_turn:
        yield from ({**native, "tool_calls": [call]} for call in calls)
    else:
        yield {**native, "tool_calls": calls}


def _fit_id(call_id: str, syntax: CallSyntax) -> str:
    if syntax.id_length is None or (len(call_id) == syntax.id_length and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[: syntax.id_length]


def _parsed(arguments: str | dict[str, Any]) -> Any:
    """Templates want an object. Arguments that were cut short stay text."""
    try:
        return embedded_json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _as_text(messages: list[ChatMessage], skills: TemplateSkills) -> Iterator[Turn]:
    """A small model that never learnt to call repeats any call that it sees itself make, for ever.

    So it is told of each answered call beside the result, and not in a turn of its own.
    """
    answered = {message.tool_call_id for message in messages}
    labels: dict[str | None, str] = {}
    for origin, message in enumerate(messages):
        native, calls = _plain(message), [_spelt(call) for call in message.tool_calls]
        ids = [call.id for call in message.tool_calls]
        if message.role == "tool":
            label = [_text(labels[message.tool_call_id])] if message.tool_call_id in labels else []
            native["content"] = [_text("<tool_response>"), *label, *_parts(native), _text("</tool_response>")]
        elif calls and (skills.trained_to_call or len(answered.intersection(ids)) < len(ids)):
            native["content"], labels = [*_parts(native), _text(skills.syntax.spell(calls))], {}
        elif calls:
            labels = {id_: f"{name}({value}) returned:" for id_, (name, value) in zip(ids, calls, strict=True)}
            if not native["content"]:
                continue
        yield Turn(native, origin)


def _spelt(call: PastToolCall) -> tuple[str, str]:
    name, arguments = call.function.name, call.function.arguments
    return name, (arguments or "{}") if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _instructions(tools: ToolUse, skills: TemplateSkills) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.listed)
    example = tools.syntax.spell([("function_name", '{"parameter": "value"}')])
    closing = (
        "Its result comes back between <tool_response> and </tool_response>. "
        "When you have what you need, answer the user."
        if skills.trained_to_call
        else _WHEN_TO_ANSWER
    )
    return f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}\n\n{closing}"


def _add_to_system_turn(turns: list[Turn], text: str) -> None:
    first = turns[0].message
    if first["role"] in _SYSTEM_ROLES:
        first["content"] = [*_parts(first), _text(f"\n{text}")]
    else:
        turns.insert(0, Turn({"role": "system", "content": text}, 0))


def _give_to_user(turns: list[Turn], roles: tuple[str, ...]) -> list[Turn]:
    """Turns of these roles join the user's beside them, since many templates insist that the speakers alternate."""
    joined: list[Turn] = []
    after_given = False
    for message, origin in turns:
        given = message["role"] in roles
        if given:
            message = {"role": "user", "content": message["content"]}
        if (given or after_given) and joined and message["role"] == joined[-1].message["role"] == "user":
            parts = _parts(joined.pop().message)
            parts += _parts(message)  # In place, or a long run of turns would be copied once for each.
            message = {"role": "user", "content": parts}
        joined.append(Turn(message, origin))
        after_given = given
    return joined


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message["content"] or []
    return content if isinstance(content, list) else [_text(content)]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
