"""The program that a CompilePool runs in other processes.

It starts as the nursery, which loads the vocabulary once and then forks a worker whenever it is asked to. So a
worker that is killed is replaced in milliseconds.
"""

import contextlib
import gc
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import psutil

from structgen.engine.errors import UnavailableError
from structgen.engine.rehearsal import rehearse_compiles
from structgen_grammars import Constraint, GrammarCompiler, GrammarError, GrammarLimitError
from structgen_grammars.backends import Importing, load_xgrammar
from structgen_grammars.check.trial import Trial, run_trial

_NICENESS = 3  # For a quick compile, which a request waits for. The pool lowers a slow one further.
_MAX_KEPT_BYTES = 64 << 20  # A worker that its compiles have grown by more is replaced.


def run_nursery(pool: Connection) -> None:
    """Answer a request to fork with a new worker's pid, and a pid by killing that worker and giving its exit code."""
    parent = os.getppid()
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    compiler, memory_bytes = pool.recv()
    compiler.warm_up(masks=False)
    rehearsed = False
    while os.getppid() == parent:  # The connection alone may be held open by something that the parent forked.
        if not pool.poll(1.0):
            continue
        request = pool.recv()
        if isinstance(request, int):
            os.kill(request, signal.SIGKILL)  # It has not been waited for, so the pid is still its own.
            pool.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
            continue
        if request == "rehearse and fork" and not rehearsed:
            rehearse_compiles(compiler)
            rehearsed = True
        gc.freeze()  # Collecting would copy the shared pages into each worker.
        pool.send(_fork_worker(pool, compiler, memory_bytes))


def _fork_worker(pool: Connection, compiler: GrammarCompiler, memory_bytes: int) -> int | OSError:
    with Connection(recv_handle(pool)) as tasks:
        try:
            if pid := os.fork():
                return pid
        except OSError as error:
            return error
        try:
            pool.close()
            grown_bytes = 0
            while True:
                grown_bytes = _run_task(tasks, compiler, memory_bytes, grown_bytes)
        finally:
            os._exit(0)


def _run_task(tasks: Connection, compiler: GrammarCompiler, memory_bytes: int, grown_bytes: int) -> int:
    """Send ("started", its CPU time so far), then ("done", outcome, whether the worker is fit for another task).

    Returns how much the worker has grown by now, apart from its imports.
    """
    action, constraint = tasks.recv()
    process = psutil.Process()
    used, began = 0, time.process_time()

    def start(spent: float = 0.0) -> None:
        nonlocal used
        used = process.memory_info().rss
        _limit_memory(process.memory_info().vms + memory_bytes)
        tasks.send(("started", time.process_time() - spent))

    @contextlib.contextmanager
    def off_the_clock() -> Iterator[None]:
        tasks.send(("importing",))
        spent = time.process_time() - began
        _limit_memory(None)
        yield
        start(spent)

    start()
    outcome = _outcome(partial(_work, action, compiler, constraint, off_the_clock), memory_bytes)
    _limit_memory(None)
    grown_bytes += process.memory_info().rss - used
    tasks.send(("done", outcome, grown_bytes < _MAX_KEPT_BYTES))
    return grown_bytes


def _work(action: str | Trial, compiler: GrammarCompiler, constraint: Constraint, importing: Importing) -> Any:
    if not isinstance(action, Trial):
        return compiler.lower(constraint, importing=importing, for_budget=action == "lower for budget")
    if compiler.backend == "xgrammar":
        load_xgrammar(importing)
    return run_trial(constraint, action, compiler.backend, compiler)


def _outcome(work: Callable[[], Any], memory_bytes: int) -> Any:
    """The result, or an exception that survives pickling."""
    try:
        return work()
    except GrammarError as error:
        return error.with_traceback(None)
    except MemoryError:
        pass  # The error is made below, once the traceback has let go of what filled the memory.
    except OSError as error:
        return UnavailableError(f"the system could not compile the constraint just now: {error.strerror}")
    except BaseException:  # A panic in Rust is no Exception.
        return RuntimeError(f"the grammar compiler failed:\n{traceback.format_exc(limit=-8)}")
    return GrammarLimitError(f"compiling needs more than the limit of {memory_bytes >> 20} MB", hint="Simplify it.")


def _limit_memory(num_bytes: int | None) -> None:
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    with contextlib.suppress(ValueError, OSError):  # The hard limit is lower already, or the system has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (hard if num_bytes is None else num_bytes, hard))


if __name__ == "__main__":
    try:
        run_nursery(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)  # The pool made it the leader of a group: just it and its workers.
