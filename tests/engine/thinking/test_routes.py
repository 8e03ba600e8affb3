"""Thinking on /generate, /extract, the chat route and in the clients, with each kind of marker."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from structgen import AsyncClient, Client
from structgen.client.errors import InputError, TruncatedError
from structgen.engine.async_engine import AsyncEngine
from structgen.engine.wire.requests import GenerateOptions
from tests.real_templates import save_model, tokenizer_for
from tests.server.live import events_of, live_server

QUESTION = [{"role": "user", "content": "Where?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
ROME, MUSING = '{"city": "Rome"}', 'Not {"city": 1}, café'
ON = {"chat_template_kwargs": {"enable_thinking": True}}
SPELLINGS = {  # What the model writes before its thought, unless the prompt does, and between that and the answer.
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "gemma4_v5": ("<|channel>thought\n", "\n<channel|>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}


def voice_of(tokenizer):
    """A logit processor that goes on with the text `say` and ends, or keeps to the tokens `among` if it may."""

    def voice(logits, output_ids, params):
        if "among" in params:
            logits[params["among"]] += 1e4
            return logits
        ids = tokenizer.encode(params["say"], add_special_tokens=False)
        said = tokenizer.decode(output_ids)
        if output_ids != ids[: len(output_ids)] and params["say"].startswith(said):
            ids = [*output_ids, *tokenizer.encode(params["say"][len(said) :], add_special_tokens=False)]
        logits[[*ids, tokenizer.eos_token_id][min(len(output_ids), len(ids))]] += 1e4
        return logits

    return voice


def serving(name, folder, **flags):
    tokenizer = tokenizer_for(name)
    with live_server(save_model(name, folder), logit_processors={"voice": voice_of(tokenizer)}, **flags) as server:
        opening, closing = SPELLINGS.get(name, ("", ""))
        yield SimpleNamespace(name=name, server=server, tokenizer=tokenizer, opening=opening, closing=closing)


@pytest.fixture(scope="module", params=SPELLINGS)
def model(request, tmp_path_factory):
    yield from serving(request.param, tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    """A server whose default is to think a little, with no forced text, and a template that has no switch."""
    defaults = {"default_chat_template_kwargs": {"enable_thinking": True}, "disable_jump_forward": True}
    defaults["preferred_sampling_params"] = {"thinking_token_budget": 5}
    yield from serving("deepseek_r1_distill", tmp_path_factory.mktemp("eager"), **defaults)


def generate(model, params, say=None, among=None, streams=False, **fields):
    """The reply. With `streams`, both kinds of stream must add up to it."""
    params = {"temperature": 0, "max_new_tokens": 100, **params}
    if say is not None or among:
        params["custom_params"] = {"among": among} if among else {"say": say}
        fields["custom_logit_processor"] = "voice"
    body = {"messages": QUESTION, "sampling_params": params, **fields}
    reply = model.server.generate(**body)
    if streams:
        deltas = model.server.generate(**body, stream=True, incremental_streaming_output=True)
        last = model.server.generate(**body, stream=True)[-1]
        for key in reply.keys() & {"text", "reasoning_content"}:
            assert "".join(event[key] for event in deltas) == last[key] == reply[key]
    return reply


def parts(reply):
    return reply.get("reasoning_content"), reply["text"]


def rambling(model, text="a"):
    return model.tokenizer.encode(text, add_special_tokens=False)[:1]


def test_under_a_constraint_the_answer_comes_at_once(model):
    reply = generate(model, {"json_schema": CITY}, ROME)
    assert parts(reply) == (None, ROME)
    off = {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": False}}
    assert reply["meta_info"]["prompt_tokens"] == model.server.http.post("/tokenize", json=off).json()["count"]


def test_a_thought_comes_first_and_leaves_the_reports_on_the_answer_as_they_are(model):
    schema = {"type": "object", "properties": {"city": {"type": "string", "x-verbatim": True}}, "required": ["city"]}
    params, fields = {"json_schema": schema, "stop": "Not"}, {"source": "To Rome", "return_fields": True}
    reply = generate(model, params, MUSING + model.closing + ROME, streams=True, **ON, **fields)
    meta = reply["meta_info"]
    assert (parts(reply), meta["valid"]) == ((MUSING, ROME), True)
    assert model.tokenizer.decode(reply["output_ids"][meta["reasoning_tokens"] :]) == ROME
    [report] = meta["fields"]
    assert (report["pointer"], report["span"], report["source_span"]) == ("/city", [9, 15], [3, 7])


def test_a_thoughts_own_tokens_do_not_count_against_a_confidence(model):
    params = {"regex": "yes", "thinking_token_budget": 8}
    [report] = generate(model, params, return_fields=True)["meta_info"]["fields"]
    assert (report["span"], report["confidence"]) == ([0, 3], pytest.approx(1))


def test_an_answer_keeps_the_whitespace_that_its_constraint_asks_for(model):
    reply = generate(model, {"regex": r"\n\n y+"}, f"Hm{model.closing}\n\n yy", **ON)
    assert (parts(reply), reply["meta_info"]["valid"]) == (("Hm", "\n\n yy"), True)


@pytest.mark.parametrize("constraint", [{"json_schema": CITY}, {}])
def test_a_budget_closes_the_thought(model, constraint):
    reply = generate(
        model, {**constraint, "thinking_token_budget": 7, "max_new_tokens": 40}, among=rambling(model), streams=True
    )
    assert reply["reasoning_content"] == "a" * 7
    assert model.tokenizer.decode(reply["output_ids"]).startswith("a" * 7 + model.closing.lstrip())
    assert reply["meta_info"]["valid"] if constraint else set(reply["text"]) == {"a"}


def test_a_budget_leaves_a_shorter_thought_alone_and_one_of_0_allows_none(model):
    params = {"json_schema": CITY, "thinking_token_budget": 30}
    assert parts(generate(model, params, f"Hm{model.closing}{ROME}")) == ("Hm", ROME)
    assert parts(generate(model, {**params, "thinking_token_budget": 0}, ROME, **ON)) == (None, ROME)


def test_a_thought_that_is_cut_inside_a_character_is_closed_all_the_same(model):
    reply = generate(model, {"json_schema": CITY, "thinking_token_budget": 4}, "語語語")
    assert (len(reply["reasoning_content"]), reply["meta_info"]["valid"]) == (2, True)


def test_a_limited_thought_leaves_room_for_the_answer_and_an_unlimited_one_may_not(model):
    params, among = {"json_schema": CITY, "max_new_tokens": 80}, rambling(model)
    reply = generate(model, {**params, "thinking_token_budget": 1000}, among=among)
    assert (reply["reasoning_content"], reply["meta_info"]["valid"]) == ("a" * 40, True)
    reply = generate(model, params, among=among, **ON)
    assert (parts(reply), reply["meta_info"]["valid"]) == (("a" * 80, ""), False)


def test_finish_within_budget_fits_the_thought_and_the_answer(model):
    schema = {"type": "string", "minLength": 40, "pattern": "^a*$"}
    params = {"json_schema": schema, "finish_within_budget": True, "max_new_tokens": 70}
    reply = generate(model, params, among=rambling(model), **ON)
    meta = reply["meta_info"]
    assert (meta["valid"], meta["steered"], meta["completion_tokens"]) == (True, True, 70)
    assert 0 < len(reply["reasoning_content"]) < 30
    error = model.server.refusal(messages=QUESTION, sampling_params={**params, "max_new_tokens": 43}, **ON)
    assert error["param"] == "sampling_params.max_new_tokens"


def test_random_thoughts_always_end_in_a_valid_answer(model):
    params = {"json_schema": CITY, "thinking_token_budget": 70, "n": 8, "sampling_seed": 1}
    for reply in model.server.generate(messages=QUESTION, sampling_params=params):
        assert json.loads(reply["text"])["city"] in ("Oslo", "Rome")
        assert reply["meta_info"]["reasoning_tokens"] <= 70 + 13


def test_drafts_stop_short_of_the_budget(model, guessing_pays):
    [token] = rambling(model)
    params = {"json_schema": CITY, "thinking_token_budget": 150, "temperature": 0, "logit_bias": {token: 100}}
    reply = model.server.generate(messages=QUESTION, sampling_params=params, prediction="a" * 400)
    assert (reply["reasoning_content"], reply["meta_info"]["valid"]) == ("a" * 150, True)
    assert reply["meta_info"]["drafted_tokens"]


def test_free_text_is_parted_when_asked_for_or_when_its_markers_would_be_hidden(model):
    assert parts(generate(model, {}, f"Hm{model.closing}Hello", streams=True, **ON)) == ("Hm", "Hello")
    whole = f"{model.opening}Hm{model.closing}Hello"
    assert parts(generate(model, {}, whole)) == ((None, whole) if model.name == "qwen3" else ("Hm", "Hello"))


def test_a_grammar_that_spells_the_thought_is_left_to_do_so(model):
    whole = f"{model.opening}Hm{model.closing}Hello"
    reply = generate(model, {"structural_tag": {"format": {"type": "const_string", "value": whole}}})
    assert parts(reply) == (None, whole)
    count = model.server.http.post("/tokenize", json={"messages": QUESTION}).json()["count"]
    assert reply["meta_info"]["prompt_tokens"] == count


@pytest.mark.parametrize("constraint", [{}, {"json_schema": CITY}, {"json_schema": CITY, "finish_within_budget": True}])
def test_the_chat_route_takes_a_budget(model, constraint):
    opening = model.opening.rstrip()
    voice = {"custom_logit_processor": "voice", "custom_params": {"say": opening + "a" * 200}, "temperature": 0}
    body = {"messages": QUESTION, "thinking_token_budget": 6, "max_tokens": 80, **voice, **constraint}
    reply = model.server.http.post("/v1/chat/completions", json=body).json()
    message = reply["choices"][0]["message"]
    assert message["reasoning_content"] == "a" * 6
    assert json.loads(message["content"])["city"] if constraint else set(message["content"]) == {"a"}


def test_extraction_gives_the_thought_beside_the_record(model):
    options = {"thinking_token_budget": 4, "sampling_params": {"logit_bias": {str(rambling(model)[0]): 100}}}
    body = {"text": "To Rome", "json_schema": CITY, **options}
    reply = model.server.http.post("/extract", json=body).json()
    assert (reply["reasoning_content"], reply["fields"][0]["span"]) == ("aaaa", [9, 15])
    assert reply["fields"][0]["alternatives"]
    assert events_of(model.server.http.post("/extract", json={**body, "stream": True}))[-1]["text"] == reply["text"]

    async def extract():
        async with AsyncClient(model.server.url) as client:
            return await client.extract("To Rome", CITY, **options)

    with Client(model.server.url) as client:
        for result in (asyncio.run(extract()), list(client.extract("To Rome", CITY, stream=True, **options))[-1]):
            assert (result.value, result.reasoning_content) == (reply["value"], "aaaa")
        assert client.extract("To Rome", CITY).reasoning_content == ""


def test_an_extraction_that_ends_inside_its_thought_says_so(eager):
    params = {"logit_bias": {str(rambling(eager)[0]): 100}, "max_new_tokens": 2}
    with Client(eager.server.url) as client:
        with pytest.raises(TruncatedError, match=r"the thought took 2.*thinking_token_budget"):
            client.extract("To Rome", CITY, sampling_params=params)
        for options in ({"thinking_token_budget": -1}, {"chat_template_kwargs": "on"}):
            with pytest.raises(InputError, match=next(iter(options))):
                client.extract("To Rome", CITY, **options)


def test_the_servers_defaults_hold_unless_the_request_has_its_own(eager):
    params, among = {"json_schema": CITY}, rambling(eager)
    assert generate(eager, params, among=among)["reasoning_content"] == "a" * 5
    assert generate(eager, {**params, "thinking_token_budget": 2}, among=among)["reasoning_content"] == "a" * 2
    assert parts(generate(eager, params, ROME, chat_template_kwargs={"enable_thinking": False})) == (None, ROME)
    assert eager.server.generate(text="Raw", sampling_params=params)["meta_info"]["valid"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"text": "Raw", **ON}, "chat_template_kwargs"),
        ({"text": "Raw", "sampling_params": {"thinking_token_budget": 3}}, "sampling_params.thinking_token_budget"),
        ({"messages": QUESTION, "chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs.tokenize"),
        (
            {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": "no"}},
            "chat_template_kwargs.enable_thinking",
        ),
        ({"messages": QUESTION, "chat_template_kwargs": {"guided_json": CITY}}, "chat_template_kwargs.guided_json"),
    ],
)
def test_what_could_have_no_effect_is_refused(eager, body, param):
    assert eager.server.refusal(**body)["param"] == param


def test_a_raw_prompt_gets_one_bos_or_on_request_none(eager):
    def count(text, **fields):
        return eager.server.generate(text=text, sampling_params={"max_new_tokens": 1}, **fields)["meta_info"][
            "prompt_tokens"
        ]

    assert (count("a"), count(eager.tokenizer.bos_token + "a"), count("a", add_special_tokens=False)) == (2, 2, 1)


def test_an_engine_that_is_given_plain_options_as_a_replica_is_sees_to_the_thought(eager, monkeypatch):
    native = AsyncEngine.generate
    monkeypatch.setattr(AsyncEngine, "generate", lambda engine, body, _: native(engine, body, GenerateOptions()))
    assert generate(eager, {"json_schema": CITY}, among=rambling(eager))["reasoning_content"] == "a" * 5


def test_a_conversation_that_asks_for_special_tokens_has_them_once(eager):
    body = {"messages": QUESTION, "sampling_params": {"max_new_tokens": 1}}
    plain, asking = (eager.server.generate(**body, **more)["meta_info"] for more in ({}, {"add_special_tokens": True}))
    assert asking["prompt_tokens"] == plain["prompt_tokens"]
