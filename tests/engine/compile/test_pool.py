import subprocess
import sys
import time

import psutil
import pytest

from structgen.engine.compile.pool import CompilePool, PoolFullError
from structgen_grammars import Constraint, GrammarCompiler, GrammarError, GrammarLimitError, Vocabulary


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


def busy_worker(pool):
    workers = wait_until(lambda: [worker for worker, job in list(pool._running.items()) if job.started])
    return psutil.Process(workers[0].pid)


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
    assert pool.check('{"const": [1]}', whitespace="compact").result()["example"] == [1]
    assert pool.check('{"type": "strng"}').result()["errors"][0]["pointer"] == "#/type"
    assert len(times) == 5 and all(seconds > 0 for seconds in times)
    (worker,) = pool._idle
    assert not worker.has_xgrammar and psutil.Process(worker.pid).nice() >= min(19, psutil.Process().nice() + 5)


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


def test_a_timeout_kills_that_compile(make_pool):
    pool = make_pool()
    pool._timeout_s = 0.3
    future = pool.lower(hostile())
    worker = busy_worker(pool)
    with pytest.raises(GrammarLimitError, match=r"limit of 0\.3 s"):
        future.result()
    assert is_gone(worker)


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
    pool.close()
    assert all(isinstance(future.exception(), RuntimeError) for future in hostiles)
    with pytest.raises(RuntimeError, match="closed"):
        pool.lower(ordinary())


def test_a_killed_process_affects_only_its_own_compile(make_pool):
    pool = make_pool()
    psutil.Process(pool._idle[0].pid).kill()
    doomed, queued = pool.lower(hostile()), pool.lower(ordinary(1))
    wait_until(lambda: pool._running and not doomed.done() and queued.done())
    worker = busy_worker(pool)
    nursery = worker.parent()
    worker.kill()
    assert isinstance(doomed.exception(), GrammarLimitError) and queued.exception() is None
    nursery.kill()
    futures = [pool.lower(hostile(1)), pool.lower(ordinary(2))]
    assert futures[1].result().backend == "outlines" and not futures[0].done()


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
