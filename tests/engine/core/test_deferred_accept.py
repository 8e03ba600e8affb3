"""A GPU may take a token's accept off the loop. Nothing but the number of steps may show that."""

import threading
import time
from dataclasses import replace

import pytest

from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.ipc.messages import LogprobOptions
from structgen_grammars import MaskFiller
from structgen_grammars.backends.parses.matcher import ParsesMatcher, ParsesProgram
from tests.engine.core.driver import Driver, spec
from tests.engine.core.step_costs import set_shifts, set_step_cost
from tests.engine.core.test_constraints import PROMPT, RECORD


def specs(lower, tokenizer):
    settings = {"temperature": 1.0, "frequency_penalty": 1.5, "logprobs": LogprobOptions(1), "confidence": True}
    record = {"constraint": lower("json_schema", RECORD), **settings}
    stops = frozenset(tokenizer.encode("colour")[:1])
    return [
        *(spec(PROMPT, limit, seed=limit, **record) for limit in (40, 39, 9, 12, 15)),
        spec(PROMPT, 40, stop_token_ids=stops, **record),
        replace(spec(PROMPT, 32, **record), finish_within_budget=True),
        spec(PROMPT, 40, constraint=lower("regex", "[0-9]{2} red apples and [a-c] pears"), **settings),
    ]


def summary(outcomes):
    certain = [[entry.allowed_mass == 1 for entry in outcome.confidence] for outcome in outcomes]
    return [(outcome.tokens, outcome.forced_at, outcome.finish) for outcome in outcomes], certain


def test_deferring_every_accept_changes_no_output(driver, lower, tokenizer, monkeypatch):
    def run(defers):
        monkeypatch.setattr(AcceptTiming, "defers", lambda *_: defers)
        before = driver.call("stats").steps
        return summary(driver.run(*specs(lower, tokenizer))), driver.call("stats").steps - before

    set_step_cost(monkeypatch, fixed_s=0.0, token_s=1.0)  # A draft would win the steps back, and a late mask add some.
    run(False)  # So would loading the grammars.
    (at_once, fewer_steps), (deferred, steps) = run(False), run(True)
    assert deferred == at_once and fewer_steps < steps


@pytest.mark.parametrize("in_shifts", [False, True])
def test_forced_text_that_is_found_late_survives_preemption(
    driver, tiny_model_dir, lower, tokenizer, monkeypatch, in_shifts
):
    expected = summary(driver.run(*specs(lower, tokenizer)))
    if in_shifts:
        set_shifts(monkeypatch)
    fill = MaskFiller.fill
    monkeypatch.setattr(AcceptTiming, "defers", lambda *_: True)
    monkeypatch.setattr(PassClock, "time_left", lambda *_: 0)
    monkeypatch.setattr(MaskFiller, "fill", lambda *arguments: time.sleep(0.01) or fill(*arguments))
    with Driver(tiny_model_dir, dtype="float32", max_total_tokens=44, page_size=2, disable_radix_cache=True) as cramped:
        assert summary(cramped.run(*specs(lower, tokenizer))) == expected
        assert cramped.call("stats").preemptions > 0


def test_a_matcher_whose_accepts_may_be_slow_never_works_on_the_loop(driver, lower, tokenizer, monkeypatch):
    parts = [{"type": "any_text", "max_chars": 6}, {"type": "regex", "pattern": "=[0-9] red apples and [a-c]"}]
    tag = lower("structural_tag", {"type": "structural_tag", "format": {"type": "sequence", "elements": parts}})
    stops, settings = frozenset(tokenizer.encode("a")), {"constraint": tag, "temperature": 1.0, "confidence": True}
    threads, working = set(), ParsesProgram.working

    def run(limits):
        samples = [spec(PROMPT, limit, seed=1, **settings) for limit in limits]
        samples.append(spec(PROMPT, 40, stop_token_ids=stops, **settings))
        samples += [replace(spec(PROMPT, limit, **settings), finish_within_budget=True) for limit in (whole - 1, 40)]
        return driver.run(*samples)

    with monkeypatch.context() as patch:
        patch.setattr(ParsesMatcher, "accepts_quickly", True)
        whole = len(driver.run(spec(PROMPT, 40, seed=1, **settings))[0].tokens)
        expected = run(range(1, whole + 2))
    monkeypatch.setattr(ParsesProgram, "working", lambda p: threads.add(threading.current_thread().name) or working(p))
    assert summary(run(range(1, whole + 2))) == summary(expected)
    assert [outcome.finish.kind for outcome in expected[whole - 2 : whole]] == ["length", "grammar"]
    assert {name.partition("_")[0] for name in threads} == {"structgen-bind", "structgen-mask"}


def num_deferred(timing, kind, seconds, saved_every):
    """Of 400 accepts that follow 400 others."""
    decisions = []
    for index in range(800):
        decisions.append(timing.defers(kind))
        if not decisions[-1]:
            timing.note_accept(kind, seconds, index % saved_every == 0)
    return sum(decisions[400:])


@pytest.mark.parametrize(
    ("can_overlap", "rows", "seconds", "saved_every", "expected"),
    [
        (True, 60, 1e-4, 5, 350),
        (True, 4, 1e-4, 5, 0),
        (True, 60, 1e-5, 5, 0),
        (True, 60, 5e-5, 1, 0),
        (False, 60, 1e-4, 5, 0),
    ],
)
def test_accepts_are_deferred_where_they_cost_more_than_they_save(can_overlap, rows, seconds, saved_every, expected):
    timing = AcceptTiming(can_overlap)
    timing.note_step(0.006, rows)
    assert num_deferred(timing, "kind", seconds, saved_every) == expected


def test_a_costly_spell_is_forgotten_and_concerns_its_own_kind_alone():
    timing = AcceptTiming(True)
    timing.note_step(0.006, 60)
    assert num_deferred(timing, "kind", 3e-4, 1) == 350
    assert not timing.defers("other")
    num_deferred(timing, "kind", 1e-5, 1)
    assert num_deferred(timing, "kind", 1e-5, 1) == 0
