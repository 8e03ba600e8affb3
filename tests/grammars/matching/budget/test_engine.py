"""`finish_within_budget` through `Engine`, on a model with random weights."""

import json
import re

import pytest

from structgen import Engine
from structgen.engine.errors import RequestError
from tests.grammars.matching.budget.test_budget_matcher import PERSON, QUOTE, SOURCE, record
from tests.server.live import SMALL


@pytest.fixture(scope="module")
def engine(tiny_model_dir):
    with Engine(tiny_model_dir, **SMALL) as engine:
        yield engine


def within(limit, **params):
    constraint = {} if "regex" in params else {"json_schema": PERSON}
    return {"finish_within_budget": True, "max_new_tokens": limit, "sampling_seed": 1, **constraint, **params}


def verdict(reply):
    meta = reply["meta_info"]
    return meta["finish_reason"]["type"], meta["valid"], meta["steered"]


@pytest.mark.parametrize(
    "params",
    [
        {"n": 4},
        {"n": 2, "temperature": 0, "repetition_penalty": 1.3},
        {"n": 2, "whitespace": "flexible", "key_order": "any", "extra_keys": True, "top_k": 1},
        {"n": 2, "ignore_eos": True, "min_new_tokens": 24},
        {"n": 2, "regex": "[a-z ]+[.]"},
    ],
)
def test_a_rambling_model_is_steered_to_a_valid_end(engine, params):
    for reply in engine.generate("a", within(24, **params)):
        assert verdict(reply) == ("stop", True, True)
        assert len(reply["output_ids"]) <= 24


def test_a_stop_token_that_the_document_needs_is_text(engine, tokenizer):
    params = within(3, regex="[a-z]+[.][a-z]", stop_token_ids=tokenizer.encode("."))
    assert re.fullmatch("[a-z]+[.][a-z]", engine.generate("a", params)["text"])


def test_an_output_that_just_fits_is_unchanged(engine):
    schema = record(a={"type": "string", "maxLength": 12}, b={"enum": ["red", "dark green"]}, c={"type": "boolean"})
    free = engine.generate("a", {"json_schema": schema, "sampling_seed": 1})
    for limit in (len(free["output_ids"]), 200):
        kept = engine.generate("a", within(limit, json_schema=schema))
        assert (kept["output_ids"], verdict(kept)) == (free["output_ids"], ("stop", True, False))


def test_reports_hold_only_the_tokens_that_were_kept(engine):
    params = within(24, json_schema=record(quote=QUOTE, note={"type": "string"}))
    reply = engine.generate("a", params, source=SOURCE, return_fields=True, return_logprob=True)
    meta = reply["meta_info"]
    assert verdict(reply) == ("stop", True, True)
    assert [entry[1] for entry in meta["output_token_logprobs"]] == reply["output_ids"]
    assert SOURCE[slice(*meta["fields"][0]["source_span"])] == json.loads(reply["text"])["quote"]


def test_a_stream_never_takes_text_back(engine):
    events = list(engine.generate("a", within(24), stream=True))
    assert all(events[-1]["text"].startswith(event["text"]) for event in events)
    assert events[-1]["text"] == engine.generate("a", within(24))["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_small_budget_is_refused_before_any_output(engine, stream):
    with pytest.raises(RequestError, match=r"needs \d+ tokens") as refusal:
        engine.generate("a", within(3), stream=stream)
    assert (refusal.value.status, refusal.value.param) == (400, "sampling_params.max_new_tokens")
    needed = int(re.search(r"needs (\d+)", str(refusal.value))[1])
    assert verdict(engine.generate("a", within(needed))) == ("stop", True, True)
