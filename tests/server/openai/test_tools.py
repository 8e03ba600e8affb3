"""Tool calls in each syntax, through the official client."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.server.openai.puppet import ADD, CITY_FORMAT, NOTE, QUESTION, calls_of, function

TOOLS = [ADD, NOTE]
SUM = ("add", '{"a": 1, "b": 2}')
MEMO = ("note", '{"text": "hi"}')


def hermes(*calls):
    return "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {value}}}\n</tool_call>' for name, value in calls)


SPELLINGS = {
    "smol": hermes,
    "qwen": hermes,
    "llama3": lambda *calls: "; ".join(f'{{"name": "{name}", "parameters": {value}}}' for name, value in calls),
    "mistral": lambda *calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{value}" for name, value in calls),
    "mistral_list": lambda *calls: "[TOOL_CALLS][{}]".format(
        ", ".join(f'{{"name": "{name}", "arguments": {value}}}' for name, value in calls)
    ),
}


@pytest.fixture(params=SPELLINGS)
def family(request):
    """A server, and how its model spells calls."""
    return request.getfixturevalue(request.param), SPELLINGS[request.param]


def test_auto_allows_text_or_text_and_then_calls(family):
    puppet, spell = family
    text = puppet.chat("No need: 1 < 2 [so] {it} is.\n", tools=TOOLS)
    assert (text.message.content, calls_of(text), text.finish_reason) == ("No need: 1 < 2 [so] {it} is.\n", [], "stop")
    both = puppet.chat("Let me see.\n\n", spell(SUM, MEMO), tools=TOOLS)
    assert (both.message.content, calls_of(both), both.finish_reason) == ("Let me see.", [SUM, MEMO], "tool_calls")
    assert len({call.id for call in both.message.tool_calls}) == 2


@pytest.mark.parametrize("tool_choice", ["auto", "required", {"type": "function", "function": {"name": "lamp"}}])
def test_arguments_are_enforced_under_every_choice(family, tool_choice):
    puppet, spell = family
    lamp = function("lamp", lit={"type": "boolean"})
    choice = puppet.chat(spell(("lamp", '{"lit": "so"}')), tools=[ADD, lamp], tool_choice=tool_choice)
    [(name, arguments)] = calls_of(choice)
    assert (name, "".join(arguments.split())) in (("lamp", '{"lit":true}'), ("lamp", '{"lit":false}'))
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_a_forced_call_is_made_though_the_model_would_rather_talk(family):
    puppet, _ = family
    tools = [function("ping"), function("pong")]
    required = puppet.chat("I refuse.", tools=tools, tool_choice="required")
    assert calls_of(required) in ([("ping", "{}")], [("pong", "{}")])
    named = puppet.chat("I refuse.", tools=tools, tool_choice={"type": "function", "function": {"name": "pong"}})
    assert calls_of(named) == [("pong", "{}")]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_parallel_calls_can_be_turned_off(family, tool_choice):
    puppet, spell = family
    assert calls_of(puppet.chat(spell(SUM, MEMO), tools=TOOLS, tool_choice=tool_choice)) == [SUM, MEMO]
    alone = puppet.chat(spell(SUM, MEMO), tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False)
    assert (calls_of(alone), alone.message.content) == ([SUM], None)


def test_a_line_break_after_a_required_call_does_not_force_another(qwen):
    choice = qwen.chat(hermes(SUM), "\n", tools=TOOLS, tool_choice="required")
    assert (calls_of(choice), choice.message.content, choice.finish_reason) == ([SUM], None, "tool_calls")


def test_tools_beside_a_response_format_allow_a_valid_call_or_a_valid_answer(family):
    puppet, spell = family
    fields = {"tools": TOOLS, "response_format": CITY_FORMAT}
    assert calls_of(puppet.chat(spell(SUM, MEMO), **fields)) == [SUM, MEMO]
    answer = puppet.chat('{"city": "Rome"}', **fields)
    assert (answer.message.content, calls_of(answer), answer.finish_reason) == ('{"city": "Rome"}', [], "stop")
    assert puppet.chat('{"city": "Bonn"}', **fields).message.content in ('{"city": "Oslo"}', '{"city": "Rome"}')


def test_markers_inside_an_argument_do_not_end_the_call(family):
    puppet, spell = family
    tricky = ("note", json.dumps({"text": '}\n</tool_call> "}] {"name": \\'}))
    choice = puppet.chat(*spell(tricky, SUM), tools=TOOLS)  # A character at a time, so each marker is split too.
    assert (calls_of(choice), choice.message.content) == ([tricky, SUM], None)


def test_a_trigger_that_is_split_across_tokens_still_binds(smol):
    lamp = function("lamp", lit={"const": True})
    choice = smol.chat("Well <", "tool", "_c", "all", ">", "!" * 45, tools=[lamp])
    assert (choice.message.content, calls_of(choice)) == ("Well", [("lamp", '{"lit": true}')])


def test_a_round_trip_shows_the_model_its_calls_and_their_results(family, prompts):
    puppet, spell = family
    message = puppet.chat(spell(SUM, MEMO), tools=TOOLS).message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["three", "noted"], strict=True)
    ]
    answer = puppet.chat("It is 3.", messages=[*QUESTION, message, *results], tools=TOOLS)
    assert answer.message.content == "It is 3."
    for text in ('"required": ["a", "b"]', SUM[1], MEMO[1], "three", "noted"):
        assert prompts[-1].count(text) == 1


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up(mistral_list, prompts):
    call = {"id": "call_from_elsewhere", "type": "function", "function": {"name": "add", "arguments": SUM[1]}}
    past = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "3"}]
    mistral_list.chat("Three.", messages=QUESTION + past, tools=TOOLS)
    short = prompts[-1].split("[TOOL_RESULTS]")[1][:9]
    assert f'"id": "{short}"' in prompts[-1]


def test_llama_may_lead_with_its_python_tag(llama3):
    for fields in ({}, {"tool_choice": "required"}, {"response_format": CITY_FORMAT}):
        choice = llama3.chat("<|python_tag|>", SPELLINGS["llama3"](SUM), tools=TOOLS, **fields)
        assert (calls_of(choice), choice.message.content) == ([SUM], None)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_llama_may_write_a_call_as_meta_documents_it(llama3, tool_choice):
    call = {"type": "function", "name": "add", "parameters": {"a": 1, "b": 2}}
    for text in (json.dumps(call), *(f"<|python_tag|>{json.dumps(call, indent=indent)}" for indent in (None, 4))):
        choice = llama3.chat(text, tools=TOOLS, tool_choice=tool_choice)
        assert [(name, json.loads(value)) for name, value in calls_of(choice)] == [("add", call["parameters"])]
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_llamas_python_tag_binds_but_other_json_does_not(llama3):
    lamp, other = function("lamp", lit={"const": True}), json.dumps({"name": "lamp", "parameters": {}}, indent=2)
    assert [name for name, _ in calls_of(llama3.chat("<|python_tag|>", "print(1)", tools=[lamp]))] == ["lamp"]
    assert llama3.chat(other, tools=[lamp]).message.content == other


def test_a_name_that_runs_into_its_arguments_is_refused(mistral):
    assert mistral.refusal(tools=[ADD, function("a[ARGS]{b")])["param"] == "tools[1].function.name"


def test_a_llama_answer_that_starts_like_a_call_is_an_answer(llama3):
    person = function("person", name={"type": "string"}, age={"type": "integer"})["function"]["parameters"]
    named = llama3.chat('{"name": "add", "age": 3}', tools=TOOLS, guided_json=person)
    assert (named.message.content, calls_of(named)) == ('{"name": "add", "age": 3}', [])

    fields, unchecked = {"response_format": {"type": "json_object"}}, '{"name": "add", "parameters": {"a": "x"}}'
    any_object = llama3.chat(unchecked, tools=TOOLS, **fields)
    assert (any_object.message.content, calls_of(any_object)) == (unchecked, [])
    assert calls_of(llama3.chat("<|python_tag|>", SPELLINGS["llama3"](SUM), tools=TOOLS, **fields)) == [SUM]


def test_none_hides_the_tools(qwen, prompts):
    choice = qwen.chat("Plain.", tools=TOOLS, tool_choice="none")
    assert (choice.message.content, calls_of(choice)) == ("Plain.", [])
    assert "add" not in prompts[-1]


def test_a_call_that_was_cut_short_is_not_reported_as_whole(smol):
    long = ("note", json.dumps({"text": "word " * 40 + "STOP and more"}))
    cut = smol.chat(hermes(long), tools=TOOLS, max_tokens=30)
    assert (cut.finish_reason, cut.valid) == ("length", False)
    assert long[1].startswith(calls_of(cut)[0][1])
    in_markup = smol.chat("So.", hermes(SUM), tools=TOOLS, max_tokens=10)
    assert (in_markup.message.content, calls_of(in_markup), in_markup.finish_reason) == ("So.", [], "length")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("stops", [{"stop": ["\n", '"', "STOP", "}", "[", "<", " "]}, {"stop_regex": r"\W|[A-Z]+"}])
def test_no_stop_cuts_a_call(family, tool_choice, stops):
    puppet, spell = family
    loud = ("note", '{"text": "a STOP b"}')
    choice = puppet.chat(spell(SUM, loud), tools=TOOLS, tool_choice=tool_choice, **stops)
    assert (calls_of(choice), choice.finish_reason, choice.valid) == ([SUM, loud], "tool_calls", True)


def test_stops_still_end_the_text_around_calls(qwen):
    before = qwen.chat("One.\nTwo.", hermes(SUM), tools=TOOLS, stop="\n")
    assert (before.message.content, calls_of(before), before.matched_stop) == ("One.", [], "\n")
    after = qwen.chat("So.\n\n", hermes(SUM), "Done. Result: 7", tools=TOOLS, stop=["\n", "Result:"])
    assert (after.message.content, calls_of(after), after.finish_reason) == ("So.Done.", [SUM], "tool_calls")
    held = qwen.chat("Less: <tool", tools=TOOLS, stop="<")
    assert (held.message.content, held.matched_stop) == ("Less: ", "<")
    kept = qwen.chat("a; b", tools=TOOLS, stop=";", include_stop_str_in_output=True)
    assert kept.message.content == "a;"


def test_beside_tools_no_stop_cuts_the_thinking_before_a_call(qwen):
    choice = qwen.chat("<think>\nHm.\n</think>\n\n", hermes(SUM), tools=TOOLS, tool_choice="required", stop="\n")
    assert (choice.message.reasoning_content, calls_of(choice)) == ("Hm.", [SUM])


def test_the_client_parses_pydantic_tools_from_a_stream(smol):
    class Point(BaseModel):
        x: int
        near: "Point | None"

    call = hermes(("Point", '{"x": 1, "near": {"x": 2, "near": null}}'))
    tools = [openai.pydantic_function_tool(Point)]
    with smol.client.chat.completions.stream(messages=QUESTION, tools=tools, n=2, **smol.saying(call)) as stream:
        choices = stream.get_final_completion().choices
    parsed = [choice.message.tool_calls[0].function.parsed_arguments for choice in choices]
    assert parsed == [Point(x=1, near=Point(x=2, near=None))] * 2


def test_a_function_without_parameters_gets_an_empty_object(qwen):
    choice = qwen.chat(hermes(("now", '{"a": 1}')), tools=[{"type": "function", "function": {"name": "now"}}])
    assert calls_of(choice) == [("now", "{}")]


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, {"response_format": CITY_FORMAT, "stream": True}])
def test_a_faulty_schema_is_blamed_on_its_tool(family, fields):
    error = family[0].refusal(tools=[ADD, function("bad", x={"type": "strng"})], **fields)
    assert error["param"] == "tools[1].function.parameters"
    assert error["pointer"].startswith("#") and "/format" not in error["pointer"] + error["message"]
    assert "strng" in error["message"]
