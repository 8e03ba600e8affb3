"""Sampling parameters through the core, against the same steps done by hand on transformers' logits."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM

from structgen.engine.core.sample import CoreSample
from structgen.engine.ipc.messages import LogprobOptions
from structgen.engine.ipc.packed_logprobs import LOWEST
from tests.engine.core.driver import Driver, spec

PROMPT = [504, 2644, 2643, 335, 260, 1171, 28, 284]
EOS = 2


def by_hand(logits, output, frequency=0.0, presence=0.0, repetition=1.0, bias=None):
    logits = logits.clone()
    for token, count in Counter(output).items():
        logits[token] -= frequency * count + presence
        logits[token] *= repetition if logits[token] < 0 else 1 / repetition
    for token, value in (bias or {}).items():
        logits[token] += value
    return logits


@pytest.mark.parametrize("logprobs", [None, LogprobOptions(top=3, token_ids=(9, 700))])
def test_penalties_and_bias_follow_the_order_of_operations(driver, reference, logprobs):
    bias = {700: 9.0, 701: 8.0, PROMPT[0]: 7.5}
    settings = {"frequency_penalty": 0.3, "presence_penalty": -0.2, "repetition_penalty": 1.5, "logit_bias": bias}
    outcome = driver.one(PROMPT, 24, logprobs=logprobs, **settings)
    rows = reference(PROMPT + outcome.tokens)[len(PROMPT) - 1 : -1]
    expected = [by_hand(row, outcome.tokens[:at], 0.3, -0.2, 1.5, bias).log_softmax(0) for at, row in enumerate(rows)]
    assert outcome.tokens == [row.argmax().item() for row in expected]
    assert 1 < len(set(outcome.tokens)) < 24
    for entry, row in zip(outcome.logprobs, expected, strict=bool(logprobs)):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        assert [token for _, token in entry.top] == row.topk(3).indices.tolist()
        assert [value for value, _ in entry.chosen] == pytest.approx(row[[9, 700]].tolist(), abs=1e-3)


def test_logprobs_are_read_after_temperature_and_before_truncation(driver, reference):
    outcome = driver.one(PROMPT, 1, temperature=0.5, top_k=2, logprobs=LogprobOptions(top=4))
    expected = (reference(PROMPT)[-1] / 0.5).log_softmax(0).topk(4).values.tolist()
    assert [value for value, _ in outcome.logprobs[0].top] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("start", [0, 5, 23, 24])
def test_prompt_logprobs_survive_a_warm_cache_and_chunking(tiny_model_dir, reference, start, monkeypatch):
    monkeypatch.setattr("structgen.engine.core.outbox._SCORES_BYTES", 40)  # So that they come in parts.
    prompt = PROMPT * 3
    with Driver(tiny_model_dir, dtype="float32", chunked_prefill_size=7, page_size=4) as driver:
        driver.one(prompt, 1)
        outcome = driver.one(prompt, 0, logprobs=LogprobOptions(prompt_start=start), logit_bias={prompt[7]: 5.0})
    expected = reference(prompt).log_softmax(1)
    assert (outcome.tokens, outcome.finish.kind) == ([], "length")
    assert [entry.token_id for entry in outcome.prompt_logprobs or []] == prompt[start:]
    assert [entry.logprob for entry in outcome.prompt_logprobs or []] == [
        None if at == start else pytest.approx(expected[at - 1, prompt[at]].item(), abs=1e-3) for at in range(start, 24)
    ]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, 5), ({"top_k": 3}, 3), ({"top_p": 0.55}, 2), ({"min_p": 0.2}, 4), ({"top_k": 4, "top_p": 0.8}, 3)],
)
def test_frequencies_match_the_exact_distribution(driver, reference, settings, kept):
    wanted, temperature = torch.tensor([0.4, 0.25, 0.2, 0.1, 0.05]), 0.7
    bias = dict(enumerate((50 + temperature * wanted.log() - reference([9])[-1, 100:105]).tolist(), 100))
    specs = [spec([9], 1, seed=seed, temperature=temperature, logit_bias=bias, **settings) for seed in range(400)]
    counts = Counter(outcome.tokens[0] for outcome in driver.run(*specs))
    assert sorted(counts) == list(range(100, 100 + kept))
    exact = wanted[:kept].double() / wanted[:kept].double().sum()
    assert chisquare([counts[token] for token in sorted(counts)], (exact * 400).numpy()).pvalue > 0.001


def test_a_seed_gives_the_same_tokens_alone_among_others_and_warm(driver):
    def seeded(seed):
        return spec(PROMPT, 12, temperature=1.0, top_p=0.9, seed=seed, cache_salt="seeds")

    (alone,) = driver.run(seeded(0))
    others = [spec([size] * size, size, temperature=1.0, frequency_penalty=2.0) for size in range(3, 12)]
    *_, among, other_seed, negative = driver.run(*others, seeded(0), seeded(1), seeded(-(2**63)))
    assert among.tokens == alone.tokens
    assert among.cached_tokens > 0 or driver.core.info.page_size >= len(PROMPT)
    assert len({tuple(outcome.tokens) for outcome in (alone, other_seed, negative)}) == 3


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e300}, {"temperature": 1.0, "top_p": 1e-300}, {"repetition_penalty": 1e-300}, {"top_k": 10**30}],
)
def test_extreme_but_valid_values_still_draw(driver, settings):
    assert len(driver.one(PROMPT, 4, ignore_eos=True, **settings).tokens) == 4


def test_a_huge_bias_over_a_small_temperature_does_not_overflow(driver):
    settings = {"temperature": 1e-6, "logit_bias": {7: 1e30, 8: -1e30}}
    assert driver.one(PROMPT, 2, **settings).tokens == [7, 7]
    entry = driver.one(PROMPT, 1, logprobs=LogprobOptions(token_ids=(8,)), **settings).logprobs[0]
    assert entry.logprob == 0.0
    assert LOWEST <= entry.chosen[0][0] < -1e30


def test_ending_tokens(driver):
    eager = {"logit_bias": {EOS: 100.0, 50: 50.0}}
    assert driver.one(PROMPT, 5, **eager).tokens == [EOS]
    assert driver.one(PROMPT, 5, min_new_tokens=3, **eager).tokens == [50, 50, 50, EOS]
    assert driver.one(PROMPT, 3, ignore_eos=True, **eager).tokens == [EOS] * 3
    stopping = {"logit_bias": {50: 100.0, 60: 50.0}, "stop_token_ids": frozenset({50})}
    assert driver.one(PROMPT, 5, min_new_tokens=1, **stopping).tokens == [60, 50]
    assert driver.one(PROMPT, 1, **stopping).finish.kind == "token"
    assert driver.one(PROMPT, 2, ignore_eos=True, **stopping).finish.kind == "length"


@pytest.mark.parametrize(
    ("how", "cause"), [("raise", "no such thing"), ("nan", "NaN"), ("ban", "-inf"), ("shape", "must return a tensor")]
)
def test_a_bad_row_fails_its_own_job_alone(driver, how, cause):
    alone = driver.one(PROMPT)
    bad, neighbour = driver.run(spec(PROMPT, processor="misbehave", custom_params={"how": how}), spec(PROMPT))
    assert (bad.finish.kind, bad.tokens) == ("error", alone.tokens[:2])
    assert cause in bad.finish.message
    assert neighbour.tokens == alone.tokens


@pytest.mark.parametrize("extra_columns", [24, -1])
def test_logits_and_tokenizer_may_differ_in_width(tiny_model_dir, tokenizer, lower, tmp_path, extra_columns):
    config = AutoConfig.from_pretrained(tiny_model_dir, vocab_size=len(tokenizer) + extra_columns)
    model = AutoModelForCausalLM.from_config(config)
    padding = model.lm_head.weight.data[len(tokenizer) :]
    padding[::2], padding[1::2] = 1000.0, -1000.0  # One of the two wins whatever the hidden state.
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with Driver(str(tmp_path), dtype="float32") as driver:
        constraint = lower("json_schema", {"type": "string", "minLength": 200})
        outcomes = driver.run(spec(PROMPT), spec(PROMPT, temperature=1.0), spec(PROMPT, constraint=constraint))
    assert [outcome.finish.kind for outcome in outcomes] == ["length"] * 3
    assert max(token for outcome in outcomes for token in outcome.tokens) < len(tokenizer)


def test_a_stop_set_as_large_as_the_vocabulary_is_shared_and_enforced(driver):
    stops = frozenset(range(driver.core.info.vocab_size)) - {31}
    specs = [spec([504, 2644], 8, stop_token_ids=stops, min_new_tokens=3, logit_bias={32: 100.0}) for _ in range(2)]
    assert CoreSample(specs[0]).ending_ids is CoreSample(specs[1]).ending_ids
    assert [outcome.tokens for outcome in driver.run(*specs)] == [[31, 31, 31, 32]] * 2
