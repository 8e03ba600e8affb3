"""The `openai` package and PydanticAI against SmolLM2-135M, with nothing scripted."""

import asyncio

import pytest
from pydantic_ai import Agent, NativeOutput

from tests.models_used import SMOL
from tests.server.live import live_server
from tests.server.openai.puppet import client_of
from tests.server.openai.test_real_model import GREEDY, Capital, Reading


@pytest.fixture(scope="module")
def server():
    with live_server(SMOL, max_total_tokens=1024) as server:
        yield server


def test_parse_and_stream_give_the_same_object(server):
    arguments = {"input": "Paris is the capital of France. Say so in JSON.", "text_format": Capital, **GREEDY}
    with client_of(server) as client:
        parsed = client.responses.parse(**arguments).output_parsed
        assert (parsed.city, parsed.country.lower()) == ("Paris", "france")
        with client.responses.stream(**arguments) as stream:
            assert stream.get_final_response().output_parsed == parsed


def test_pydantic_ai_calls_a_tool_and_gives_its_output_type(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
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
