import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import psutil
import pytest

from structgen.engine.compile import nursery
from structgen.engine.compile import worker as compile_worker
from structgen.engine.compile.pool import CompilePool, PoolFullError
from structgen.engine.errors import UnavailableError
from structgen_grammars import Constraint, GrammarCompiler, GrammarError, GrammarLimitError, Vocabulary
from structgen_grammars.check.trial import Trial


def ordinary(index=0):
    return Constraint("regex", f"a{index}")


def hostile(index=0):
    """Its automaton has 2**40 states, and outlines builds every one."""
    return Constraint("regex", f"[ab]*a[ab]{{40}}{index}")


@pytest.fixture
def make_pool():
    pools = []

    def make(**options):
        compiler = GrammarCompiler(Vocabulary.of_bytes(), backend=options.pop("backend", "outlines"))
        pools.append(CompilePool(compiler, **{"workers": 1, "timeout_s": 120} | options))
        pools[-1].lower(ordinary(999)).result()
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def busy_worker(pool, but=None):
    def pids():
        return [worker.pid for worker, task in list(pool._running.items()) if task.started and worker.pid != but]

    return psutil.Process(wait_until(pids)[0])


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_refusals_and_checks_come_back(make_pool):
    times = []
    pool = make_pool(backend="auto", on_compile=times.append)
    lowered = pool.lower(ordinary()).result()
    assert GrammarCompiler(Vocabulary.of_bytes()).bind(lowered).check("a0")
    assert pool.lower(ordinary()).result() is lowered
    with pytest.raises(GrammarError, match="'missing' is used but not defined"):
        pool.lower(Constraint("ebnf", "root ::= missing")).result()
    assert pool.check(Constraint("json_schema", '{"const": [1]}'), Trial()).result()["example"] == [1]
    assert (
        pool.check(Constraint("json_schema", '{"type": "strng"}'), Trial()).result()["errors"][0]["pointer"] == "#/type"
    )
    assert len(times) == 5 and all(seconds > 0 for seconds in times)
    (worker,) = pool._idle
    assert not worker.has_xgrammar and psutil.Process(worker.pid).nice() >= min(19, psutil.Process().nice() + 1)


def test_a_compile_stops_when_its_last_future_is_cancelled(make_pool):
    pool = make_pool(max_pending=1)
    first, second = pool.lower(hostile()), pool.lower(hostile())
    worker = busy_worker(pool)
    with pytest.raises(PoolFullError):
        pool.lower(ordinary())
    assert first.cancel()
    time.sleep(0.15)
    assert not is_gone(worker) and not second.done()
    assert second.cancel()
    wait_until(lambda: is_gone(worker))
    assert pool.lower(ordinary()).result().backend == "outlines"


def test_a_compile_is_judged_by_its_cpu_time(make_pool):
    pool = make_pool(timeout_s=0.3)
    idle = psutil.Process(pool._idle[0].pid)
    idle.suspend()
    delayed = pool.lower(ordinary())
    time.sleep(0.5)
    idle.resume()
    assert delayed.result().backend == "outlines"

    future = pool.lower(hostile())
    worker = busy_worker(pool)
    with pytest.raises(GrammarLimitError, match=r"limit of 0\.3 s of CPU time \(--compile-timeout\)"):
        future.result()
    assert is_gone(worker)

    starved = pool.lower(hostile(1))
    busy_worker(pool).suspend()
    pool._patience_s = 0.5
    with pytest.raises(UnavailableError, match="too busy"):
        starved.result()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_memory_is_bounded(make_pool):
    pool = make_pool(memory_bytes=24 << 20)
    with pytest.raises(GrammarLimitError, match="limit of 24 MB"):
        pool.lower(hostile()).result()
    assert pool.lower(ordinary()).result().backend == "outlines"


def test_hostile_compiles_do_not_starve_an_ordinary_one(make_pool):
    pool = make_pool()
    hostiles = [pool.lower(hostile(index)) for index in range(4)]
    assert pool.lower(ordinary()).result().backend == "outlines"
    assert not any(future.done() for future in hostiles)
    assert len(pool._running) <= 2
    assert busy_worker(pool).nice() >= min(19, psutil.Process().nice() + 10)
    pool.close()
    assert all(isinstance(future.exception(), UnavailableError) for future in hostiles)
    with pytest.raises(UnavailableError, match="closed"):
        pool.lower(ordinary())


def test_a_killed_worker_is_not_the_constraints_fault_but_a_crash_is(make_pool):
    pool = make_pool()
    psutil.Process(pool._idle[0].pid).kill()
    wait_until(lambda: not pool._idle)
    unlucky = pool.lower(hostile())
    first = busy_worker(pool)
    first.kill()
    busy_worker(pool, but=first.pid).terminate()
    assert isinstance(unlucky.exception(), UnavailableError)

    again = pool.lower(hostile())  # The failure was not kept.
    busy_worker(pool).send_signal(signal.SIGSEGV)
    assert isinstance(again.exception(), GrammarLimitError)


def test_a_dead_nursery_is_replaced_before_it_is_needed(make_pool):
    pool = make_pool()
    pool.warm_up().result()
    old = psutil.Process(pool._idle[0].pid).parent()
    old.kill()
    wait_until(lambda: [worker for worker in list(pool._idle) if worker.nursery._process.pid != old.pid])
    assert pool.lower(ordinary()).result().backend == "outlines"


def test_a_lack_of_descriptors_spares_the_compiles_under_way(make_pool, monkeypatch):
    pool = make_pool()
    running = pool.lower(hostile())
    worker = busy_worker(pool)
    with monkeypatch.context() as short:
        short.setattr(nursery, "Pipe", Mock(side_effect=OSError(errno.EMFILE, os.strerror(errno.EMFILE))))
        with pytest.raises(UnavailableError, match="Too many open files"):
            pool.lower(ordinary()).result()
    assert pool.lower(ordinary()).result().backend == "outlines"
    assert not running.done() and not is_gone(worker)


def test_the_pool_outlives_a_fault_of_its_own_and_ends_if_that_stays(make_pool, monkeypatch):
    pool = make_pool()
    monkeypatch.setattr("structgen.engine.compile.pool._MAX_FAULTS_IN_A_ROW", 2)
    pool._on_compile = Mock(side_effect=[KeyError("once"), None, KeyError("twice"), KeyError("again")])
    outcomes = [pool.lower(ordinary(index)).exception() for index in range(4)]
    assert [type(outcome) for outcome in outcomes] == [UnavailableError, type(None), UnavailableError, UnavailableError]
    assert "again" in pool.ended.result()


def test_workers_die_with_a_parent_that_has_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from structgen.engine.compile.pool import CompilePool\n"
        "from structgen_grammars import Constraint, GrammarCompiler, Vocabulary\n"
        "pool = CompilePool(GrammarCompiler(Vocabulary.of_bytes(), backend='outlines'), timeout_s=120)\n"
        f"future = pool.lower({hostile()!r})\n"
        f"print(pool.lower({ordinary()!r}).result().backend, flush=True)\n"
        "future.result()\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "outlines\n"
            children = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert len(children) >= 2
    wait_until(lambda: all(map(is_gone, children)))


def test_a_much_shorter_constraint_takes_every_second_turn(make_pool):
    pool, order = make_pool(), []
    held = pool.lower(hostile())
    slow = busy_worker(pool)
    wait_until(lambda: all(task.slow for task in list(pool._running.values())))
    quick = pool.lower(hostile(1))
    busy_worker(pool, but=slow.pid).suspend()  # It uses no CPU time, so it keeps the quick lane.
    texts = ["x" * 400, "y" * 400, "a" * 40, "b" * 40]
    futures = [pool.lower(Constraint("regex", text)) for text in texts]
    for text, future in zip(texts, futures, strict=True):
        future.add_done_callback(lambda _, text=text: order.append(text[0]))
    quick.cancel()
    held.cancel()
    wait_until(lambda: len(order) == len(texts))
    assert order == ["a", "x", "b", "y"]


def test_a_much_shorter_constraint_does_not_wait_for_the_quick_lanes(make_pool):
    pool = make_pool()
    held = pool.lower(hostile())
    slow = busy_worker(pool)
    wait_until(lambda: all(task.slow for task in list(pool._running.values())))
    quick = pool.lower(hostile(1))
    busy_worker(pool, but=slow.pid).suspend()
    assert pool.lower(Constraint("regex", "a")).result(60).constraint.text == "a"
    assert held.cancel() and quick.cancel()


def test_a_worker_is_unfit_once_its_compiles_together_have_swollen_it(monkeypatch):
    leaked, grown_bytes, fit = [], 0, []
    monkeypatch.setattr(compile_worker, "_limit_memory", lambda num_bytes: None)
    monkeypatch.setattr(compile_worker, "_work", lambda *arguments: leaked.append(b"x" * (40 << 20)))
    ours, theirs = multiprocessing.Pipe()
    for _ in range(2):
        ours.send(("lower", None))
        grown_bytes = compile_worker._run_task(theirs, None, 0, grown_bytes)
        fit.append([ours.recv(), ours.recv()][1][2])
    assert fit == [True, False]
