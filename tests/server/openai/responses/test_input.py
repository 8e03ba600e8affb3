"""What /v1/responses takes: items become the chat route's prompt, and errors name the caller's own fields."""

import copy
import random

import pytest

from structgen.server.openai.responses.history import History
from structgen.server.openai.responses.request import parse_responses_request
from tests.server.openai.puppet import ADD, CITY, CITY_FORMAT, NOTE
from tests.server.openai.responses.caller import CITY_TEXT, flat, respond
from tests.server.openai.test_description import ODD_VALUES, places

USER = {"role": "user", "content": "Hello"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
ITEMS = [
    {"role": "developer", "content": "Use tools."},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Add them."}]},
    {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "So:", "annotations": []}]},
    {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1, "b": 2}'},
    {"type": "function_call", "call_id": "c2", "name": "add", "arguments": '{"a": 3, "b": 4}', "status": None},
    {"type": "function_call_output", "call_id": "c1", "output": "3"},
    {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "7"}]},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    USER,
]
CALLS = [{"id": one["call_id"], "function": {"name": "add", "arguments": one["arguments"]}} for one in ITEMS[4:6]]
MESSAGES = [
    {"role": "system", "content": "Be brief.\nUse tools."},
    {"role": "user", "content": "Add them."},
    {"role": "assistant", "content": "So:", "reasoning_content": "Hm", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "c1", "content": "3"},
    {"role": "tool", "tool_call_id": "c2", "content": "7"},
    {"role": "assistant", "content": "No."},
    USER,
]


@pytest.mark.parametrize("family", ["smol", "qwen", "llama3"])
def test_items_make_the_same_prompt_as_a_chat(request, family, prompts):
    client = request.getfixturevalue(family).client
    client.chat.completions.create(model="m", messages=MESSAGES, tools=[ADD], max_tokens=1)
    client.responses.create(model="m", instructions="Be brief.", input=ITEMS, tools=[flat(ADD)], max_output_tokens=1)
    assert prompts[-1] == prompts[-2]


def thought_in(*items):
    messages = History(parse_responses_request({"input": [USER, *items]})).messages
    return [message.get("reasoning_content") for message in messages[1:]]


def test_thinking_is_read_back_from_whatever_a_client_keeps(qwen):
    fields = {"include": ["reasoning.encrypted_content"]}
    thought, answer = respond(qwen, "<think>", "Hm", "</think>", "Hi", **fields).to_dict()["output"]
    assert thought_in(thought, answer) == thought_in({**thought, "content": None}, answer) == ["Hm"]
    assert thought_in({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}, answer) == ["Hm"]
    for unreadable in ({"type": "reasoning", "encrypted_content": "gAAA"}, {"type": "item_reference", "id": "rs_1"}):
        assert (thought_in(unreadable), thought_in(unreadable, answer)) == ([], [None])


def test_past_thinking_can_be_left_out():
    items = [USER, ITEMS[2], ITEMS[3], USER, ITEMS[2], ITEMS[4], ITEMS[6]]
    for context, thoughts in (("current_turn", [None, "Hm"]), ("all_turns", ["Hm", "Hm"])):
        messages = History(parse_responses_request({"input": items, "reasoning": {"context": context}})).messages
        assert [message.get("reasoning_content") for message in messages[1::2]] == thoughts


def test_truncation_drops_the_oldest_turns_whole(smol, prompts):
    def turn(number):
        call = {"type": "function_call", "call_id": f"c{number}", "name": "add", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": f"c{number}", "output": f"A{number}." + " word" * 200}
        return [{"role": "user", "content": f"Q{number}."}, call, output]

    items = [{"role": "developer", "content": "Be brief."}, *(item for number in range(12) for item in turn(number))]
    assert smol.refusal("responses", input=items)["code"] == "context_length_exceeded"
    response = respond(smol, "Hi", input=items, truncation="auto")
    assert (response.output_text, response.truncation, "Be brief." in prompts[-1]) == ("Hi", "auto", True)
    for letter in "QA":
        assert [number for number in range(12) if f"{letter}{number}." in prompts[-1]] == list(range(5, 12))
    last = {"role": "user", "content": "word " * 3000}
    assert smol.refusal("responses", input=[USER, last], truncation="auto")["code"] == "context_length_exceeded"


def test_metadata_as_deep_as_a_body_may_be_comes_back(qwen):
    metadata = {}
    for _ in range(254):
        metadata = {"a": metadata}
    reply = qwen.server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1, "metadata": metadata})
    assert reply.json()["metadata"] == metadata


def test_what_clients_send_unasked_passes(qwen):
    fields = {
        **dict.fromkeys(("previous_response_id", "conversation", "instructions", "text", "reasoning", "tools")),
        "include": ["reasoning.encrypted_content", "web_search_call.action.sources"],
        "stream_options": {"include_obfuscation": False},
        "background": False,
        "truncation": "auto",
        "service_tier": "auto",
        "prompt_cache_key": "k",
        "max_tool_calls": 3,
        "user": "u",
    }
    assert respond(qwen, "Hi", **fields).output_text == "Hi"


def tool(**fields):
    return {"tools": [flat(NOTE), {**flat(ADD), **fields}]}


def parts(*content):
    return {"instructions": "Hi", "input": [ITEMS[0], USER, {"role": "user", "content": list(content)}]}


def schema_format(**fields):
    return {"text": {"format": {"type": "json_schema", "name": "n", **fields}}}


REFUSALS = [
    ({"previous_response_id": "resp_1", "input": None}, "previous_response_id", "send the earlier input"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
    ({"background": True}, "background", "stream it"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "as instructions"),
    ({"messages": [USER]}, "messages", "use input"),
    ({"input": None}, "input", "is required"),
    ({"input": []}, "input", "at least 1"),
    ({"input": [{"type": "reasoning"}]}, "input", "needs a message"),
    ({"input": [USER, {"type": "item_reference", "id": "msg_1"}]}, "input[1]", "store: false"),
    ({"input": [USER, {"id": "msg_1"}]}, "input[1]", "item_reference"),
    ({"input": [USER, {"type": "web_search_call"}]}, "input[1]", "'web_search_call' is not supported"),
    ({"input": [USER, {"role": "tool", "content": "3"}]}, "input[1].role", "'assistant'"),
    ({"input": [USER, {"role": "assistant", "tool_calls": CALLS}]}, "input[1]", "function_call item"),
    ({"input": [USER, {"type": "function_call_output", "output": "3"}]}, "input[1].call_id", "is required"),
    ({"input": [*ITEMS[:6], {**ITEMS[6], "output": [IMAGE]}, ITEMS[7]]}, "input[6].output[0]", "does not take images"),
    ({"input": "word " * 3000}, "input", "tokens"),
    (parts(IMAGE), "input[2].content[0]", "does not take images"),
    (parts({"type": "input_image", "file_id": "f"}), "input[2].content[0]", "data: URL"),
    (parts({"type": "input_file", "file_data": "x"}), "input[2].content[0]", "use input_text or input_image"),
    (parts({"type": "input_text", "text": 1}), "input[2].content[0].text", "must be a string"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]", "runs no tools"),
    ({"tools": [ADD]}, "tools[0]", "as in a chat request"),
    (tool(name="note"), "tools[1].name", "earlier tool"),
    (tool(parameters=BAD_SCHEMA), "tools[1].parameters", "#/properties/a"),
    ({**tool(), "tool_choice": {"type": "function", "name": "x"}}, "tool_choice.name", "not among the tools"),
    ({**tool(), "tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search' is not supported"),
    ({"tool_choice": {"type": "allowed_tools", "tools": [{"name": "x"}]}}, "tool_choice.tools[0].name", "not among"),
    (schema_format(), "text.format.schema", "is required"),
    (schema_format(schema=BAD_SCHEMA), "text.format.schema", "#/properties/a"),
    ({**schema_format(schema=BAD_SCHEMA), **tool()}, "text.format.schema", "#/properties/a"),
    ({"text": {"format": CITY_FORMAT}}, "text.format", "as in a chat request"),
    ({"text": {"schema": CITY}}, "text.schema", "not a known field"),
    ({"text": CITY_TEXT, "guided_regex": "a"}, "guided_regex", "text.format.schema is set too"),
    ({"text": CITY_TEXT, "response_format": CITY_FORMAT}, "response_format", "beside text.format"),
    ({"text_format": CITY}, "text_format", "as text.format"),
    ({"extra_body": {"text": CITY_TEXT}}, "extra_body.text.format", "looks like a constraint"),
    ({"guided_jsn": CITY}, "guided_jsn", "guided_json"),
    ({"max_output_tokens": 10**6}, "max_output_tokens", "2048"),
    ({"temperature": -1}, "temperature", "greater than"),
    ({"reasoning": {"max_tokens": 100}}, "reasoning.max_tokens", "not a known field"),
    ({"metadata": {"k": [0, "a" * 8_000_000]}}, "metadata", "repeat it"),
    ({"n": 2}, "n", "1"),
]


@pytest.mark.parametrize(("fields", "param", "words"), REFUSALS)
def test_a_refusal_names_the_place_in_the_callers_body(smol, fields, param, words):
    error = smol.refusal("responses", **{"input": "Hello", **fields})
    assert (error["param"], words in error["message"]) == (param, True), error


def test_an_odd_value_anywhere_is_served_or_refused(qwen):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "add"}]}
    body = {"input": ITEMS, "text": CITY_TEXT, "reasoning": {"effort": "low"}, "tool_choice": choice, **tool()}
    rng = random.Random(0)
    for _ in range(40):
        changed = copy.deepcopy(body)
        node, key = rng.choice(list(places(changed)))
        node[key] = rng.choice(ODD_VALUES)
        response = qwen.server.http.post("/v1/responses", json={**changed, "max_output_tokens": 1})
        assert response.status_code in (200, 400), (changed, response.text)
