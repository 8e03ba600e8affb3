"""What /v1/responses gives: items, statuses, logprobs and events."""

import jsonschema
import openai
import pytest

from tests.server.openai.puppet import ADD, CITY, NOTE
from tests.server.openai.responses.caller import CITY_TEXT, body_of, events_in, flat, respond, said, stream, tokens_of

TOOLS = [flat(ADD), flat(NOTE)]
SUM, MEMO, ROME = '{"a": 1, "b": 2}', '{"text": "hi"}', '{"city": "Rome"}'
ADDING = f'<tool_call>\n{{"name": "add", "arguments": {SUM}}}\n</tool_call>'
NOTING = f'<tool_call>\n{{"name": "note", "arguments": {MEMO}}}\n</tool_call>'
LOGPROBS = ["message.output_text.logprobs"]
CITIES = ('{"city": "Oslo"}', ROME)


def names_called(response):
    return [item.name for item in response.output if item.type == "function_call"]


def test_text_with_its_usage_and_settings(smol):
    response = respond(smol, "Hi there", instructions="Be kind.", metadata={"k": "v"}, store=True, top_p=0.5)
    assert (said(response), response.status) == ([("message", "Hi there")], "completed")
    assert (response.instructions, response.metadata, response.store) == ("Be kind.", {"k": "v"}, False)
    assert (response.temperature, response.top_p, response.max_output_tokens) == (0, 0.5, 200)
    usage = response.usage
    assert (usage.output_tokens, usage.total_tokens) == (3, usage.input_tokens + 3)
    assert (response.id[:5], response.model, tokens_of(response)) == ("resp_", "m", [[]])


def test_an_empty_output_is_an_empty_message(qwen):
    assert said(respond(qwen)) == [("message", "")]


@pytest.mark.parametrize(
    "constraint",
    [
        {"text": CITY_TEXT},
        {"text": {"format": {"type": "json_object", "schema": CITY}}},
        {"text": {"format": {"type": "text"}}, "structured_outputs": {"json": CITY}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    ],
)
def test_a_schema_is_enforced(qwen, constraint):
    response = respond(qwen, "Paris!", **constraint)
    assert (response.output_text in CITIES, response.status, response.valid) == (True, "completed", True)


def test_thinking_text_and_calls_are_items_in_order(qwen):
    response = respond(qwen, "<think>", "Hm", "</think>", "\n\nSo:\n", ADDING, "\n", NOTING, tools=TOOLS)
    assert said(response) == [("reasoning", "Hm"), ("message", "So:"), ("function_call", SUM), ("function_call", MEMO)]
    assert (names_called(response), response.status) == (["add", "note"], "completed")
    assert response.output[2].call_id != response.output[3].call_id
    assert [tool.parameters for tool in response.tools] == [tool["parameters"] for tool in TOOLS]


def test_tool_choice_and_parallel_calls_are_enforced(qwen):
    tools = [
        {"type": "function", "name": name, "parameters": None, "strict": None} for name in ("ping", "pong", "pang")
    ]
    ping = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'

    def called(*pieces, **fields):
        return names_called(respond(qwen, *pieces, tools=tools, **fields))

    assert called(ping, "\n", ping) == ["ping", "ping"]
    assert called(ping, "\n", ping, parallel_tool_calls=False) == ["ping"]
    assert called(ping, tool_choice="none") == []
    assert len(called(ROME, tool_choice="required", text=CITY_TEXT)) == 1
    assert called(ping, tool_choice={"type": "function", "name": "pong"}) == ["pong"]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "pang"}]}
    assert (called(ping, tool_choice=allowed), called("No.", tool_choice=allowed)) == (["pang"], [])
    assert called("No.", tool_choice={**allowed, "mode": "required"}) == ["pang"]


def test_reasoning_options(qwen):
    pieces = ("<think>", "Hm", "</think>", ROME)
    [thought, _] = respond(qwen, *pieces, text=CITY_TEXT).output
    assert (thought.content[0].text, thought.summary, thought.encrypted_content) == ("Hm", [], None)
    for name in ("summary", "generate_summary"):
        [thought, _] = respond(qwen, *pieces, reasoning={name: "auto"}).output
        assert (thought.content, thought.summary[0].text) == (None, "Hm")
    assert [item.type for item in respond(qwen, *pieces, text=CITY_TEXT, reasoning={"effort": "none"}).output] == [
        "message"
    ]


def test_reasoning_tokens_are_those_up_to_the_closer(qwen):
    def counts(*pieces, **fields):
        usage = respond(qwen, *pieces, **fields).usage
        return usage.output_tokens_details.reasoning_tokens, usage.output_tokens

    assert counts("<think>", "a", "</think>", "b") == (3, 5)
    assert counts("<think>", "a", "b", "c", max_output_tokens=3) == (3, 3)
    assert counts("a", "</think>") == (0, 3)


def test_logprobs_are_those_of_each_message_alone(qwen, smol):
    pieces = ("<think>", "think so", "</think>", "\n\n", "think so", "\n", ADDING, "a")
    response = respond(qwen, *pieces, tools=TOOLS, include=LOGPROBS)
    assert [b"".join(tokens).decode() for tokens in tokens_of(response)] == ["think so", "a"]
    response = respond(smol, "Hi there", top_logprobs=2)
    assert tokens_of(response) == [[b"Hi", b" there"]]
    assert [len(entry.top_logprobs) for entry in response.output[0].content[0].logprobs] == [2, 2]


def test_an_output_that_is_cut_is_incomplete(smol):
    cut = respond(smol, "one two three", max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == (
        "one two",
        "incomplete",
        "max_output_tokens",
    )
    call = respond(smol, NOTING.replace("hi", "hi " * 20), tools=TOOLS, max_output_tokens=30)
    assert [(item.type, item.status) for item in call.output] == [("function_call", "incomplete")]
    stopped = respond(smol, ROME, text=CITY_TEXT, stop="Rome")
    assert (stopped.status, stopped.valid, stopped.matched_stop) == ("incomplete", False, "Rome")


def slowly(**script):
    fields = {"input": "Go", "stream": True, "ignore_eos": True, "max_output_tokens": 1000, "temperature": 0}
    return {**fields, "custom_logit_processor": "script", "custom_params": {"delay": 0.01, **script}}


def test_a_response_is_aborted_by_its_id_or_by_hanging_up(smol):
    http = smol.server.http
    with http.stream("POST", "/v1/responses", json=slowly()) as reply:
        events = events_in(reply.iter_lines())
        http.post("/abort_request", json={"rid": next(events)["response"]["id"]})
        *_, last = events
    assert (last["type"], last["response"]["status"]) == ("response.incomplete", "cancelled")
    hung_up = 'http_requests_total{route="/v1/responses",status="499"}'
    with http.stream("POST", "/v1/responses", json=slowly()) as reply:
        next(reply.iter_lines())
    smol.server.wait_idle()
    assert smol.server.metric(hung_up) == 1


def test_a_stream_that_fails_says_so(smol):
    *_, error, failed = stream(smol, slowly(fail_at=3))
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert failed["response"]["error"]["message"] == error["message"]
    with pytest.raises(openai.APIError, match="the script failed"):
        list(smol.client.responses.create(stream=True, extra_body=slowly(fail_at=3)))


def test_requests_and_replies_fit_the_description(qwen):
    description = qwen.server.http.get("/openapi.json").json()
    operation = description["paths"]["/v1/responses"]["post"]
    fields = {"input": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "top_logprobs": 1}
    body = body_of(qwen, "<think>", "Hm", "</think>", "So", ADDING, **fields)
    reply = qwen.server.http.post("/v1/responses", json=body).json()
    for holder, value in ((operation["requestBody"], body), (operation["responses"]["200"], reply)):
        schema = {**holder["content"]["application/json"]["schema"], "components": description["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)
