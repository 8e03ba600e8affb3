"""When the samples go in two shifts, and what reaches the core while one of them is in the model."""

import pytest

from structgen.engine.core.schedule.shifts import Load, Shifts
from structgen.engine.ipc.messages import Abort
from tests.engine.core.driver import Driver, spec
from tests.engine.core.step_costs import set_shifts
from tests.engine.core.test_constraints import PROMPT

# Reading the weights bounds a pass of up to 128 tokens, and arithmetic a larger one.
PASSES = {1: 0.004, 128: 0.005, 256: 0.008, 1024: 0.027}


def decide(shifts, num_tokens, host_s, during_s=0.0, drafts=False):
    """After many rounds of so many tokens, each with that much work for the host."""
    for _ in range(100):
        steps = 1 + shifts.pay
        shifts.note(Load(num_tokens // steps, host_s / steps, during_s / steps, drafts), shifts.pay)
    return shifts.pay


@pytest.mark.parametrize(
    ("num_tokens", "host_s", "pays"),
    [(16, 0.002, False), (16, 0.007, True), (512, 0.001, False), (512, 0.004, True), (8000, 0.009, True)],
)
def test_shifts_pay_where_the_host_takes_longer_than_a_second_reading_of_the_weights(num_tokens, host_s, pays):
    shifts = Shifts(PASSES)
    assert decide(shifts, num_tokens, host_s) == pays
    assert not decide(shifts, 1, 0.0002)


def test_drafts_favour_shifts_and_a_host_that_is_busy_throughout_gains_nothing():
    assert not decide(Shifts(PASSES), 128, 0.004) and decide(Shifts(PASSES), 128, 0.004, drafts=True)
    assert decide(Shifts(PASSES), 128, 0.008, 0.002) and not decide(Shifts(PASSES), 128, 0.008, 0.005)


def test_one_stall_starts_no_shifts():
    decide(shifts := Shifts(PASSES), 16, 0.001)
    for host_s in (5.0, 0.001, 0.001, 0.001):
        shifts.note(Load(16, host_s), False)
    assert not shifts.pay


def test_a_cpu_has_no_shifts():
    assert not decide(Shifts({}), 512, 1.0)


def endless(count):
    return [spec([*PROMPT, 100 + number], 900, ignore_eos=True) for number in range(count)]


def test_samples_of_either_shift_can_be_aborted_and_the_others_go_on(driver, monkeypatch):
    expected = driver.one(PROMPT, 60, ignore_eos=True).tokens
    overlapped, specs = set_shifts(monkeypatch), endless(6)
    kept, *aborted = driver.submit(spec(PROMPT, 60, ignore_eos=True), *specs)
    for each, outcome in zip(specs, aborted, strict=True):
        driver.wait(lambda outcome=outcome: len(outcome.tokens) > 3)
        driver.core.send(Abort([each.id]))
        driver.wait(lambda outcome=outcome: outcome.finish)
    driver.wait(lambda: kept.finish)
    assert kept.tokens == expected and {outcome.finish.kind for outcome in aborted} == {"abort"}
    assert any(overlapped) and driver.call("stats").used_pages == 0


def test_a_change_to_the_model_and_a_shutdown_wait_for_the_shift_under_way(tiny_model_dir, monkeypatch):
    overlapped = set_shifts(monkeypatch)
    with Driver(tiny_model_dir, dtype="float32") as driver:
        expected = driver.one([*PROMPT, 100], 12, ignore_eos=True).tokens
        outcomes = driver.submit(*endless(4))
        for length in (3, 6, 9, 12):
            driver.wait(lambda length=length: len(outcomes[0].tokens) >= length)
            driver.call("apply_model", lambda model: None)
    driver.wait(lambda: all(outcome.finish for outcome in outcomes))
    assert outcomes[0].tokens[:12] == expected and any(overlapped)
    assert {outcome.finish.kind for outcome in outcomes} == {"abort"}
