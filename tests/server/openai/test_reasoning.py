"""Reasoning models: the constraint starts after the thinking, which goes to `reasoning_content`."""

import pytest
from pydantic import BaseModel

from tests.server.openai import templates
from tests.server.openai.puppet import ADD, CITY, CITY_FORMAT, QUESTION, calls_of, puppet_of, thought_of

OPEN = {"chat_template_kwargs": {"open_thinking": True}}  # The template then ends the prompt with <think>.
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def parts(choice):
    return thought_of(choice), choice.message.content


@pytest.fixture(scope="module")
def r1(marked_model_dir):
    """A model that always thinks, though its template says nothing of it."""
    with puppet_of(marked_model_dir, chat_template=templates.GEMMA, reasoning_parser="deepseek-r1") as puppet:
        yield puppet


@pytest.mark.parametrize("closer", [["</think>"], ["</", "th", "ink", ">"], ["\n</think>", "\n\n"]])
def test_a_prompt_that_ends_inside_think_is_free_until_the_closer(qwen, closer):
    choice = qwen.chat("Not {json} yet", *closer, ROME, response_format=CITY_FORMAT, **OPEN)
    assert (parts(choice), choice.finish_reason, choice.valid) == (("Not {json} yet", ROME), "stop", True)
    assert qwen.chat("Hm", *closer, "Paris!", response_format=CITY_FORMAT, **OPEN).message.content in (OSLO, ROME)


def test_the_closer_may_be_fused_with_the_first_brace(r1):
    choice = r1.chat("Hm</think", '>{"', ROME[2:], response_format=CITY_FORMAT, logprobs=True)
    assert parts(choice) == ("Hm", ROME)
    assert '>{"' in [entry.token for entry in choice.logprobs.content]


@pytest.mark.parametrize("off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_with_thinking_off_the_first_token_is_constrained(qwen, r1, off):
    for puppet in (qwen, r1):
        assert parts(puppet.chat("<think>Hm", response_format=CITY_FORMAT, **off)) in ((None, OSLO), (None, ROME))


@pytest.mark.parametrize(("pieces", "fields"), [(["On and on"], OPEN), (["<think>", "On and on"], {})])
def test_thinking_that_never_closes_ends_by_length(qwen, pieces, fields):
    choice = qwen.chat(*pieces, response_format=CITY_FORMAT, max_tokens=20, **fields)
    assert (choice.finish_reason, choice.message.content, choice.valid) == ("length", None, False)
    assert thought_of(choice).startswith("On and on")


def test_a_model_may_open_its_own_thinking_or_go_without(qwen):
    assert parts(qwen.chat("<think>\nHm\n</think>\n\n", ROME, response_format=CITY_FORMAT)) == ("Hm", ROME)
    assert parts(qwen.chat(ROME, response_format=CITY_FORMAT)) == (None, ROME)
    assert parts(qwen.chat("<think>\nHm\n</think>\n\nHello")) == ("Hm", "Hello")
    assert parts(qwen.chat("I write <think> here")) == (None, "I write <think> here")


def test_markers_that_are_control_tokens_are_found(mistral):
    assert parts(mistral.chat("[THINK]Hm[/THINK]Hello")) == ("Hm", "Hello")
    assert parts(mistral.chat("[THINK]Hm[/THINK]", ROME, response_format=CITY_FORMAT)) == ("Hm", ROME)


TAG = {"structures": [{"begin": "<c>", "schema": CITY, "end": "</c>"}], "triggers": ["<c"], "at_least_one": True}


@pytest.mark.parametrize(("opener", "fields"), [("", OPEN), ("<think>", {})])
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"regex": " y+"}, " yy"),
        ({"guided_choice": [" A", " B"]}, " B"),
        ({"ebnf": 'root ::= "(" root? ")"'}, "(())"),
        ({"structural_tag": TAG}, f"<c>{ROME}</c> so"),
        ({"structural_tag": {"format": {"type": "const_string", "value": "\tok"}}}, "\tok"),
    ],
)
def test_every_kind_of_constraint_follows_thinking_and_keeps_its_whitespace(qwen, opener, fields, constraint, answer):
    assert parts(qwen.chat(opener, "Hm</think>", "\n\n", answer, **constraint, **fields)) == ("Hm", answer)


@pytest.mark.parametrize(("opener", "fields"), [("", OPEN), ("<think>", {})])
@pytest.mark.parametrize("more", [{}, {"tool_choice": "required"}, {"response_format": CITY_FORMAT}])
def test_calls_follow_thinking_and_one_that_is_only_thought_of_is_none(qwen, opener, fields, more):
    choice = qwen.chat(opener, "A <tool_call> then?</think>\n\n", CALL, tools=[ADD], **fields, **more)
    assert (parts(choice), calls_of(choice)) == (("A <tool_call> then?", None), [("add", '{"a": 1, "b": 2}')])


def test_markers_in_a_users_text_change_nothing(qwen):
    messages = [{"role": "user", "content": "What is <think>"}]
    assert parts(qwen.chat(ROME, messages=messages, response_format=CITY_FORMAT)) == (None, ROME)


def test_a_continued_message_may_be_inside_its_thinking(qwen):
    def carry_on(start, *pieces):
        messages = [*QUESTION, {"role": "assistant", "content": start}]
        return parts(qwen.chat(*pieces, messages=messages, continue_final_message=True))

    assert carry_on("<think>First", "second</think>Done") == ("second", "Done")
    assert carry_on("<think>First</think>It is", " done") == (None, " done")


def test_the_clients_parsing_stream_never_sees_the_thinking(r1):
    class Place(BaseModel):
        city: str

    arguments = r1.saying("<think>Hm.</think>\n\n", ROME)
    with r1.client.chat.completions.stream(messages=QUESTION, response_format=Place, **arguments) as stream:
        [choice] = stream.get_final_completion().choices
    assert (thought_of(choice), choice.message.parsed) == ("Hm.", Place(city="Rome"))


@pytest.mark.parametrize(
    ("fields", "param", "pointer"),
    [
        ({"guided_regex": "([a-z"}, "guided_regex", None),
        ({"guided_choice": []}, "guided_choice", None),
        ({"guided_json": "{"}, "guided_json", None),
        ({"guided_json": {"type": "strng"}}, "guided_json", "#"),
        ({"structural_tag": {"format": {"type": "nothing"}}}, "structural_tag", "#/format/type"),
        ({"structural_tag": {**TAG, "structures": [{"schema": {}, "end": ""}]}}, "structural_tag", "#/structures/0"),
        ({"structural_tag": {"structures": 1}}, "structural_tag", None),
    ],
)
def test_errors_point_into_the_callers_constraint_not_the_tag_around_it(qwen, fields, param, pointer):
    error = qwen.refusal(**fields)
    assert error["param"] == param
    assert error["pointer"].startswith(pointer) if pointer else error.get("pointer") is None
    assert "elements" not in error["message"]
