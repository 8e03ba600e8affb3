"""The official client against SmolLM2-135M, with nothing scripted."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.models_used import SMOL
from tests.server.live import live_server
from tests.server.openai.puppet import client_of

GREEDY = {"model": SMOL, "temperature": 0}


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    country: str


class Weather(BaseModel):
    """The weather in a city."""

    city: str


class Reading(BaseModel):
    celsius: int


@pytest.fixture(scope="module")
def client():
    with live_server(SMOL, max_total_tokens=1024) as server, client_of(server) as client:
        yield client


def test_parse_and_stream_give_the_same_object(client):
    arguments = {"messages": [{"role": "user", "content": "Paris is the capital of France. Say so in JSON."}], **GREEDY}
    parsed = client.chat.completions.parse(**arguments, response_format=Capital).choices[0].message.parsed
    assert (parsed.city, parsed.country.lower()) == ("Paris", "france")
    with client.chat.completions.stream(**arguments, response_format=Capital) as stream:
        assert [event.parsed for event in stream if event.type == "content.done"] == [parsed]


def test_a_tool_round_trip(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    arguments = {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 60, **GREEDY}
    reply = client.chat.completions.parse(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **arguments
    )
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.parsed_arguments, reply.choices[0].finish_reason) == (Weather(city="Oslo"), "tool_calls")

    result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"celsius": 17})}
    messages += [reply.choices[0].message, result]
    answer = client.chat.completions.parse(messages=messages, tool_choice="none", response_format=Reading, **arguments)
    assert answer.choices[0].message.parsed == Reading(celsius=17)
