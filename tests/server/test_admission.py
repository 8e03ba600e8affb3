"""Bad input gets a 400 that names the field and the cause, and harms nothing."""

import json

import pytest

from tests.server.scripted import slow

BAD_PARAMS = [
    ("temperature", -1, "greater than or equal to 0, got -1"),
    ("temperature", "1", "must be a number, got '1'"),
    ("temperature", True, "must be a number, got true"),
    ("temperature", 10**400, "must be a"),
    ("top_p", -0.1, "greater than or equal to 0"),
    ("top_p", 1.5, "less than or equal to 1, got 1.5"),
    ("top_k", -2, "-1"),
    ("top_k", 1.5, "must be an integer"),
    ("min_p", 2, "less than or equal to 1"),
    ("frequency_penalty", 2.5, "less than or equal to 2"),
    ("presence_penalty", -3, "greater than or equal to -2"),
    ("repetition_penalty", 0, "greater than 0"),
    ("max_new_tokens", -1, "greater than or equal to 0"),
    ("max_new_tokens", 2048, "context length of 2048"),
    ("min_new_tokens", 129, "at most max_new_tokens (128)"),
    ("n", 4097, "4096"),
    ("sampling_seed", 2**63, "less than"),
    ("stream_interval", 0, "greater than or equal to 1"),
    ("stop", 5, "must be a string or a list, got 5"),
    ("stop", ["x"] * 33, "at most 32"),
    ("stop_regex", "(a", "missing"),
    ("stop_regex", "a*", "empty"),
    ("stop_token_ids", [49152], "outside the vocabulary"),
    ("logit_bias", {"cat": 1}, "not a token id"),
    ("logit_bias", {"49152": 1}, "outside the vocabulary"),
    ("whitespace", "pretty", "'standard', 'compact' or 'flexible'"),
    ("finish_within_budget", True, "needs a constraint"),
    ("temprature", 1, "did you mean temperature?"),
    ("max_tokens", 1, "did you mean max_new_tokens?"),
    ("choice", ["a"], "not a sampling parameter"),
    ("json_schema", "{", "JSON"),
    ("json_schema", 7, "must be a string or an object"),
]

BAD_BODIES = [
    ({"text": None}, "text", "exactly one"),
    ({"input_ids": [1]}, "input_ids", "got text and input_ids"),
    ({"text": ""}, "text", "empty"),
    ({"text": []}, "text", "empty"),
    ({"text": ["a", 5]}, "text[1]", "must be a string"),
    ({"text": ["a", "word " * 3000]}, "text[1]", "over the context length of 2048"),
    ({"text": "x" * 1_000_000}, "text", "characters"),
    ({"text": None, "input_ids": [1] * 2048}, "input_ids", "leaves no room"),
    ({"text": None, "input_ids": [[1], []]}, "input_ids[1]", "empty"),
    ({"text": None, "input_ids": [1, -1]}, "input_ids[1]", "greater than or equal to 0"),
    ({"text": None, "input_ids": [[1], [2, "3"]]}, "input_ids[1][1]", "must be an integer"),
    ({"text": None, "input_ids": [49152]}, "input_ids", "outside the vocabulary"),
    ({"text": None, "messages": [{"content": "a"}]}, "messages[0].role", "is required"),
    ({"text": None, "messages": [{"role": "user"}]}, "messages[0].content", "is required"),
    ({"text": None, "messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "messages[0].content[0]", "audio"),
    ({"sampling_params": 3}, "sampling_params", "must be an object or a list"),
    ({"sampling_params": [{}, {}]}, "sampling_params", "one entry for each prompt"),
    ({"text": ["a", "b"], "sampling_params": [{}, {"top_p": 2}]}, "sampling_params[1].top_p", "got 2"),
    ({"text": ["a", "b"], "sampling_params": [{}, {"n": 2}]}, "sampling_params[1].n", "same for every prompt"),
    ({"sampling_params": {"logit_bias": {"5": 1e31}}}, "sampling_params.logit_bias.5", "less than"),
    ({"sampling_params": {"custom_params": {"a": [[1]]}}}, "sampling_params.custom_params.a[0]", "must be a string"),
    ({"sampling_params": {"regex": "a", "json_schema": {}}}, "sampling_params.regex", "only one constraint"),
    ({"json_schema": {}, "sampling_params": {"json_schema": {}}}, "json_schema", "only one constraint"),
    ({"regex": "a"}, "regex", "inside sampling_params"),
    ({"temperature": 0}, "temperature", "inside sampling_params"),
    ({"response_format": {"type": "json_object"}}, "response_format", "inside sampling_params"),
    ({"sampling_param": {"regex": "a"}}, "sampling_param", "did you mean sampling_params?"),
    ({"return_hidden_states": True}, "return_hidden_states", "not supported"),
    ({"bootstrap_port": 1}, "bootstrap_port", "not supported"),
    ({"return_fields": True}, "return_fields", "needs a constraint"),
    ({"return_logprob": True, "logprob_start_len": 2}, "logprob_start_len", "past the end"),
    ({"return_logprob": True, "token_ids_logprob": [49152]}, "token_ids_logprob", "outside the vocabulary"),
    ({"custom_logit_processor": "os:system"}, "custom_logit_processor", "--logit-processors: script"),
    ({"lora_path": "adapter"}, "lora_path", "--lora-paths: none"),
    ({"image_data": "aGk="}, "image_data", "does not take images"),
    ({"text": ["a", "b"], "rid": ["x", "x"]}, "rid", "given twice"),
    ({"text": ["a", "b"], "rid": ["x"]}, "rid", "one entry for each prompt"),
    ({"stream": "yes"}, "stream", "true or false"),
]

BAD_CONSTRAINTS = [
    ("json_schema", {"type": "strng"}),
    ("json_schema", False),
    ("json_schema", {"enum": []}),
    ("json_schema", {"type": "integer", "minimum": 5, "maximum": 4}),
    ("json_schema", {"$ref": "#"}),
    ("json_schema", {"$ref": "#/$defs/missing"}),
    ("json_schema", {"$ref": "other.json"}),
    ("regex", "([a-z"),
    ("structural_tag", {"type": "structural_tag", "format": {"type": "nonsense"}}),
]


@pytest.mark.parametrize(("name", "value", "cause"), BAD_PARAMS, ids=lambda value: str(value)[:20])
def test_bad_sampling_parameter(served, name, value, cause):
    error = served.refusal(text="a", sampling_params={name: value})
    assert (error["param"], error["type"]) == (f"sampling_params.{name}", "invalid_request_error")
    assert error["message"].startswith(f"sampling_params.{name}: ")
    assert cause in error["message"]


@pytest.mark.parametrize(("fields", "param", "cause"), BAD_BODIES)
def test_bad_field(served, fields, param, cause):
    error = served.refusal(**{"text": "a", **fields})
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"text": "a",}', "line 1 column"),
        (b'{"text": "\xff"}', "utf-8"),
        (b"[1]", "must be a JSON object"),
        (b'{"text": "a", "sampling_params": {"top_p": NaN}}', "NaN"),
        (b'{"text": "a", "sampling_params": {"temperature": 1e999}}', "finite"),
        (b'{"text": "a", "rid": "\\ud800"}', "rid: holds a lone surrogate"),
        (b'{"\\ud800": 1}', "lone surrogate"),
        (b'{"text": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"a":' * 257 + b"1" + b"}" * 257, "--max-json-depth"),
        (b"[" * 100_000, "--max-json-depth"),
    ],
    ids=range(11),
)
def test_bad_json(served, raw, cause):
    response = served.http.post("/generate", content=raw)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_bad_constraints_are_refused_before_any_header_while_others_run(served):
    with served.open_request(slow(rid="bystander")):
        for kind, value in BAD_CONSTRAINTS:
            for stream in (False, True):
                error = served.refusal(text="a", stream=stream, sampling_params={kind: value})
                assert error["param"] == f"sampling_params.{kind}"
        assert served.state()["in_flight"] == 1
        assert served.generate(text="a", sampling_params={"regex": "yes|no"})["text"] in ("yes", "no")


def test_schema_error_has_its_place(served):
    schema = {"properties": {"tag": {"type": "string", "pattern": r"(a)\1"}}, "required": ["tag"]}
    error = served.refusal(text="a", json_schema=schema)
    assert (error["param"], error["kind"]) == ("json_schema", "UnsupportedSchemaError")
    assert (error["pointer"], error["keyword"]) == ("#/properties/tag/pattern", "pattern")


def test_one_bad_item_fails_a_batch_before_any_work(served):
    steps = served.state()["steps"]
    error = served.refusal(text=["a", "b"], sampling_params=[{}, {"regex": "("}])
    assert error["param"] == "sampling_params[1].regex"
    assert served.state()["steps"] == steps


def test_nulls_neutral_values_and_harmless_fields_pass(served):
    params = {"temperature": 0, "max_new_tokens": 3}
    noise = {"rid": None, "image_data": [], "lora_path": None, "return_hidden_states": False, "priority": 3, "new": 1}
    empty = {"top_p": None, "stop": None, "stop_regex": "", "regex": "", "json_schema": "", "logit_bias": {}}
    plain = served.generate(text="a", sampling_params=params)
    assert served.generate(text="a", sampling_params=params | empty, **noise)["text"] == plain["text"]


def test_body_may_have_a_bom_a_surrogate_pair_and_any_content_type(served):
    body = {"text": "🦊", "sampling_params": {"json_schema": {"const": 10**30}}}
    response = served.http.put("/generate", content=b"\xef\xbb\xbf" + json.dumps(body).encode())
    assert response.json()["text"] == str(10**30)


def test_schemas_that_differ_in_key_order_keep_their_own(served):
    for keys in (["why", "answer"], ["answer", "why"]):
        schema = {"type": "object", "properties": {key: {"type": "boolean"} for key in keys}, "required": sorted(keys)}
        assert list(json.loads(served.generate(text="a", json_schema=schema)["text"])) == keys


def test_unknown_route_and_method_have_the_error_shape(served):
    assert served.refusal(404, "/nowhere")["type"] == "not_found_error"
    response = served.http.get("/generate")
    assert response.json()["error"]["code"] == 405
    assert "POST" in response.headers["Allow"]


def test_requests_that_would_exhaust_memory(served):
    error = served.refusal(text="a", json_schema={"type": "string", "x-verbatim": True}, source="a" * 1_000_001)
    assert "--max-source-chars" in error["message"]
    logprobs = {"return_logprob": True, "top_logprobs_num": 1024, "logprob_start_len": 0}
    error = served.refusal(input_ids=[9] * 2000, sampling_params={"n": 10, "max_new_tokens": 1}, **logprobs)
    assert "20490240 alternatives; --max-logprob-alternatives" in error["message"]
