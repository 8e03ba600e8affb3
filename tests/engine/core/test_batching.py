"""Samples that share a batch do not disturb one another."""

import threading
from dataclasses import replace

import pytest

from structgen.engine.core import binder
from structgen.engine.core.schedule.pages import PagePool
from structgen.engine.ipc.messages import Abort, LogprobOptions
from structgen.models.errors import ModelError
from structgen_grammars import Grammar
from structgen_grammars.backends.llguidance.program import LarkMatcher
from tests.engine.core.driver import Driver, spec

PROMPT = [504, 2644, 2643, 335]
TEXT = {"type": "object", "properties": {"text": {"type": "string", "minLength": 90}}, "required": ["text"]}


@pytest.fixture(scope="module")
def lower(lower):
    """With no sites a schema's masks are not remembered, so each step asks its matcher."""
    return lambda *arguments: replace(lower(*arguments), sites="")


@pytest.fixture(scope="module")
def mixed_specs(lower):
    def make():
        drawn = {"temperature": 1.0, "logprobs": LogprobOptions()}
        return [
            spec(PROMPT, 30, constraint=lower("json_schema", TEXT), presence_penalty=-2.0, seed=1, **drawn),
            spec([*PROMPT, 9], 30, constraint=lower("regex", "[a-c]{9}"), logit_bias={81: 3.0}, seed=2, **drawn),
            spec([7, 8], 25, frequency_penalty=-2.0, top_k=20, min_new_tokens=9, seed=3, **drawn),
            spec([7, 8], 30, constraint=lower("json_schema", TEXT), repetition_penalty=0.2, seed=4, **drawn),
            spec([11], 12, seed=5, **drawn),
        ]

    return make


def summary(outcome):
    return outcome.tokens, pytest.approx([entry.logprob for entry in outcome.logprobs], abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_running_requests": 1}, {"max_total_tokens": 48, "page_size": 4, "disable_radix_cache": True}],
    ids=["together", "one reused slot", "preempted"],
)
def test_each_sample_equals_its_solo_run(driver, tiny_model_dir, mixed_specs, settings):
    alone = [summary(driver.run(each)[0]) for each in mixed_specs()]
    with Driver(tiny_model_dir, dtype="float32", **settings) as other:
        outcomes = other.run(*mixed_specs())
        stats = other.call("stats")
    for outcome, (tokens, logprobs) in zip(outcomes, alone, strict=True):
        assert outcome.tokens == tokens
        assert [entry.logprob for entry in outcome.logprobs] == logprobs
    assert (stats.preemptions > 0) == ("max_total_tokens" in settings)
    assert (stats.used_pages, stats.free_slots) == (0, other.core.info.max_running_requests)


def test_deterministic_logprobs_are_bit_identical(tiny_model_dir, mixed_specs):
    def exact(outcomes):
        return [[(entry.token_id, entry.logprob) for entry in outcome.logprobs] for outcome in outcomes]

    with Driver(tiny_model_dir, enable_deterministic_inference=True) as roomy:
        alone = exact([roomy.run(each)[0] for each in mixed_specs()])
        assert exact(roomy.run(*mixed_specs())) == alone
    cramped = {"max_total_tokens": 48, "page_size": 4, "chunked_prefill_size": 3}
    with Driver(tiny_model_dir, enable_deterministic_inference=True, **cramped) as tight:
        assert exact(tight.run(*mixed_specs())) == alone
        assert tight.call("stats").preemptions > 0


def test_a_late_sample_does_not_wait_and_an_aborted_one_frees_its_slot(driver, lower):
    long_spec = spec(PROMPT, 2000, ignore_eos=True)
    (long,) = driver.submit(long_spec)
    driver.wait(lambda: long.tokens)
    assert len(driver.one([9], 3).tokens) == 3
    assert long.finish is None
    assert driver.call("flush_cache") is False

    compiling = spec(PROMPT, 2000, constraint=lower("regex", "a+"), ignore_eos=True)
    (early,) = driver.submit(compiling)
    driver.core.send(Abort([compiling.id, long_spec.id, "unknown"]))
    driver.wait(lambda: long.finish and early.finish)
    assert (long.finish.kind, early.finish.kind) == ("abort", "abort")
    assert driver.call("flush_cache") is True
    stats = driver.call("stats")
    assert (stats.running, stats.waiting, stats.used_pages, stats.cached_pages) == (0, 0, 0, 0)


@pytest.mark.parametrize("kind", [RuntimeError, BaseException], ids=["exception", "native panic"])
@pytest.mark.parametrize("method", ["__init__", "finish_mask", "_advance", "accept_forced"])
def test_a_matcher_that_raises_fails_its_own_sample_alone(driver, lower, monkeypatch, method, kind):
    def broken(*_):
        raise kind("worn out")

    alone, constraint = driver.one(PROMPT), lower("json_schema", TEXT)
    monkeypatch.setattr(LarkMatcher, method, broken)
    bad, neighbour = driver.run(spec(PROMPT, 20, constraint=constraint), spec(PROMPT))
    assert (bad.finish.kind, bad.finish.status) == ("error", 500)
    assert "worn out" in bad.finish.message
    assert neighbour.tokens == alone.tokens


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context_length": 4096}, "more than the model's 2048"),
        ({"max_total_tokens": 10**13}, "--max-total-tokens"),
        ({"mem_fraction_static": 1e-9}, "too little memory"),
        ({"logit_processors": {"p": "json:nothing"}}, "logit processor 'p'"),
    ],
)
def test_settings_that_cannot_work_are_named(tiny_model_dir, settings, cause):
    with pytest.raises(ModelError, match=cause):
        Driver(tiny_model_dir, **settings)


@pytest.mark.parametrize("meanwhile", ["nothing", "preemption", "abort"])
def test_a_stuck_mask_holds_up_its_own_sample_alone(driver, lower, monkeypatch, meanwhile):
    def guided():
        return spec(PROMPT, 20, constraint=lower("json_schema", TEXT), temperature=1.0, seed=1)

    def stuck(*arguments):
        entered.set()
        assert released.wait(60)
        finish_mask(*arguments)

    (expected,), free = driver.run(guided()), driver.one(PROMPT, 20)
    entered, released, finish_mask = threading.Event(), threading.Event(), LarkMatcher.finish_mask
    monkeypatch.setattr(LarkMatcher, "finish_mask", stuck)
    (slow,) = driver.submit(slow_spec := guided())
    assert entered.wait(60)
    if meanwhile == "preemption":
        driver.call("apply_model", lambda model: None)
    elif meanwhile == "abort":
        driver.core.send(Abort([slow_spec.id]))
    assert driver.one(PROMPT, 20).tokens == free.tokens
    released.set()
    driver.wait(lambda: slow.finish)
    if meanwhile == "abort":
        assert slow.finish.kind == "abort"
        (slow,) = driver.run(guided())
    assert slow.tokens == expected.tokens


def test_more_new_pages_than_a_step_has_room_for(driver, tiny_model_dir):
    prompts = [list(range(start, start + 400)) for start in (100, 600)]
    with Driver(tiny_model_dir, dtype="float32", page_size=1) as fine:
        outcomes = fine.run(*map(spec, prompts))
    assert [outcome.tokens for outcome in outcomes] == [driver.one(prompt).tokens for prompt in prompts]


def test_costly_matchers_are_made_off_the_loop_and_only_as_slots_come_free(tiny_model_dir, lower, monkeypatch):
    def noted(*arguments, **options):
        threads.append(threading.current_thread().name)
        return new_matcher(*arguments, **options)

    threads, new_matcher = [], Grammar.matcher
    monkeypatch.setattr(Grammar, "matcher", noted)
    monkeypatch.setattr(binder, "SLICE_S", -1.0)
    specs = [spec(PROMPT, 3, constraint=lower("regex", "Number one: [0-9]{9}")) for _ in range(6)]
    specs = [replace(each, request=specs[0].id) for each in specs]
    with Driver(tiny_model_dir, max_running_requests=1) as narrow:
        (long,) = narrow.submit(long_spec := spec(PROMPT, 2000, ignore_eos=True))
        outcomes = narrow.submit(*specs)
        narrow.wait(lambda: threads)
        seen = len(long.tokens)
        narrow.wait(lambda: len(long.tokens) > seen + 10)
        assert len(threads) == 1
        narrow.core.send(Abort([specs[0].id, specs[2].id, long_spec.id]))
        narrow.wait(lambda: all(outcome.finish for outcome in outcomes))
    assert [outcome.finish.kind for outcome in outcomes] == ["abort", "length", "abort", "length", "length", "length"]
    assert all(name.startswith("structgen-bind") for name in threads)


def test_a_request_loads_no_more_sources_while_it_holds_many(tiny_model_dir, lower):
    verbatim = lower("json_schema", {"type": "string", "x-verbatim": True, "minLength": 12})
    specs = [spec(PROMPT, 6, constraint=verbatim) for _ in range(8)]
    specs = [replace(each, request=specs[0].id, source=f"{each.id} a b c d e f g h") for each in specs]
    with pytest.MonkeyPatch.context() as patch, Driver(tiny_model_dir, max_inflight_bytes=1) as frugal:
        patch.setattr(binder, "SLICE_S", -1.0)
        outcomes, most = frugal.submit(*specs), 0
        while not all(outcome.finish for outcome in outcomes):
            most = max(most, frugal.call("stats").running)
    assert most <= 2
    assert all(outcome.tokens for outcome in outcomes)


def test_a_small_grammar_does_not_wait_for_large_sources_to_load(driver, lower, monkeypatch):
    def stuck(grammar, source=None):
        if source:
            assert released.wait(60)
        return new_matcher(grammar, source=source)

    released, new_matcher = threading.Event(), Grammar.matcher
    verbatim = lower("json_schema", {"type": "string", "x-verbatim": True})
    monkeypatch.setattr(Grammar, "matcher", stuck)
    large = driver.submit(*(replace(spec(PROMPT, 3, constraint=verbatim), source="word " * 5000) for _ in range(3)))
    assert driver.run(spec(PROMPT, 3, constraint=lower("regex", "[a-c]{9}")))[0].tokens
    assert not any(outcome.finish for outcome in large)
    released.set()
    driver.wait(lambda: all(outcome.finish for outcome in large))
    assert all(outcome.tokens for outcome in large)


def test_an_idle_core_notices_a_lost_page(tiny_model_dir, monkeypatch):
    release = PagePool.release
    monkeypatch.setattr(PagePool, "release", lambda pool, pages: release(pool, pages[1:]))
    with Driver(tiny_model_dir) as leaking:
        assert leaking.one(PROMPT).finish.kind == "length"
        with pytest.raises(AssertionError, match="differs from its owners"):
            leaking.wait(lambda: False)
