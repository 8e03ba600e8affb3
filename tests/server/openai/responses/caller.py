"""Calls of /v1/responses that check each reply and event against the `openai` package's types."""

import json
import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.openai.puppet import CITY

CITY_TEXT = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}

_EVENT = TypeAdapter(ResponseStreamEvent)
_ITEM_EVENTS = (
    r"content_part.added (output_text.delta )*output_text.done content_part.done ",
    r"content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done ",
    r"reasoning_summary_part.added (reasoning_summary_text.delta )+reasoning_summary_text.done "
    r"reasoning_summary_part.done ",
    r"(function_call_arguments.delta )*function_call_arguments.done ",
)
_ORDER = re.compile(
    rf"created in_progress (output_item.added ({'|'.join(_ITEM_EVENTS)})output_item.done )*(completed|incomplete) "
)


def flat(tool):
    """A chat tool as this route takes it."""
    return {"type": "function", **tool["function"]}


def body_of(puppet, *pieces, **fields):
    arguments = puppet.saying(*pieces, **{"input": "Hello", "max_output_tokens": 200, **fields})
    return {**arguments.pop("extra_body"), **arguments}


def events_in(lines):
    """Each event is named for its type, and they are numbered."""
    lines = filter(None, lines)
    for number, name in enumerate(lines):
        event = json.loads(next(lines).removeprefix("data: "))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        _EVENT.validate_python(event, strict=True)
        yield event


def stream(puppet, body):
    response = puppet.server.http.post("/v1/responses", json={**body, "stream": True})
    assert response.status_code == 200, response.text
    return list(events_in(response.iter_lines()))


def text_of(item):
    return item["arguments"] if "arguments" in item else (item.get("content") or item["summary"])[0]["text"]


def said(response):
    return [(item["type"], text_of(item)) for item in response.to_dict()["output"]]


def respond(puppet, *pieces, **fields):
    """The reply, after checking that a stream's events come in order and add up to the same."""
    body = body_of(puppet, *pieces, **fields)
    reply = puppet.server.http.post("/v1/responses", json=body)
    assert reply.status_code == 200, reply.text
    whole, events = Response.model_validate(reply.json(), strict=True), stream(puppet, body)
    assert _ORDER.fullmatch("".join(event["type"].removeprefix("response.") + " " for event in events))
    for index, item in enumerate(events[-1]["response"]["output"]):
        added, *own, done = [event for event in events if event.get("output_index") == index]
        assert done["item"] == item
        assert {added["item"]["id"], *(event["item_id"] for event in own)} == {item["id"]}
        deltas = [event for event in own if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == text_of(item)
        if item["type"] == "message":
            assert [entry for event in deltas for entry in event["logprobs"]] == item["content"][0]["logprobs"]
    streamed = Response.model_validate(events[-1]["response"])
    assert (said(streamed), streamed.status, tokens_of(streamed)) == (said(whole), whole.status, tokens_of(whole))
    assert streamed.usage.output_tokens_details == whole.usage.output_tokens_details
    return whole


def tokens_of(response):
    """The tokens that each message has logprobs for."""
    messages = [item for item in response.output if item.type == "message"]
    return [[bytes(entry.bytes) for entry in message.content[0].logprobs] for message in messages]
