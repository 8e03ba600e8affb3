"""Grammars in the core: masks, forced text and endings."""

import json
from dataclasses import replace

import pytest

from structgen.engine.core import outbox
from structgen.engine.ipc.messages import LogprobOptions
from structgen.engine.ipc.packed_logprobs import LOWEST
from tests.engine.core.driver import Driver, spec

PROMPT = [504, 2644, 2643, 335]
EOS = 2
RECORD = {
    "type": "object",
    "properties": {
        "family name": {"type": "string", "maxLength": 12},
        "colour": {"enum": ["deep sea green", "red"]},
        "is_open": {"type": "boolean"},
    },
    "required": ["family name", "colour", "is_open"],
}


@pytest.fixture(scope="module")
def token(tokenizer):
    def only_token(text):
        (token_id,) = tokenizer.encode(text)
        return token_id

    return only_token


def preferring(*tokens):
    return {"processor": "prefer", "custom_params": {"tokens": tokens}}


def test_jump_forward_changes_nothing_but_the_number_of_steps(driver, tiny_model_dir, tokenizer, lower):
    def run(on):
        settings = {"constraint": lower("json_schema", RECORD), "temperature": 1.0, "frequency_penalty": 1.5}
        before = on.call("stats").steps
        outcomes = on.run(*(spec(PROMPT, 80, seed=seed, logprobs=LogprobOptions(2), **settings) for seed in range(6)))
        return outcomes, on.call("stats").steps - before

    with Driver(tiny_model_dir, dtype="float32", disable_jump_forward=True) as stepwise:
        (fast, fast_steps), (slow, slow_steps) = run(driver), run(stepwise)
    assert fast_steps < slow_steps - 10
    for jumped, stepped in zip(fast, slow, strict=True):
        assert list(json.loads(tokenizer.decode(jumped.tokens))) == RECORD["required"]
        assert (jumped.tokens, jumped.finish.kind) == (stepped.tokens, "grammar")
        assert jumped.num_forced > 10
        assert stepped.num_forced == 0
        expected = [entry.logprob for entry in stepped.logprobs]
        assert [entry.logprob for entry in jumped.logprobs] == pytest.approx(expected, abs=1e-3)
        assert [value for value, _ in jumped.logprobs[0].top] == [0.0, LOWEST]


def test_few_columns_give_the_draws_of_all_columns(driver, lower):
    settings = {"constraint": lower("regex", "[0-9]{12}"), "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3}
    narrow = driver.run(*(spec(PROMPT, 20, seed=seed, **settings) for seed in range(4)))
    whole = driver.run(*(spec(PROMPT, 20, seed=seed, confidence=True, **settings) for seed in range(4)))
    assert [outcome.tokens for outcome in narrow] == [outcome.tokens for outcome in whole]


def test_a_limit_inside_forced_text_is_a_length_finish(driver, lower):
    constraint = lower("json_schema", RECORD)
    whole = driver.one(PROMPT, 80, constraint=constraint)
    for limit in range(len(whole.tokens) + 1):
        cut = driver.one(PROMPT, limit, constraint=constraint)
        done = limit == len(whole.tokens)
        assert cut.tokens == whole.tokens[:limit]
        assert cut.finish.kind == ("grammar" if done else "length")


def test_wholly_forced_output_takes_one_step(driver, tokenizer, lower):
    before = driver.call("stats").steps
    outcome = driver.one(PROMPT, 20, constraint=lower("regex", "All is well that ends well"))
    assert tokenizer.decode(outcome.tokens) == "All is well that ends well"
    assert (outcome.num_forced, driver.call("stats").steps - before) == (len(outcome.tokens), 1)


def test_the_grammar_wins_over_min_new_tokens(driver, tokenizer, lower):
    outcome = driver.one(PROMPT, 30, constraint=lower("regex", "yes|no"), min_new_tokens=20)
    assert tokenizer.decode(outcome.tokens) in ("yes", "no")
    assert outcome.finish.kind == "grammar"


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 0.01}, {"min_p": 1.0}])
def test_the_mask_comes_before_truncation_and_bias(driver, lower, token, settings):
    bias = {token("x"): 1e30, token("7"): 50.0}
    outcome = driver.one(PROMPT, constraint=lower("regex", "[0-9]"), temperature=1.0, logit_bias=bias, **settings)
    assert outcome.tokens == [token("7")]


def test_ending_tokens_are_masked_until_the_document_may_end(driver, tokenizer, lower, token):
    stops = {"stop_token_ids": frozenset({token("stop")})}
    settings = preferring(EOS, 0, 1, token("stop"), token("a"), token('"')) | stops
    string = driver.one(PROMPT, 20, constraint=lower("json_schema", {"type": "string", "maxLength": 5}), **settings)
    assert tokenizer.decode(string.tokens) == '"aaaaa"'

    integer = lower("json_schema", {"type": "integer"})
    stopped = driver.one(PROMPT, constraint=integer, **preferring(token("stop"), token("4")), **stops)
    assert (stopped.tokens, stopped.finish.kind) == ([token("4"), token("stop")], "token")
    ignoring = driver.one(PROMPT, 3, constraint=integer, ignore_eos=True, **preferring(EOS, token("4")))
    assert (ignoring.tokens, ignoring.finish.kind) == ([token("4")] * 3, "length")


def test_a_stop_token_inside_forced_text_ends_the_output(driver, tokenizer, lower, token):
    constraint = lower("json_schema", {"const": "do not stop here"})
    outcome = driver.one(PROMPT, 30, constraint=constraint, stop_token_ids=frozenset({token(" stop")}))
    assert (tokenizer.decode(outcome.tokens), outcome.finish.kind) == ('"do not stop', "token")


def test_a_model_that_loves_newlines_or_zeros_still_finishes(driver, tokenizer, lower, token):
    spacious = lower("json_schema", {"type": "object"}, whitespace="flexible")
    outcome = driver.one(PROMPT, 500, constraint=spacious, **preferring(token("\n"), token("}"), token("{"), EOS))
    assert json.loads(tokenizer.decode(outcome.tokens, skip_special_tokens=True)) == {}

    number = lower("json_schema", {"type": "number"})
    outcome = driver.one(PROMPT, 500, constraint=number, **preferring(token("0"), token("."), EOS))
    assert outcome.finish.kind != "length"
    assert json.loads(tokenizer.decode(outcome.tokens, skip_special_tokens=True)) == 0


def test_confidence_is_read_from_the_raw_logits(driver, reference, lower, token):
    digits = [token(str(digit)) for digit in range(10)]
    settings = {"temperature": 0.3, "logit_bias": {digits[3]: 50.0}, "confidence": True}
    outcome = driver.one(PROMPT, constraint=lower("regex", "[0-9] apples"), **settings)
    probabilities = reference(PROMPT)[-1].softmax(0)
    first, *forced = outcome.confidence
    assert first.allowed_mass == pytest.approx(probabilities[digits].sum().item(), rel=1e-3)
    assert first.probability == pytest.approx(probabilities[digits[3]].item() / first.allowed_mass, rel=1e-3)
    assert [(entry.probability, entry.allowed_mass) for entry in forced] == [(1.0, 1.0)]


@pytest.mark.parametrize("ending", ["", ", the end"])
def test_a_word_in_free_text_may_end_the_grammar_or_force_text(driver, tokenizer, lower, token, ending):
    constraint = lower("regex", ".{28}" + ending)
    outcome = driver.one(PROMPT, 20, constraint=constraint, logit_bias={token(" international"): 100.0})
    assert tokenizer.decode(outcome.tokens) == " international" * 2 + ending
    assert outcome.finish.kind == "grammar"


def test_forced_text_that_opens_an_output_comes_after_all_of_the_prompts_logprobs(driver, lower):
    settings = {"constraint": lower("regex", "The answer is [0-9]"), "logprobs": LogprobOptions(prompt_start=0)}
    outcome = driver.one(PROMPT, 20, **settings)
    assert outcome.forced_at[0] == 0 and [position.token_id for position in outcome.prompt_logprobs] == PROMPT


def test_a_sample_in_no_hurry_gets_the_same_output_in_fewer_updates(driver, lower, token, monkeypatch):
    monkeypatch.setattr(outbox, "QUIET_S", 3600.0)
    field = {"type": "string", "minLength": 9, "maxLength": 9}
    schema = {"properties": {"first name": field, "last name": field}, "required": ["first name", "last name"]}
    settings = {"constraint": lower("json_schema", schema | {"type": "object"}), "logit_bias": {token("a"): 100.0}}
    specs = [replace(spec(PROMPT, 60, confidence=True, **settings), each_step=flag) for flag in (True, False)]
    prompt, held = driver.run(*specs)
    assert (held.tokens, held.forced_at, held.finish) == (prompt.tokens, prompt.forced_at, prompt.finish)
    assert len(held.confidence) == len(held.tokens) and held.forced_at
    assert held.num_updates <= 2 and prompt.num_updates + prompt.num_drafted >= 18
