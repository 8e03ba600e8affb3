"""Turning a request's messages into turns that the model's chat template can render."""

import json
from typing import Any

from structgen.engine.intake.prompts import check_data, check_turns
from structgen.server.openai import embedded_json, past_calls
from structgen.server.openai.requests import ChatMessage
from structgen.server.openai.template_probe import TemplateSkills
from structgen.server.openai.tools import ToolUse
from structgen.server.openai.turns import Turn, parts_of, text_part

_SYSTEM_ROLES = ("system", "developer")
_WHEN_DONE = "When you have what you need, answer the user."
# Wording for a model that never learnt to call, tried on SmolLM2. Told of <tool_response>, it writes its calls in one.
_WHEN_TO_ANSWER = "If you need none, or already have its result, answer in plain words."
_NEXT_CALL = "That is done. Now call the next function."
_NEXT_JSON = "Do not repeat that call. Unless you need another function, reply with the facts as JSON: {...}"
_NEXT_TEXT = "Now answer in plain words, unless you need another function."


def fit_conversation(
    messages: list[ChatMessage], tools: ToolUse | None, skills: TemplateSkills, note: str = "", *, in_json: bool = False
) -> list[Turn]:
    """What the template has no words for (tools, calls, results or a system turn) becomes plain text.

    `note` ends the system turn. `in_json` says that an answer is held to a schema.
    """
    arguments = [call.function.arguments for message in messages for call in message.tool_calls]
    check_turns(len(messages) + len(arguments) * skills.one_call_a_turn)
    check_data([arguments, tools and tools.listed])
    if skills.replays_calls or skills.syntax.style != "json":
        embedded_json.check_count(arguments, "messages")
    turns = list((past_calls.as_calls if skills.replays_calls else past_calls.as_text)(messages, skills))
    if tools is not None and skills.lists_system_tools:
        listing = json.dumps([tool["function"] for tool in tools.listed], ensure_ascii=False)
        _system_turn(turns)["tools"] = listing
    elif tools is not None and not skills.lists_tools:
        _add_to_system_turn(turns, _instructions(tools, skills))
    if tools is not None and not skills.trained_to_call and messages[-1].role == "tool":
        # Left with a result alone, such a model makes the same call again.
        cue = _NEXT_CALL if tools.required else _NEXT_JSON if in_json else _NEXT_TEXT
        turns[-1].message["content"].append(text_part(cue))
    if note:
        _add_to_system_turn(turns, note)
    unrendered = (() if skills.takes_system else _SYSTEM_ROLES) + (() if skills.replays_results else ("tool",))
    return _give_to_user(turns, unrendered)


def template_tools(tools: ToolUse | None, skills: TemplateSkills) -> list[dict[str, Any]] | None:
    """The tools as the chat template is given them, if it is."""
    if tools is None or not skills.lists_tools:
        return None
    return list(map(_with_text_defaults, tools.listed)) if skills.needs_text_defaults else tools.listed


def _with_text_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    schema = tool["function"]["parameters"]
    if not isinstance(schema.get("properties"), dict):
        return tool
    properties = dict(schema["properties"])
    for name, own in properties.items():
        if isinstance(own, dict) and own.keys() & {"enum", "oneOf"} and not isinstance(own.get("default", ""), str):
            properties[name] = {**own, "default": json.dumps(own["default"], ensure_ascii=False)}
    return {**tool, "function": {**tool["function"], "parameters": {**schema, "properties": properties}}}


def _instructions(tools: ToolUse, skills: TemplateSkills) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.listed)
    example = tools.syntax.spell([("function_name", {"parameter": "value"})])
    closing = _WHEN_DONE if skills.trained_to_call else _WHEN_TO_ANSWER
    if skills.trained_to_call and not skills.replays_results:
        closing = f"Its result comes back between <tool_response> and </tool_response>. {closing}"
    return f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}\n\n{closing}"


def _system_turn(turns: list[Turn]) -> dict[str, Any]:
    if turns[0].message["role"] not in _SYSTEM_ROLES:
        turns.insert(0, Turn({"role": "system", "content": ""}, 0))
    return turns[0].message


def _add_to_system_turn(turns: list[Turn], text: str) -> None:
    first = _system_turn(turns)
    first["content"] = [*parts_of(first), text_part(f"\n{text}")] if first["content"] else text


def _give_to_user(turns: list[Turn], roles: tuple[str, ...]) -> list[Turn]:
    """Turns of these roles join the user's beside them, since many templates insist that the speakers alternate."""
    joined: list[Turn] = []
    after_given = False
    for message, origin in turns:
        given = message["role"] in roles
        if given:
            message = {"role": "user", "content": message["content"]}
        if (given or after_given) and joined and message["role"] == joined[-1].message["role"] == "user":
            parts = parts_of(joined.pop().message)
            parts += parts_of(message)  # In place, or a long run of turns would be copied once for each.
            message = {"role": "user", "content": parts}
        joined.append(Turn(message, origin))
        after_given = given
    return joined
