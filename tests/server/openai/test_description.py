"""The OpenAPI description is true of the routes, and no body makes them fail."""

import copy
import random

import jsonschema
import pytest

from tests.server.openai.puppet import ADD, CITY, CITY_FORMAT, QUESTION

PAST_CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
PAST = [{"role": "assistant", "tool_calls": [PAST_CALL]}, {"role": "tool", "tool_call_id": "c", "content": "3"}]
TAG = {"structures": [{"begin": "<c>", "schema": CITY, "end": "</c>"}], "triggers": ["<c"]}
CHAT = {"model": "m", "messages": QUESTION, "max_tokens": 2}
BODIES = [
    ("chat/completions", {**CHAT, "messages": QUESTION + PAST, "tools": [ADD], "response_format": CITY_FORMAT}),
    ("chat/completions", {**CHAT, "tools": [ADD], "tool_choice": {"function": {"name": "add"}}, "max_tokens": 60}),
    ("chat/completions", {**CHAT, "structural_tag": TAG, "logprobs": True, "top_logprobs": 2, "stop": ["a"], "n": 2}),
    ("chat/completions", {**CHAT, "structured_outputs": {"choice": ["a"]}, "chat_template_kwargs": {"a": 1}}),
    ("completions", {"prompt": [[5, 6], [7]], "max_tokens": 2, "echo": True, "logprobs": 1, "rid": ["a", "b"]}),
]
ODD_VALUES = [None, True, 0, -1, 1.5, 10**30, "", "x", "{", "[]", [], [None], [[]], ["x"], {}, {"x": None}]


@pytest.fixture(scope="module")
def description(qwen):
    return qwen.server.http.get("/openapi.json").json()


def validate(description, holder, value):
    schema = {**holder["content"]["application/json"]["schema"], "components": description["components"]}
    jsonschema.Draft202012Validator(schema).validate(value)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize(("route", "body"), BODIES)
def test_requests_and_replies_fit_the_description(qwen, description, route, body):
    operation = description["paths"][f"/v1/{route}"]["post"]
    validate(description, operation["requestBody"], body)
    response = qwen.server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    validate(description, operation["responses"]["200"], response.json())


def test_the_list_of_models_fits_the_description(qwen, description):
    holder = description["paths"]["/v1/models"]["get"]["responses"]["200"]
    validate(description, holder, qwen.server.http.get("/v1/models").json())


@pytest.mark.parametrize(("route", "body"), BODIES)
def test_an_odd_value_anywhere_is_served_or_refused(qwen, route, body):
    rng = random.Random(0)
    for _ in range(30):
        changed = copy.deepcopy({**body, "stream": False, "max_completion_tokens": 2})
        node, key = rng.choice(list(places(changed)))
        node[key] = rng.choice(ODD_VALUES)
        response = qwen.server.http.post(f"/v1/{route}", json=changed)
        assert response.status_code in (200, 400), (changed, response.text)
