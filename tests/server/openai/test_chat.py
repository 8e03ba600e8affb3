"""Chat completions: replies, streams, sampling fields and constraints."""

import json
import math
import re

import openai
import pytest

from tests.server.live import events_of
from tests.server.openai import templates
from tests.server.openai.puppet import CITY, CITY_FORMAT, QUESTION, puppet_of


def texts(puppet, **fields):
    reply = puppet.client.chat.completions.create(model="m", messages=QUESTION, max_tokens=8, extra_body=fields)
    return [choice.message.content for choice in reply.choices]


def test_a_reply_counts_its_prompt_once_and_every_choice(smol, tokenizer):
    messages = [{"role": "user", "content": "Count this. " * 20}]
    arguments = {"messages": messages, "n": 3, **smol.saying("Hi there")}
    smol.client.chat.completions.create(**arguments)
    reply = smol.client.chat.completions.create(**arguments)
    prompt = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    assert (reply.object, reply.model, reply.id[:9]) == ("chat.completion", "m", "chatcmpl-")
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (index, "Hi there", "stop") for index in range(3)
    ]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 9, prompt + 9)
    assert 0 < usage.prompt_tokens_details.cached_tokens <= prompt


def test_a_stream_opens_every_choice_first_and_ends_with_the_usage(smol):
    scripted = smol.saying("Hi there")["extra_body"]
    body = {"messages": QUESTION, "n": 2, "stream": True, "stream_options": {"include_usage": True}, **scripted}
    *chunks, last = events_of(smol.server.http.post("/v1/chat/completions", json=body))
    shared = {(chunk["id"], chunk["created"], chunk["model"], chunk["object"]) for chunk in [*chunks, last]}
    assert shared == {(last["id"], last["created"], "acme/tiny", "chat.completion.chunk")}
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["index"] for choice in choices[:2]] == [0, 1]
    for index in (0, 1):
        assert [(c["delta"], c["finish_reason"]) for c in choices if c["index"] == index] == [
            ({"role": "assistant", "content": ""}, None),
            ({"content": "Hi"}, None),
            ({"content": " there"}, None),
            ({}, "stop"),
        ]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)


def test_usage_can_come_with_every_chunk(smol):
    options = {"continuous_usage_stats": True}
    stream = smol.client.chat.completions.create(
        messages=QUESTION, stream=True, stream_options=options, **smol.saying("Hi there")
    )
    assert [chunk.usage.completion_tokens for chunk in stream if chunk.usage] == [1, 2, 3]


def test_a_failure_in_mid_stream_makes_the_client_raise(smol):
    failing = {"custom_logit_processor": "script", "custom_params": {"fail_at": 2}, "ignore_eos": True}
    stream = smol.client.chat.completions.create(model="m", messages=QUESTION, stream=True, extra_body=failing)
    with pytest.raises(openai.APIError, match="the script failed"):
        list(stream)


def test_the_replys_id_aborts_it(smol):
    slow = {"custom_logit_processor": "script", "custom_params": {"delay": 0.01}, "ignore_eos": True}
    stream = smol.client.chat.completions.create(model="m", messages=QUESTION, n=2, stream=True, extra_body=slow)
    smol.server.http.post("/abort_request", json={"rid": next(stream).id})
    assert [chunk.choices[0].finish_reason for chunk in stream if chunk.choices[0].finish_reason] == ["abort"] * 2
    assert smol.client.chat.completions.create(messages=QUESTION, **smol.saying(request_id="mine")).id == "mine"


def test_the_output_limit(qwen):
    long = "x" * 140
    assert qwen.chat(*long, max_tokens=None).message.content == long
    assert qwen.chat(*long, max_tokens=3).finish_reason == "length"
    assert qwen.chat(*long, max_tokens=3, max_completion_tokens=2).message.content == "xx"
    assert len(qwen.chat("x", min_tokens=4, logprobs=True).logprobs.content) == 5


def test_stops(smol):
    cut = smol.chat("ok<", "EN", "D>more", stop=["<END>"])
    assert (cut.message.content, cut.finish_reason, cut.matched_stop) == ("ok", "stop", "<END>")
    assert smol.chat("ok<END>more", stop="<END>", include_stop_str_in_output=True).message.content == "ok<END>"
    assert smol.chat("ab 12 cd", stop_regex=r"\d").message.content == "ab "


def test_seeds_repeat_and_choices_differ(smol):
    first = texts(smol, seed=0, n=2)
    assert first == texts(smol, seed=0, n=2, temperature=None, stop=None)
    assert first[0] != first[1] and first != texts(smol, seed=1, n=2)


def test_logit_bias_and_penalties_reach_the_sampler(smol, tokenizer):
    bias = {"logit_bias": {str(tokenizer.convert_tokens_to_ids("Q")): 100}}
    assert texts(smol, **bias) == ["Q" * 8]
    assert texts(smol, temperature=0, repetition_penalty=0.01) != texts(smol, temperature=0)


def test_the_models_own_defaults_hold_for_chat_alone_and_give_way(qwen, marked_model_dir):
    """The model's generation_config.json has top_k 1."""
    assert len(set(texts(qwen, n=3))) == 1
    assert len(set(texts(qwen, n=3, top_k=-1, seed=1))) == 3
    assert len({choice.text for choice in qwen.complete(prompt="a", n=3, seed=1, model="m").choices}) == 3
    flags = {"sampling_defaults": "openai", "constrained_json_disable_any_whitespace": True}
    with puppet_of(marked_model_dir, chat_template=templates.GEMMA, **flags) as puppet:
        assert puppet.chat("{}", response_format={"type": "json_object"}).valid
        assert len(set(texts(puppet, n=3, seed=1))) == 3
    preferred = {"top_k": 50, "whitespace": "compact", "max_new_tokens": 30}
    with puppet_of(marked_model_dir, chat_template=templates.GEMMA, preferred_sampling_params=preferred) as puppet:
        assert len(set(texts(puppet, n=3, seed=1))) == 3
        assert puppet.chat(response_format=CITY_FORMAT).message.content.startswith('{"city":"')
        assert puppet.complete(prompt="a", **puppet.saying(*"x" * 40)).choices[0].text == "x" * 30


def test_logprobs_are_the_native_ones_with_bytes(smol):
    params = {"temperature": 0, "max_new_tokens": 4}
    meta = smol.server.generate(messages=QUESTION, sampling_params=params, return_logprob=True)["meta_info"]
    arguments = {"model": "m", "messages": QUESTION, "temperature": 0, "max_tokens": 4, "logprobs": True}
    entries = smol.client.chat.completions.create(**arguments, top_logprobs=3).choices[0].logprobs.content
    assert [e.logprob for e in entries] == pytest.approx([triple[0] for triple in meta["output_token_logprobs"]], 1e-3)
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].bytes == e.bytes for e in entries)
    with smol.client.chat.completions.stream(**arguments) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    assert [(e.token, e.top_logprobs) for e in streamed] == [(e.token, []) for e in entries]


def test_the_bytes_of_logprobs_add_up_to_characters_that_tokens_split(smol):
    choice = smol.chat(regex="🦊", logprobs=True, top_logprobs=2)
    assert len(choice.logprobs.content) > 1
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).startswith("🦊".encode())
    assert all(math.isfinite(other.logprob) for entry in choice.logprobs.content for other in entry.top_logprobs)


CITY_TEXT = r'\{"city": "(Oslo|Rome)"\}'
LEGACY_TAG = {"structures": [{"begin": "<c>", "schema": CITY, "end": "</c>"}], "triggers": ["<c"], "at_least_one": True}
FORMAT_TAG = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": CITY}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": CITY_FORMAT}, CITY_TEXT),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY, "strict": False}}}, CITY_TEXT),
        ({"response_format": {"type": "json_object", "schema": CITY}}, CITY_TEXT),
        ({"response_format": {"type": "structural_tag", **LEGACY_TAG}}, f"<c>{CITY_TEXT}</c>"),
        ({"response_format": FORMAT_TAG}, CITY_TEXT),
        ({"response_format": {"type": "text"}, "regex": "a{3}", "ebnf": ""}, "aaa"),
        ({"response_format": CITY_FORMAT, "whitespace": "compact"}, CITY_TEXT.replace(" ", "")),
        ({"structured_outputs": {"json": json.dumps(CITY), "disable_fallback": True}}, CITY_TEXT),
        ({"structured_outputs": {"regex": "a{3}", "disable_any_whitespace": False}}, "aaa"),
        ({"structured_outputs": {"choice": ["a.b", "c|d"]}}, r"a\.b|c\|d"),
        ({"structured_outputs": {"grammar": 'root ::= "p" | "q"'}}, "p|q"),
        ({"structured_outputs": {"structural_tag": json.dumps(FORMAT_TAG)}}, CITY_TEXT),
        ({"guided_json": CITY, "guided_decoding_backend": "outlines"}, CITY_TEXT),
        ({"guided_regex": "a{3}"}, "aaa"),
        ({"guided_choice": ["a.b", "c|d"]}, r"a\.b|c\|d"),
        ({"guided_grammar": 'root ::= "p" | "q"'}, "p|q"),
        ({"structured_outputs": {"grammar": 'start: "p" DIGIT\n%import common.DIGIT'}}, "p[0-9]"),
        ({"structural_tag": FORMAT_TAG}, CITY_TEXT),
        ({"json_schema": CITY}, CITY_TEXT),
    ],
)
def test_every_way_to_state_a_constraint_binds(llama3, fields, pattern):
    choice = llama3.chat("No", **fields)
    assert re.fullmatch(pattern, choice.message.content), choice.message.content
    assert (choice.finish_reason, choice.valid) == ("stop", True)


@pytest.mark.parametrize(
    "json_mode", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_mode_gives_an_object_that_the_model_may_lay_out(llama3, json_mode):
    laid_out = '{\n  "a": 1\n}'
    assert llama3.chat(laid_out, **json_mode).message.content == laid_out
    assert "\n" not in llama3.chat(laid_out, whitespace="standard", max_tokens=4, **json_mode).message.content
    assert llama3.chat("[1]", max_tokens=20, **json_mode).message.content.lstrip().startswith("{")


def test_a_document_that_was_cut_short_says_so(smol):
    assert smol.chat(response_format=CITY_FORMAT, max_tokens=2).finish_reason == "length"
    stopped = smol.chat('"a stop here"', guided_json={"type": "string"}, stop="stop")
    assert (stopped.message.content, stopped.valid) == ('"a ', False)


def test_messages_as_clients_send_them(smol, prompts):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "One", "name": "ann"},
        {
            "role": "assistant",
            "content": "Two",
            "parsed": {"a": 1},
            "refusal": None,
            "annotations": [],
            "tool_calls": [],
        },
        {"role": "user", "content": "Three"},
    ]
    smol.chat(messages=messages)
    assert prompts[-1].startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert prompts[-1].endswith("Two<|im_end|>\n<|im_start|>user\nThree<|im_end|>\n<|im_start|>assistant\n")
    smol.chat(messages=messages[:3], continue_final_message=True)
    assert prompts[-1].endswith("assistant\nTwo")
    smol.chat(messages=messages, add_generation_prompt=False)
    assert prompts[-1].endswith("Three<|im_end|>\n")
