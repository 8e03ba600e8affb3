"""The replies of /generate."""

import json
import math

import pytest

GREEDY = {"temperature": 0, "max_new_tokens": 6}
PAIR = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}, "size": {"enum": ["small", "large"]}},
    "required": ["open", "size"],
}


def test_reply(served, says, tokenizer):
    reply = served.generate(**says(" Hello there"), rid="greeting")
    meta = reply["meta_info"]
    assert reply["text"] == " Hello there"
    assert reply["output_ids"] == [*tokenizer.encode(" Hello there"), tokenizer.eos_token_id]
    assert meta["finish_reason"] == {"type": "stop", "matched": tokenizer.eos_token_id}
    assert (meta["id"], meta["completion_tokens"]) == ("greeting", len(reply["output_ids"]))
    assert meta["prompt_tokens"] == len(tokenizer.encode("Say:"))
    assert meta["e2e_latency"] > 0
    assert "valid" not in meta


def test_the_three_inputs_agree(served, tokenizer):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    as_system = [{**messages[0], "role": "system"}, messages[1]]
    text = tokenizer.apply_chat_template(as_system, add_generation_prompt=True, tokenize=False)
    inputs = [{"messages": messages}, {"text": text}, {"input_ids": tokenizer.encode(text)}]
    first, *others = (served.generate(**one, sampling_params=GREEDY)["output_ids"] for one in inputs)
    assert others == [first, first]


def test_batch_is_prompt_by_prompt(served):
    params = [{"regex": "one", "n": 2}, {"regex": "two", "n": 2}]
    replies = served.generate(text=["a", "b"], sampling_params=params, rid="job", return_logprob=[True, False])
    assert [reply["text"] for reply in replies] == ["one", "one", "two", "two"]
    assert [reply["meta_info"]["id"] for reply in replies] == ["job_0", "job_1", "job_2", "job_3"]
    assert ["output_token_logprobs" in reply["meta_info"] for reply in replies] == [True, True, False, False]
    assert [reply["meta_info"]["id"] for reply in served.generate(text=["a"], rid=["x"], sampling_params=GREEDY)] == [
        "x"
    ]


def test_seeds(served):
    def draws(**params):
        replies = served.generate(text=["a"], sampling_params={"max_new_tokens": 6, **params})
        return [tuple(reply["output_ids"]) for reply in replies]

    four = draws(sampling_seed=0, n=4)
    assert len(set(four)) == 4
    assert draws(sampling_seed=0, n=4) == four
    assert draws(sampling_seed=0) == four[:1]
    assert set(draws(sampling_seed=1, n=4)).isdisjoint(four)
    assert draws() != draws()


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0.2},
        {"top_p": 0.01},
        {"top_k": 2},
        {"min_p": 0.9},
        {"logit_bias": {"7": 100}},
        {"frequency_penalty": -2},
        {"presence_penalty": -2, "top_k": 10**30},
        {"repetition_penalty": 0.01},
    ],
)
def test_parameter_reaches_the_sampler(served, change):
    params = {"sampling_seed": 5, "max_new_tokens": 8, "logit_bias": {"500": 9, "501": 9}}
    plain = served.generate(text="a", sampling_params=params)
    assert served.generate(text="a", sampling_params=params | change)["output_ids"] != plain["output_ids"]


@pytest.mark.parametrize(
    ("prompt_tokens", "params", "length"),
    [
        (1, {}, 128),
        (2040, {}, 8),
        (1910, {"max_new_tokens": None}, 138),
        (1910, {"use_remaining_context": True}, 138),
        (1910, {"regex": "[0-9]{500}"}, 138),
        (2048, {"max_new_tokens": 0}, 0),
    ],
)
def test_output_limit(served, prompt_tokens, params, length):
    meta = served.generate(input_ids=[9] * prompt_tokens, sampling_params={"ignore_eos": True, **params})["meta_info"]
    assert (meta["finish_reason"], meta["completion_tokens"]) == ({"type": "length", "length": length}, length)


def test_each_sample_of_a_schema_is_valid(served):
    for reply in served.generate(text="a", sampling_params={"json_schema": json.dumps(PAIR), "n": 3}):
        meta = reply["meta_info"]
        assert list(json.loads(reply["text"])) == ["open", "size"]
        assert (meta["valid"], meta["steered"], meta["finish_reason"]["type"]) == (True, False, "stop")
        assert 0 < meta["forced_tokens"] < meta["completion_tokens"]


def test_whitespace_option(served):
    assert " " not in served.generate(text="a", json_schema=PAIR, sampling_params={"whitespace": "compact"})["text"]


def test_cut_off_json_is_length_and_invalid(served):
    meta = served.generate(text="a", json_schema=PAIR, sampling_params={"max_new_tokens": 4})["meta_info"]
    assert (meta["finish_reason"]["type"], meta["valid"]) == ("length", False)


def test_fields(served):
    reply = served.generate(text="a", json_schema=PAIR, return_fields=True)
    fields, value = reply["meta_info"]["fields"], json.loads(reply["text"])
    assert {f["pointer"][1:]: json.loads(reply["text"][slice(*f["span"])]) for f in fields} == value
    assert all(0 < field["confidence"] < 1 and not field["forced"] for field in fields)


def test_verbatim_value_has_its_place_in_the_source(served):
    schema = {"type": "array", "items": {"type": "string", "x-verbatim": True}, "minItems": 1, "maxItems": 1}
    sources = ['猫 "Blue" 🦊', "Green fox"]
    replies = served.generate(text=["a", "b"], json_schema=schema, source=sources, return_fields=True)
    for reply, source in zip(replies, sources, strict=True):
        assert [source[slice(*reply["meta_info"]["fields"][0]["source_span"])]] == json.loads(reply["text"])
    assert served.refusal(text="a", json_schema=schema)["param"] == "source"
    assert served.refusal(text="a", json_schema=schema, source="", stream=True)["param"] == "json_schema"


def test_a_repeated_verbatim_value_has_each_mention_in_turn(served):
    names = [{"type": "string", "x-verbatim": True, "const": name} for name in ("Kim", "Lee", "Kim")]
    schema = {"type": "array", "prefixItems": names, "items": False, "minItems": 3}
    source = "Kim met Lee. Later Kim left."
    reply = served.generate(text="a", json_schema=schema, source=source, return_fields=True)
    assert [field["source_span"] for field in reply["meta_info"]["fields"]] == [[0, 3], [8, 11], [19, 22]]


def test_logprobs(served, tokenizer):
    ids = tokenizer.encode("One two three four")
    options = {"top_logprobs_num": 2, "token_ids_logprob": [5], "logprob_start_len": 1, "return_text_in_logprobs": True}
    reply = served.generate(input_ids=ids, sampling_params=GREEDY, return_logprob=True, **options)
    meta = reply["meta_info"]
    assert [triple[1:] for triple in meta["input_token_logprobs"]] == [[i, tokenizer.decode([i])] for i in ids[1:]]
    assert meta["input_token_logprobs"][0][0] is meta["input_top_logprobs"][0] is None
    assert [triple[1] for triple in meta["output_token_logprobs"]] == reply["output_ids"]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert [[triple[1] for triple in chosen] for chosen in meta["output_token_ids_logprobs"]] == [[5]] * 6


def test_masked_logprobs_are_finite(served):
    reply = served.generate(text="a", sampling_params={"regex": "[01]"}, return_logprob=True, token_ids_logprob=[900])
    logprob, token_id, text = reply["meta_info"]["output_token_ids_logprobs"][0][0]
    assert (token_id, text) == (900, None)
    assert -math.inf < logprob < -1e38


def test_prefix_cache_salt_and_flush(served):
    def cached(**fields):
        return served.generate(input_ids=[77] * 200, sampling_params=GREEDY, **fields)["meta_info"]["cached_tokens"]

    assert [cached(), cached(cache_salt="a"), cached(extra_key="a")] == [0, 0, 0]
    assert min(cached(), cached(cache_salt="a")) > 100
    assert served.http.post("/flush_cache").text.startswith("Cache flushed.")
    assert cached() == 0
