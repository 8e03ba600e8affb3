"""A conversation's past calls and their results, in a form that the chat template loses nothing of."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from structgen.server.openai import embedded_json
from structgen.server.openai.call_syntax import CallSyntax
from structgen.server.openai.requests import ChatMessage, PastToolCall
from structgen.server.openai.template_probe import TemplateSkills
from structgen.server.openai.turns import Turn, native_message, parts_of, text_part

_GO_ON = "Go on."


def as_calls(messages: list[ChatMessage], skills: TemplateSkills) -> list[Turn]:
    """For a template that renders calls. It tests for the key `tool_calls`, so no other turn has that."""
    turns = [Turn(one, origin) for origin, message in enumerate(messages) for one in _with_calls(message, skills)]
    return list(_one_at_a_time(turns)) if skills.one_call_a_turn else turns


def as_text(messages: list[ChatMessage], skills: TemplateSkills) -> Iterator[Turn]:
    """A small model that never learnt to call repeats any call that it sees itself make, for ever.

    So it is told of each answered call beside the result, and not in a turn of its own.
    """
    answered = {message.tool_call_id for message in messages}
    labels: dict[str | None, str] = {}
    for origin, message in enumerate(messages):
        native, calls = native_message(message), message.tool_calls
        if message.role == "tool" and not skills.replays_results:
            label = [text_part(labels[message.tool_call_id])] if message.tool_call_id in labels else []
            native["content"] = [text_part("<tool_response>"), *label, *parts_of(native), text_part("</tool_response>")]
        elif calls and (skills.trained_to_call or len(answered.intersection(call.id for call in calls)) < len(calls)):
            syntax = skills.syntax
            given = ((c.function.name, _json_text(c) if syntax.style == "json" else _parsed(c, syntax)) for c in calls)
            native["content"], labels = [*parts_of(native), text_part(syntax.spell(given))], {}
        elif calls:
            labels = {call.id: f"{call.function.name}({_json_text(call)}) returned:" for call in calls}
            if not native["content"]:
                continue
        yield Turn(native, origin)


def _with_calls(message: ChatMessage, skills: TemplateSkills) -> Iterator[dict[str, Any]]:
    native, syntax = native_message(message), skills.syntax
    if message.tool_call_id is not None:
        native["tool_call_id"] = _fit_id(message.tool_call_id, syntax)
    if not message.tool_calls:
        yield native
        return
    if thought := native.get("reasoning_content"):
        native.setdefault(skills.thought_key, thought)
    if skills.text_place != "beside" and any(part != text_part("") for part in parts_of(native)):
        yield {"role": "assistant", "content": native["content"]}
        if skills.text_place == "apart":
            yield {"role": "user", "content": _GO_ON}
        native["content"] = None
    calls = [
        {
            "id": _fit_id(call.id, syntax),
            "type": "function",
            "function": {"name": call.function.name, "arguments": _parsed(call, syntax)},
        }
        for call in message.tool_calls
    ]
    yield {**native, "tool_calls": calls}


def _one_at_a_time(turns: list[Turn]) -> Iterator[Turn]:
    """Each call gets a turn just before its result, since such a template takes a result for that of the last call."""
    at = 0
    while at < len(turns):
        (message, origin), at = turns[at], at + 1
        if "tool_calls" not in message:
            yield Turn(message, origin)
            continue
        results: dict[str, deque[Turn]] = defaultdict(deque)
        while at < len(turns) and turns[at].message["role"] == "tool":
            results[turns[at].message["tool_call_id"]].append(turns[at])
            at += 1
        for call in message["tool_calls"]:
            yield Turn({**message, "tool_calls": [call]}, origin)
            message = {"role": "assistant", "content": None}
            if results[call["id"]]:
                yield results[call["id"]].popleft()
        yield from chain(*results.values())


def _fit_id(call_id: str, syntax: CallSyntax) -> str:
    if syntax.id_length is None or (len(call_id) == syntax.id_length and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[: syntax.id_length]


def _parsed(call: PastToolCall, syntax: CallSyntax) -> Any:
    """Templates want an object. Arguments that were cut short stay text, or in a style become its one member."""
    value = call.function.arguments
    with suppress(ValueError, RecursionError):
        value = embedded_json.loads(value or "{}") if isinstance(value, str) else value
    return value if isinstance(value, dict) or syntax.style == "json" else {"arguments": value}


def _json_text(call: PastToolCall) -> str:
    arguments = call.function.arguments
    return (arguments or "{}") if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
