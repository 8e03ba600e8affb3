"""What clients really send, and replies against OpenAI's own types."""

import openai
import pytest
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.live import events_of
from tests.server.openai.puppet import CITY, CITY_FORMAT, QUESTION, puppet_of

GRAMMAR = 'root ::= "yes" | "no"'
LOOKALIKES = {
    "guided_grammer": {"guided_grammer": GRAMMAR},
    "guided_ebnf": {"guided_ebnf": GRAMMAR},
    "guidedRegex": {"guidedRegex": "a+"},
    "lark": {"lark": 'start: "a"'},
    "structural_tags": {"structural_tags": [{"begin": "<a>"}]},
    "output_schema": {"output_schema": {"type": "boolean"}},
    "shape": {"shape": CITY},
    "rules": {"rules": GRAMMAR},
    "format": {"format": "json"},
    "guidedchoice": {"guidedchoice": ["a"]},
    "force_json": {"force_json": True},
    "cfg": {"cfg": 'start: "a"'},
    "output": {"output": {"anyOf": [CITY, {"type": "null"}]}},
    "options.pattern": {"options": {"pattern": "[0-9]+"}},
    "extra_body.tools": {"extra_body": {"tools": [{"function": {"name": "now"}}]}},
    "choices": {"choices": ["a", "b"]},
    "nvext.guided_json": {"nvext": {"ignore_eos": True, "guided_json": '{"type": "null"}'}},
    "extra_body.guided_choice": {"extra_body": {"guided_choice": ["yes", "no"]}},
    "extra_body.nvext.regex": {"extra_body": {"nvext": {"regex": "a"}}},
    "extra_body": {"extra_body": '{"guided_choice": ["yes"]}'},
    "output_config.format": {"output_config": {"format": {"type": "json"}}},
    "generationConfig.responseSchema": {"generationConfig": {"responseSchema": {"type": "BOOLEAN"}}},
    "options[0].grammar": {"options": [{"grammar": "a"}]},
}
INNOCENT = {
    "schema_version": "2",
    "trace": {"format": "w3c", "spans": list(range(5000)), "schema_id": 7},
    "nvext": {"ignore_eos": True, "guided_json": None, "guided_decoding_backend": "xgrammar"},
    "cfg_scale": 1.5,
    "guidance_scale": 2,
    "auth": {"scheme": "bearer"},
    "program_name": "x",
    "model_item": {"capabilities": {"builtin_tools": True}, "tools": ["search"], "num_schemas": 1},
    "db_schema": "public",
    "log_format": "json",
    "structured_logging": True,
    "routing": {"pattern": "round-robin"},
    "context": '{"type": "Feature", "properties": {"name": "Oslo"}}',
}


def post(puppet, *pieces, **fields):
    body = {"messages": QUESTION, "max_tokens": 60, **puppet.saying(*pieces, **fields)["extra_body"], "temperature": 0}
    return puppet.server.http.post("/v1/chat/completions", json=body)


@pytest.mark.parametrize("param", LOOKALIKES)
def test_what_looks_like_a_constraint_is_refused_on_every_route(smol, param):
    fields = LOOKALIKES[param]
    assert smol.refusal(**fields)["param"] == smol.refusal("completions", **fields)["param"] == param
    assert smol.server.refusal(text="a", **fields)["param"] == param
    assert smol.server.refusal(text="a", sampling_params=fields)["param"] == f"sampling_params.{next(iter(fields))}"


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"guided_json": CITY}},
        {"metadata": {"guided_regex": "a+"}},
        {"messages": [{**QUESTION[0], "guided_json": CITY}]},
        {"tools": [{"function": {"name": "go", "input_schema": CITY}}]},
        {"tools": [{"function": {"name": "go"}, "parameters": CITY}]},
        {"structured_outputs": {"json_schema": CITY}},
        {"response_format": {"type": "json_object", "json_schema": CITY}},
        {"response_format": {"type": "text", "schema": CITY}},
    ],
)
def test_a_constraint_in_the_wrong_known_field_is_refused(smol, fields):
    assert smol.refusal(**fields)["param"].startswith(next(iter(fields)))


def test_other_unknown_fields_pass(smol):
    assert smol.chat("Fine", **INNOCENT, metadata={"schema": "invoice"}).message.content == "Fine"
    assert smol.server.generate(text="a", sampling_params={"max_new_tokens": 1}, **INNOCENT)["output_ids"]


@pytest.mark.parametrize("stated", [{"type": "json_object"}, CITY_FORMAT])
def test_a_schema_holds_beside_json_mode_or_itself(smol, stated):
    choice = smol.chat('{"town": 1}', response_format=stated, guided_json=CITY)
    assert choice.message.content in ('{"city": "Oslo"}', '{"city": "Rome"}')


def test_a_top_k_of_0_is_off_and_a_top_p_of_0_is_greedy(smol):
    def text(**params):
        return smol.server.generate(text="a", sampling_params={"max_new_tokens": 8, "sampling_seed": 1, **params})[
            "text"
        ]

    assert text(top_k=0) == text() != text(temperature=0) == text(top_p=0)


def test_refusals_and_thinking_in_the_history_reach_the_template(smol, prompts):
    thought = {"type": "thinking", "thinking": "Secret.", "signature": "x"}
    turns = [
        {"role": "assistant", "content": [thought, {"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "content": None, "refusal": "Never."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Secret."}]}]},
    ]
    smol.chat("Fine", messages=[turn for one in turns for turn in (*QUESTION, one)] + QUESTION)
    assert "assistant\nNo.<" in prompts[-1] and "assistant\nNever.<" in prompts[-1] and "Secret" not in prompts[-1]
    assert smol.refusal(messages=[{"role": "user", "content": [thought]}])["param"] == "messages[0]"


def test_a_formats_description_reaches_the_model(smol, prompts):
    described = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY, "description": "The capital."}}
    smol.chat('{"city": "Oslo"}', messages=[{"role": "system", "content": "Be brief."}], response_format=described)
    assert prompts[-1].index("Be brief.") < prompts[-1].index("The capital.") < prompts[-1].index("<|im_end|>")


def test_replies_fit_the_types_and_count_the_thinking(qwen):
    said = ["<think>", "a", "b", "</think>", "c"]
    whole = post(qwen, *said, logprobs=True).json()
    assert ChatCompletion.model_validate(whole, strict=True).usage.completion_tokens_details.reasoning_tokens == 4
    assert whole["choices"][0]["message"]["refusal"] is whole["choices"][0]["logprobs"]["refusal"] is None
    *chunks, last = events_of(post(qwen, *said, stream=True, stream_options={"include_usage": True}))
    assert all(ChatCompletionChunk.model_validate(chunk, strict=True) and chunk["usage"] is None for chunk in chunks)
    assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
    assert post(qwen, "c <think>").json()["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}


def test_an_error_has_openais_code_beside_the_number(smol):
    error = smol.refusal(max_tokens=5000)
    assert (error["code"], error["code_name"]) == (400, "context_length_exceeded")


def test_strict_types_change_the_code_and_the_abort(marked_model_dir):
    with puppet_of(marked_model_dir, chat_template="{{ messages[0].content }}", strict_openai_types=True) as puppet:
        assert ErrorObject.model_validate(puppet.refusal(top_p=7), strict=True).code == "invalid_value"
        assert puppet.server.refusal(text=5)["code"] == 400
        with pytest.raises(openai.BadRequestError) as raised:
            puppet.chat("a", max_tokens=10**6)
        assert raised.value.code == "context_length_exceeded"
        slow = {"custom_logit_processor": "script", "custom_params": {"delay": 0.01}, "ignore_eos": True}
        stream = puppet.client.chat.completions.create(model="m", messages=QUESTION, stream=True, extra_body=slow)
        puppet.server.http.post("/abort_request", json={"rid": next(stream).id})
        [last] = list(stream)[-1].choices
        assert (last.finish_reason, last.aborted) == ("length", True)
