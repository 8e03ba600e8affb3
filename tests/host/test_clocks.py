import time

from structgen.host.clocks import choose_work_clock


def test_a_cpu_clock_that_moves_in_ticks_is_not_used(monkeypatch):
    monkeypatch.setattr(time, "thread_time", time.perf_counter_ns)
    assert choose_work_clock() is time.thread_time
    monkeypatch.setattr(time, "thread_time", lambda: round(time.perf_counter(), 2))
    assert choose_work_clock() is time.perf_counter
