"""The official client and PydanticAI against SmolLM2-135M, with nothing scripted."""

import asyncio
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput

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


def test_responses_parse_and_stream_give_the_same_object(client):
    arguments = {"input": "Paris is the capital of France. Say so in JSON.", "text_format": Capital, **GREEDY}
    parsed = client.responses.parse(**arguments).output_parsed
    assert (parsed.city, parsed.country.lower()) == ("Paris", "france")
    with client.responses.stream(**arguments) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_pydantic_ai_calls_a_tool_and_gives_its_output_type(client, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def settings(context):
        """So small a model does not call by choice."""
        choice = "required" if context.run_step == 1 else "none"
        return {"temperature": 0, "max_tokens": 40, "tool_choice": choice, "parallel_tool_calls": False}

    agent, asked = Agent("openai:smol", output_type=NativeOutput(Reading), model_settings=settings), []

    @agent.tool_plain
    def weather(city: str) -> dict:
        """The weather in a city."""
        asked.append(city)
        return {"celsius": 17}

    result = asyncio.run(agent.run("What is the weather in Oslo?"))
    assert (asked, result.output) == (["Oslo"], Reading(celsius=17))
    assert result.response.provider_response_id.startswith("resp_")
