"""Drafts change nothing but the number of steps. In deterministic mode that holds bit for bit."""

import math
import threading
from dataclasses import replace

import pytest
import transformers

from structgen.engine.core import stepper
from structgen.engine.core.drafts import drafter, foresight
from structgen.engine.core.masks import builder
from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.masks.endings import Endings
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.sample import Settled
from structgen.engine.ipc.messages import LogprobOptions
from structgen_grammars import Constraint, GrammarCompiler
from structgen_grammars.matching.memo.matcher import MemoMatcher
from tests.engine.core.driver import Driver, spec
from tests.engine.core.step_costs import set_shifts, set_step_cost
from tests.engine.core.test_constraints import PROMPT, RECORD
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("guessing_pays")

SOURCE = "Ada Lovelace met Charles Babbage in London"
QUOTES = {"type": "array", "items": {"type": "string", "x-verbatim": True}, "minItems": 3, "maxItems": 3}
UNIQUE = {"type": "array", "items": {"enum": ["ash", "ash tree", "elm", "oak"]}, "uniqueItems": True, "minItems": 4}
DETAILS = {"logprobs": LogprobOptions(2, (5,)), "confidence": True}
SHOWN = []  # The outputs that `noting` was called with.


def noting(logits, output_ids, params):
    SHOWN.append(tuple(output_ids))
    logits[output_ids[-1:]] -= 2.0
    return logits


def saying(logits, output_ids, params):
    logits[params["tokens"][len(output_ids)]] = 99.0
    return logits


@pytest.fixture(scope="module")
def start(tiny_model_dir, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model_dir)
    tiny.save_peft_adapter(base, adapter, r=2, target_modules=["v_proj"])
    common = {"enable_deterministic_inference": True, "logit_processors": {"noting": noting, "saying": saying}}
    common |= {"lora_paths": {"a": str(adapter)}, "max_total_tokens": 4096, "page_size": 2, "dtype": "float32"}
    return lambda **settings: Driver(tiny_model_dir, **common | settings)


@pytest.fixture(scope="module")
def plain(start):
    with start(disable_drafts=True) as driver:
        yield driver


@pytest.fixture(scope="module")
def drafting(start):
    with start() as driver:
        driver.one(PROMPT, 1)  # The first step has no costs to go by.
        yield driver


@pytest.fixture(scope="module")
def cases(lower, tokenizer):
    """For each name, what makes a spec from a seed. The bias stands in for a model that is often predictable."""
    words = tokenizer.encode(" one two three")
    bias = dict(zip([*words, *tokenizer.encode('"')], (15.0, 14.5, 14.0, 13.0), strict=True))
    record, stops = lower("json_schema", RECORD), frozenset(words[2:])

    def case(limit=40, constraint=record, fields=None, **sampling):
        settings = {"temperature": 1.0, "logit_bias": bias, "constraint": constraint} | sampling
        return lambda seed: replace(spec([*PROMPT, 100 + seed], limit, seed=seed, **settings), **fields or {})

    return {
        "greedy": case(temperature=0.0),
        "filtered": case(temperature=0.7, top_p=0.9, top_k=3, **DETAILS),
        "penalised": case(frequency_penalty=0.7, presence_penalty=0.3, repetition_penalty=1.02, **DETAILS),
        "cut short": case(17),
        "stop token": case(stop_token_ids=stops, min_new_tokens=6, **DETAILS),
        "budget": case(23, fields={"finish_within_budget": True}, **DETAILS),
        "verbatim": case(24, lower("json_schema", QUOTES), {"source": SOURCE}, confidence=True),
        "unique": case(30, lower("json_schema", UNIQUE), confidence=True),
        "regex": case(24, lower("regex", "( one| two){3} and then( one| three){4}"), ignore_eos=True),
        "adapter": case(fields={"adapter": "a"}, logprobs=LogprobOptions(1, prompt_start=0)),
        "free": case(20, None, stop_token_ids=stops, min_new_tokens=14, **DETAILS),
        "free and penalised": case(20, None, frequency_penalty=0.2),
    }


def visible(outcomes):
    names = ("tokens", "forced_at", "logprobs", "prompt_logprobs", "confidence", "finish", "steered")
    return [{name: getattr(outcome, name) for name in names} for outcome in outcomes]


@pytest.fixture(scope="module")
def expected(plain, cases):
    """What `run_twice` must give for each case."""
    outcomes = {name: plain.run(make(0), make(1)) for name, make in cases.items()}
    assert plain.call("stats").guesses == 0 and any(outcome.steered for outcome in outcomes["budget"])
    return {name: visible([first, first, second]) for name, (first, second) in outcomes.items()}


def run_twice(driver, make):
    """Outcomes of two rounds, of which the second can guess from the first, and how many guesses were made."""
    before = driver.call("stats").guesses
    outcomes = driver.run(make(0)) + driver.run(make(0), make(1))
    return outcomes, driver.call("stats").guesses - before


def steps_alone(driver, make):
    """How many steps three samples take, one after another, so that no thread's timing decides which share one."""
    before = driver.call("stats").steps
    for seed in (0, 0, 1):
        driver.run(make(seed))
    return driver.call("stats").steps - before


def num_drafted(outcomes):
    return sum(outcome.num_drafted for outcome in outcomes)


def test_outputs_are_those_of_plain_decoding(expected, drafting, cases):
    for name, make in cases.items():
        drafting.call("flush_cache")
        found, guesses = run_twice(drafting, make)
        assert visible(found) == expected[name], name
        assert 0 < num_drafted(found) < guesses, name


def test_drafts_take_no_more_steps_than_plain_decoding(plain, drafting, cases):
    steps = {name: [steps_alone(driver, make) for driver in (drafting, plain)] for name, make in cases.items()}
    assert all(ours <= theirs for ours, theirs in steps.values()), steps
    assert steps["greedy"][0] < steps["greedy"][1]


@pytest.mark.parametrize("is_misled", [False, True])
def test_forced_text_that_is_foreseen_changes_no_output(expected, drafting, cases, monkeypatch, is_misled):
    def at(self, spot):
        foreseen.append(settled := plain_at(self, spot))
        return Settled([*settled.forced[1:], 5]) if settled and is_misled and len(foreseen) % 3 == 0 else settled

    foreseen, plain_at = [], foresight.Foresight.at
    monkeypatch.setattr(foresight.Foresight, "at", at)
    monkeypatch.setattr(foresight, "_TRUSTED", 1)
    monkeypatch.setattr(MemoMatcher, "remembers", False)
    monkeypatch.setattr(drafter, "_HURRY_BELOW_S", math.inf)
    monkeypatch.setattr(drafting.core._work._drafter, "_overlaps", True)
    for name, make in cases.items():
        assert visible(run_twice(drafting, make)[0]) == expected[name], name
    assert any(settled and settled.forced for settled in foreseen)


def test_a_mixed_batch_with_few_pages_and_deferred_accepts(expected, start, cases, monkeypatch):
    monkeypatch.setattr(AcceptTiming, "defers", lambda *_: True)
    with start(max_total_tokens=96, chunked_prefill_size=16) as cramped:
        found, stats = cramped.run(*(make(1) for make in cases.values())), cramped.call("stats")
    assert visible(found) == [each[-1] for each in expected.values()]
    assert 0 < num_drafted(found) < stats.guesses and stats.preemptions > 0 and stats.used_pages == 0


@pytest.mark.parametrize("pool", [96, 4096])
def test_two_shifts_change_no_output(expected, start, cases, monkeypatch, pool):
    overlapped = set_shifts(monkeypatch)
    with start(max_total_tokens=pool, chunked_prefill_size=16) as driver:
        found, stats = driver.run(*(make(1) for make in cases.values())), driver.call("stats")
    assert visible(found) == [each[-1] for each in expected.values()]
    assert 0 < num_drafted(found) < stats.guesses and stats.used_pages == 0 and any(overlapped)


def test_a_processor_never_sees_a_wrong_guess(plain, drafting, cases):
    def make(seed):
        made = cases["filtered"](seed)
        return replace(made, sampling=replace(made.sampling, processor="noting"))

    shown = []
    for driver in (plain, drafting):
        SHOWN.clear()
        outcomes, guesses = run_twice(driver, make)
        shown.append((sorted(SHOWN), visible(outcomes)))
    assert shown[0] == shown[1] and 0 < num_drafted(outcomes) < guesses


def test_a_commit_that_runs_late_leaves_the_rest_to_the_next_step(expected, drafting, cases, monkeypatch):
    monkeypatch.setattr(stepper, "_COMMIT_S", -1.0)
    found, guesses = run_twice(drafting, cases["penalised"])
    assert visible(found) == expected["penalised"] and guesses


def test_the_prefix_cache_holds_no_wrong_guess(plain, drafting, cases):
    found, guesses = run_twice(drafting, cases["filtered"])
    assert num_drafted(found) < guesses
    prompt = [*PROMPT, 101, *found[-1].tokens]
    expected, continued = (driver.one(prompt, 2, logprobs=LogprobOptions(3)) for driver in (plain, drafting))
    assert continued.logprobs == expected.logprobs and continued.cached_tokens > len(prompt) - 8


def test_earlier_outputs_stay_with_their_salt_and_adapter(drafting, lower):
    digits = lower("regex", "[a-z]{2}(-[0-9]){6}")

    def drafted(**fields):
        return drafting.run(replace(spec(PROMPT, 30, constraint=digits, temperature=9.0), **fields))[0].num_drafted

    unaided = drafted(cache_salt="x")
    assert drafted(cache_salt="x") > unaided + 3
    assert drafted(cache_salt="y") == drafted() == unaided
    assert drafted(cache_salt="x", adapter="a") <= unaided + 1
    drafting.call("flush_cache")
    assert drafted(cache_salt="x") == unaided


@pytest.mark.parametrize("place", ["prediction", "source", "prompt"])
def test_a_text_is_copied_in_few_steps(drafting, tokenizer, place):
    text = "Bring seven lanterns, some rope and the old map to the harbour before dawn"
    wanted = tokenizer.encode(text)
    settings = {"cache_salt": place, "processor": "saying", "custom_params": {"tokens": wanted}}
    made = spec(PROMPT + wanted * (place == "prompt"), len(wanted), **settings)
    before = drafting.call("stats").steps
    (outcome,) = drafting.run(made if place == "prompt" else replace(made, **{place: text}))
    assert outcome.tokens == wanted and drafting.call("stats").steps - before <= 4


@pytest.mark.parametrize("stalls", [False, True])
def test_a_stalled_or_failing_mask_costs_only_the_draft(expected, drafting, cases, monkeypatch, stalls):
    def apply(endings, guide, mask):
        if guide.num_ahead is None:
            return plain_apply(endings, guide, mask)
        if stalls:
            step_is_over.wait(60)
        raise ZeroDivisionError

    def settle(self, step, *args):
        plain_settle(self, step, *args)
        if step.plan.drafts:
            step_is_over.set()

    step_is_over, plain_apply, plain_settle = threading.Event(), Endings.apply, drafter.Drafter.settle
    monkeypatch.setattr(Endings, "apply", apply)
    monkeypatch.setattr(drafter.Drafter, "settle", settle)
    monkeypatch.setattr(builder, "_FORK_GRACE_S", 0.0)
    monkeypatch.setattr(PassClock, "time_left", lambda *_: 0.0 if stalls and not step_is_over.is_set() else 1.0)
    found, guesses = run_twice(drafting, cases["stop token"])
    assert visible(found) == expected["stop token"] and guesses and not num_drafted(found)


def test_a_draft_ends_where_its_masks_have_taken_too_long(expected, drafting, cases, monkeypatch):
    monkeypatch.setattr(builder, "_FORKS_S", -1.0)
    monkeypatch.setattr(builder, "_FORKS_AT_ONCE", 2)
    drafting.call("flush_cache")
    found, _ = run_twice(drafting, cases["stop token"])
    assert visible(found) == expected["stop token"] and num_drafted(found)


@pytest.mark.parametrize("method", ["__init__", "begin", "follow"])
def test_a_failing_search_costs_only_the_drafts(expected, drafting, cases, monkeypatch, method):
    class Panic(BaseException):
        pass

    def fail(*_):
        raise Panic

    monkeypatch.setattr(drafter.Guesser, method, fail)
    outcomes, guesses = run_twice(drafting, cases["greedy"])
    assert visible(outcomes) == expected["greedy"] and not guesses


def test_xgrammars_matcher_is_given_no_guess(drafting, tokenizer):
    def guesses(backend):
        lowered = GrammarCompiler(tokenizer, backend=backend).lower(Constraint("ebnf", 'root ::= [a-z ]+ "."'))
        before = drafting.call("stats").guesses
        drafting.run(replace(spec(PROMPT, 4), constraint=lowered, prediction="the old map and the rope"))
        return drafting.call("stats").guesses - before

    assert guesses("xgrammar") == 0 < guesses("llguidance")


def test_guesses_grow_with_the_fixed_cost_of_a_step(drafting, cases, monkeypatch):
    def guesses(fixed_s):
        set_step_cost(monkeypatch, fixed_s, token_s=1.0)
        drafting.call("flush_cache")
        drafting.one(PROMPT, 1)
        before = drafting.call("stats").guesses
        steps_alone(drafting, cases["filtered"])
        return drafting.call("stats").guesses - before

    assert guesses(0.2) == 0 < guesses(4.0) < guesses(200.0)
