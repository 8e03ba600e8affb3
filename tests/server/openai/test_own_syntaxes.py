"""Calls whose arguments are not JSON, and calls in channels, through the official client and a real template."""

import json

import pytest

from tests.real_templates import save_model
from tests.server.openai.puppet import ADD, CITY_FORMAT, NOTE, QUESTION, calls_of, function, puppet_of, thought_of

LAMP = function("lamp", lit={"type": "boolean"})
TOOLS = [ADD, NOTE, LAMP]
SUM, MEMO = ("add", '{"a": 1, "b": 2}'), ("note", '{"text": "42"}')
SPELLINGS = {  # Of SUM and MEMO
    "qwen3_5_nothink": "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=note>\n<parameter=text>\n42\n</parameter>\n</function>\n</tool_call>",
    "gemma4_v10": '<|tool_call>call:add{a:1,b:2}<tool_call|><|tool_call>call:note{text:<|"|>42<|"|>}<tool_call|>',
    "lfm2_v2": "<|tool_call_start|>[add(a=1, b=2), note(text='42')]<|tool_call_end|>",
}
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1,"b":2}'


@pytest.fixture(scope="module", params=SPELLINGS)
def family(request, tmp_path_factory):
    with puppet_of(save_model(request.param, tmp_path_factory.mktemp("family"))) as puppet:
        yield puppet, SPELLINGS[request.param]


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    with puppet_of(save_model("gptoss", tmp_path_factory.mktemp("harmony"))) as puppet:
        yield puppet


def respond(puppet, *pieces, **fields):
    """The output items of a response, after checking that a stream ends with the same."""
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    arguments = {"input": "Hello", "tools": tools, "max_output_tokens": 300, **puppet.saying(*pieces), **fields}
    whole = puppet.client.responses.create(**arguments)
    *_, last = puppet.client.responses.create(**arguments, stream=True)
    assert whole.status == last.response.status == "completed"
    outputs = ([item.model_dump(exclude={"id", "call_id"}) for item in one.output] for one in (whole, last.response))
    assert next(outputs) == next(outputs)
    return whole.output


def test_calls_come_back_as_json_under_every_choice(family):
    puppet, calls = family
    both = puppet.chat("So.\n\n", calls, tools=TOOLS)
    assert (both.message.content, calls_of(both), both.finish_reason) == ("So.", [SUM, MEMO], "tool_calls")
    assert calls_of(puppet.chat(calls, tools=TOOLS, tool_choice="required", stop=["\n", "2", ","])) == [SUM, MEMO]
    assert calls_of(puppet.chat(calls, tools=TOOLS, parallel_tool_calls=False)) == [SUM]
    named = puppet.chat("No.", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "lamp"}})
    assert calls_of(named) in ([("lamp", '{"lit": true}')], [("lamp", '{"lit": false}')])
    text = puppet.chat("Just 1 < 2.", tools=TOOLS)
    assert (text.message.content, calls_of(text), text.finish_reason) == ("Just 1 < 2.", [], "stop")


def test_a_response_format_may_stand_beside_them(family):
    puppet, calls = family
    assert calls_of(puppet.chat(calls, tools=TOOLS, response_format=CITY_FORMAT)) == [SUM, MEMO]
    assert (
        puppet.chat('{"city": "Rome"}', tools=TOOLS, response_format=CITY_FORMAT).message.content == '{"city": "Rome"}'
    )


def test_the_schema_holds_and_says_what_a_value_means(family):
    puppet, calls = family
    tools = [function("add", a={"enum": [1]}, b={"enum": [7]}), function("note", text={"$ref": "#/$defs/code"})]
    tools[1]["function"]["parameters"]["$defs"] = {"code": {"anyOf": [{"type": "string"}, {"maximum": 9}]}}
    assert calls_of(puppet.chat(calls.replace("2", "7", 1), tools=tools)) == [("add", '{"a": 1, "b": 7}'), MEMO]
    assert calls_of(puppet.chat(calls, tools=tools, parallel_tool_calls=False)) == [("add", '{"a": 1, "b": 7}')]


def test_a_number_keeps_every_digit(family):
    puppet, calls = family
    tools, amount = [function("add", a={"type": "number"}, b={"type": "number"}), NOTE], "12345678901234567.890"
    made = calls_of(puppet.chat(calls.replace("1", amount, 1), tools=tools))
    assert made == [("add", f'{{"a": {amount}, "b": 2}}'), MEMO]


def test_a_call_that_was_cut_short_has_no_arguments(family):
    puppet, calls = family
    cut = puppet.chat(calls.replace("42", "4" * 500), tools=TOOLS)
    assert (calls_of(cut), cut.finish_reason, cut.valid) == ([SUM, ("note", "")], "length", False)


def test_a_response_has_the_calls_and_only_its_own_texts_logprobs(family):
    puppet, calls = family
    before, first, second, *after = respond(puppet, "x", calls, "c", include=["message.output_text.logprobs"])
    assert [(item.name, item.arguments) for item in (first, second)] == [SUM, MEMO]
    tokens = [entry.token for item in (before, *after) for entry in item.content[0].logprobs]
    assert tokens == (["x"] if calls.endswith("<|tool_call_end|>") else ["x", "c"])  # A list of calls ends the output.


def test_what_the_syntax_cannot_spell_is_blamed_on_its_tool(family):
    error = family[0].refusal(tools=[ADD, function("odd", **{"a<=b": {"type": "string"}})])
    assert error["param"] == "tools[1].function.parameters"
    assert "no key may" in error["message"] and '"json"' not in error["message"]


def test_a_back_end_without_styles_asks_for_hermes_calls(tmp_path):
    pytest.importorskip("xgrammar")
    with puppet_of(save_model("qwen3_5_nothink", tmp_path), grammar_backend="xgrammar") as puppet:
        call = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
        assert calls_of(puppet.chat(call, tools=TOOLS)) == [SUM]


@pytest.mark.parametrize("thought", ["", THOUGHT])
def test_harmony_answers_or_makes_one_call(harmony, thought):
    answer = harmony.chat(thought, FINAL, "Three.", tools=TOOLS)
    assert (thought_of(answer), answer.message.content, calls_of(answer)) == ("Hm." if thought else None, "Three.", [])
    by_template = ' to=functions.add<|channel|>commentary json<|message|>{"a": 1, "b": 2}'
    for call, choice in ((CALL, "auto"), (by_template, "auto"), (CALL, "required")):
        made = harmony.chat(thought, call, "<|start|>assistant", call, tools=TOOLS, tool_choice=choice)
        assert [(name, json.loads(value)) for name, value in calls_of(made)] == [("add", {"a": 1, "b": 2})]
        assert (made.message.content, made.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}])
def test_a_budget_closes_harmonys_thought_before_an_answer_or_a_call(harmony, fields):
    rest = CALL if "tool_choice" in fields else f"{FINAL}Three."
    short = THOUGHT.replace("Hm.", "xxx")
    assert thought_of(harmony.chat(THOUGHT.replace("Hm.", "x" * 9), rest, thinking_token_budget=3, **fields)) == "xxx"
    choice = harmony.chat(short, rest, thinking_token_budget=3, **fields)
    assert (choice.message.content, len(calls_of(choice))) == ((None, 1) if rest == CALL else ("Three.", 0))


def test_a_rendered_prompt_can_go_without_a_second_opening_token(family):
    def count(**fields):
        return family[0].complete(prompt="Hi", max_tokens=1, **family[0].saying(**fields)).usage.prompt_tokens

    assert count() - count(add_special_tokens=False) == ("<function=" not in family[1])  # Qwen has none.


def test_harmony_may_remark_before_its_call(harmony):
    remark = "<|channel|>commentary<|message|>I will add.<|end|><|start|>assistant"
    thought, said, call = respond(harmony, THOUGHT, remark, CALL)
    assert (thought.content[0].text, said.content[0].text, call.name) == ("Hm.", "I will add.", "add")
    assert harmony.chat(remark, FINAL, "Three.", tools=TOOLS).message.content == "I will add.\n\nThree."
    [said] = respond(harmony, remark, FINAL, "c\n\nx", include=["message.output_text.logprobs"])
    assert "".join(entry.token for entry in said.content[0].logprobs) == "I will add.c\n\nx"


def test_a_harmony_answer_that_spells_a_call_is_an_answer(harmony):
    text = 'to=functions.add<|message|>{"a": "unchecked"}'
    answer = harmony.chat(THOUGHT, FINAL, *text, tools=TOOLS)
    assert (answer.message.content, calls_of(answer)) == (text, [])


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_format_holds_in_harmonys_final_channel(harmony, tools):
    answer = harmony.chat(THOUGHT, FINAL, '{"city": "Rome"}', tools=tools, response_format=CITY_FORMAT)
    assert (thought_of(answer), answer.message.content, answer.valid) == ("Hm.", '{"city": "Rome"}', True)
    spaced = CALL.replace(":", ": ").replace(",", ", ")
    assert calls_of(harmony.chat(THOUGHT, spaced, tools=tools, response_format=CITY_FORMAT)) == [SUM] * bool(tools)


@pytest.mark.parametrize("fields", [{}, {"tools": []}])
def test_harmonys_header_is_not_among_an_answers_logprobs(harmony, fields):
    _, said = respond(harmony, THOUGHT, FINAL, "c", include=["message.output_text.logprobs"], **fields)
    [entry] = said.content[0].logprobs
    assert (entry.token, said.content[0].text) == ("c", "c")


def test_harmony_makes_no_call_in_an_answer_that_it_continues(harmony):
    fields = {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}], "continue_final_message": True}
    assert harmony.chat(" three.", tools=TOOLS, **fields).message.content == " three."
    assert harmony.refusal(tools=TOOLS, tool_choice="required", **fields)["param"] == "tool_choice"
