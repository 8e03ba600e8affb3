"""Compiles constraints in other processes, so that a hostile one can be stopped and hurts only itself.

A compile starts in one of `workers` quick lanes. One that outlasts a short slice gives way to the model, and moves to
one of as many slow lanes. If those are full while others wait, it is stopped, and begins again when a slow lane is
free. So an ordinary compile waits for a slice, and not a whole timeout, for each hostile one ahead of it.
Every second quick lane that falls free may go to a constraint that is much shorter than the one whose turn it is.
One that is much shorter than all those in the quick lanes gets a lane beside them, and so waits for no slice.

Slice and timeout count the worker's own CPU time, read from outside, so a busy machine is never blamed on a constraint.
"""

import contextlib
import logging
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from cachetools import LRUCache

from structgen.engine.compile.nursery import Nursery, NurseryDiedError, Worker
from structgen.engine.errors import UnavailableError
from structgen.host.processes import describe_exit
from structgen_grammars import Constraint, GrammarCompiler, GrammarLimitError, Lowered
from structgen_grammars.check.trial import Trial

logger = logging.getLogger(__name__)

_SLICE_S = 0.1
_TICK_S = 0.02
_MUCH = 8
_PATIENCE = 60  # Timeouts that a compile may last by the clock. A slow one beside a busy model gets a tenth of a core.
_LEAST_PATIENCE_S = 120.0  # xgrammar brings in torch, which is no fault of the constraint that first needs it.
_MAX_FAULTS_IN_A_ROW = 5
# How native code ends when it has run out of memory or stack. Any other signal came from outside.
_CRASHES = frozenset(-number for number in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL))
_CACHE_BYTES = 64 << 20

_Request = tuple[str | Trial, Constraint]


class PoolFullError(RuntimeError):
    """Too many different constraints are waiting to be compiled."""


@dataclass(eq=False, slots=True)
class _Task:
    request: _Request
    waiters: set[Future[Any]]  # Empty once it is cancelled or answered.
    slow: bool = False
    started: bool = False  # Its worker has said so.
    cpu_at_start: float | None = None  # Of its worker. None while the time does not count.
    start_time: float = 0.0
    was_lost: bool = False  # Once already, with a worker that it did not kill.


def _length(task: _Task) -> int:
    return len(task.request[1].text)


class CompilePool:
    """Thread-safe. Futures are completed on the pool's own thread.

    A refusal is the future's GrammarError; using more than `timeout_s` of CPU time or `memory_bytes` is a
    GrammarLimitError. What is not the constraint's fault is an UnavailableError. Equal requests share one compile,
    which is killed when all their futures are cancelled. `on_compile` is told the seconds that each compile took,
    whatever its outcome.

    After a fault of its own the pool starts afresh. If that does not help it closes, and `ended` says why.
    """

    def __init__(
        self,
        compiler: GrammarCompiler,
        *,
        workers: int = 2,
        timeout_s: float = 5.0,
        max_pending: int = 1024,
        memory_bytes: int = 1 << 30,
        on_compile: Callable[[float], None] = lambda seconds: None,
        on_hit: Callable[[], None] = lambda: None,
    ) -> None:
        self.ended: Future[str] = Future()
        self.ended.set_running_or_notify_cancel()
        self._warmed: Future[None] | None = None
        self._patience_s = max(_PATIENCE * timeout_s, _LEAST_PATIENCE_S)
        self._always_xgrammar = compiler.backend == "xgrammar"
        self._num_lanes, self._timeout_s, self._max_pending = workers, timeout_s, max_pending
        self._memory_bytes, self._on_compile, self._on_hit = memory_bytes, on_compile, on_hit
        self._cache: LRUCache[_Request, Lowered] = LRUCache(_CACHE_BYTES, getsizeof=lambda kept: kept.size_bytes)
        self._new_nursery = partial(Nursery, compiler, memory_bytes)
        self._nursery = self._new_nursery()

        self._lock = threading.Lock()  # Guards `_cache`, `_tasks`, their waiters and `_closed`.
        self._tasks: dict[_Request, _Task] = {}
        self._closed = False
        self._waiting: deque[_Task] = deque()
        self._deferred: deque[_Task] = deque()  # This and what follows belong to the pool's thread.
        self._running: dict[Worker, _Task] = {}
        self._idle: list[Worker] = []
        self._was_passed = False  # The head of `_waiting`.
        self._num_faults = 0  # Since a worker last gave an answer.
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="compile-pool", daemon=True)
        self._thread.start()

    @property
    def num_pending(self) -> int:
        """What `max_pending` bounds."""
        return len(self._tasks)

    def lower(self, constraint: Constraint, for_budget: bool = False) -> Future[Lowered]:
        """`GrammarCompiler.lower`. Raises PoolFullError at once if `max_pending` compiles are unfinished."""
        return self._submit(("lower for budget" if for_budget else "lower", constraint))

    def check(self, constraint: Constraint, trial: Trial) -> Future[dict[str, Any]]:
        """What `run_trial` gives."""
        return self._submit((trial, constraint))

    def warm_up(self) -> Future[None]:
        """Start a worker for each lane. From now on each has all loaded that a first compile would wait for.

        The future is done once they wait for tasks. It never is if the pool ends first.
        """
        warmed = self._warmed = Future()
        warmed.set_running_or_notify_cancel()
        self._ring()
        return warmed

    def close(self) -> None:
        """End all the processes. Unfinished futures fail with UnavailableError."""
        with self._lock:
            self._closed = True
            self._nursery.interrupt()
        self._ring()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _submit(self, request: _Request) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._closed:
                raise UnavailableError("the compile pool is closed")
            if cached := self._cache.get(request):
                self._on_hit()
                future.set_result(cached)
                return future
            task = self._tasks.get(request)
            if task:
                task.waiters.add(future)
            else:
                if len(self._tasks) >= self._max_pending:
                    raise PoolFullError(f"{self._max_pending} constraints are waiting to be compiled; try again soon")
                task = self._tasks[request] = _Task(request, {future})
                self._waiting.append(task)
        future.add_done_callback(partial(self._withdraw, task))
        self._ring()
        return future

    def _withdraw(self, task: _Task, future: Future[Any]) -> None:
        with self._lock:
            task.waiters.discard(future)
            if not task.waiters and self._tasks.get(task.request) is task:
                del self._tasks[task.request]

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._button.send(b"!")

    def _run(self) -> None:
        ending = "the compile pool was closed"
        try:
            self._spawn_spares()
            while not self._closed:
                try:
                    self._turn()
                except Exception as error:
                    self._recover(error)
        except BaseException as error:
            logger.exception("the compile pool failed")
            ending = f"the compile pool failed: {error!r}"
        finally:
            self._wind_up(ending)

    def _wind_up(self, ending: str) -> None:
        self.ended.set_result(ending)
        with self._lock:
            self._closed = True
            self._nursery.close()
        for task in list(self._tasks.values()):
            self._answer(task, UnavailableError(ending))
        for worker in (*self._idle, *self._running):
            worker.connection.close()
        self._bell.close()
        self._button.close()

    def _recover(self, error: Exception) -> None:
        """Give up the compiles that were under way, and their processes. Those that wait keep their places."""
        self._num_faults += 1
        if self._num_faults >= _MAX_FAULTS_IN_A_ROW:
            raise error
        logger.error("the compile pool starts afresh", exc_info=error)
        with self._lock:
            begun = set(self._tasks.values()).difference(self._waiting, self._deferred)
        for task in begun:
            self._answer(task, UnavailableError("the compile was lost to a fault in the server"))
        while self._running:
            self._running.popitem()[0].connection.close()
        self._start_afresh()

    def _start_afresh(self) -> None:
        with contextlib.suppress(OSError):  # The next compile will try again, and report it.
            self._replace_nursery()
        self._spawn_spares()

    def _replace_nursery(self) -> None:
        while self._idle:
            self._idle.pop().connection.close()
        with self._lock:
            self._nursery.close()
            if not self._closed:
                self._nursery = self._new_nursery()

    def _spawn_spares(self) -> None:
        with contextlib.suppress(OSError, NurseryDiedError):
            while len(self._idle) < (self._num_lanes if self._warmed else 1):
                self._idle.append(self._spawn())

    def _spawn(self) -> Worker:
        return self._nursery.spawn(rehearsed=self._warmed is not None)

    def _warm_up(self, warmed: Future[None]) -> None:
        while self._idle:
            self._idle.pop().kill()
        self._idle.append(self._take_worker(wants_xgrammar=False))  # Raises, where a spare would be passed over.
        self._spawn_spares()
        warmed.set_result(None)

    def _turn(self) -> None:
        if self._warmed and not self._warmed.done():
            self._warm_up(self._warmed)
        self._start_tasks()
        nursery = self._nursery.connection
        workers = [worker.connection for worker in (*self._running, *self._idle)]
        ready = wait([self._bell, *workers, *([] if nursery.closed else [nursery])], _TICK_S if self._running else None)
        if self._bell in ready:
            self._bell.recv(4096)
        if nursery in ready:
            self._start_afresh()
        for worker in [worker for worker in self._idle if worker.connection in ready]:  # It has died.
            self._idle.remove(worker)
            worker.kill()
        for worker, task in list(self._running.items()):
            if worker.connection in ready:
                self._receive(worker, task)
            else:
                self._supervise(worker, task)

    def _has_lane(self, slow: bool) -> bool:
        return sum(task.slow == slow for task in self._running.values()) < self._num_lanes

    def _start_tasks(self) -> None:
        for slow, queue in ((False, self._waiting), (True, self._deferred)):
            while queue and self._has_lane(slow):
                task = queue.popleft() if slow else self._next_waiting()
                if task.waiters:
                    self._start(task)
        if express := self._take_express():
            self._start(express)

    def _take_express(self) -> _Task | None:
        lengths = [_length(task) for task in self._running.values() if not task.slow]
        if len(lengths) != self._num_lanes:
            return None
        with self._lock:
            task = min((task for task in self._waiting if task.waiters), key=_length, default=None)
            if task is None or _length(task) * _MUCH > min(lengths):
                return None
            self._waiting.remove(task)
        return task

    def _next_waiting(self) -> _Task:
        with self._lock:
            head, shortest = self._waiting[0], min(self._waiting, key=_length)
            self._was_passed = not self._was_passed and _length(shortest) * _MUCH <= _length(head)
            task = shortest if self._was_passed else head
            self._waiting.remove(task)
        return task

    def _start(self, task: _Task) -> None:
        try:
            worker = self._take_worker(wants_xgrammar=self._always_xgrammar)
        except OSError as error:
            self._answer(task, UnavailableError(f"no process could be started to compile it: {error.strerror}"))
            return
        except NurseryDiedError:
            self._answer(task, UnavailableError("no process could be started to compile it"))
            if not self._closed:
                raise
            return
        task.started, task.cpu_at_start, task.start_time = False, None, time.monotonic()
        if task.slow:
            worker.give_way()
        self._running[worker] = task
        with contextlib.suppress(OSError):  # A dead worker is noticed when it is read from.
            worker.connection.send(task.request)

    def _take_worker(self, wants_xgrammar: bool) -> Worker:
        if self._idle:
            self._idle.sort(key=lambda worker: worker.has_xgrammar == wants_xgrammar)
            return self._idle.pop()
        try:
            return self._spawn()
        except NurseryDiedError:
            self._replace_nursery()
            return self._spawn()

    def _receive(self, worker: Worker, task: _Task) -> None:
        try:
            message, *details = worker.connection.recv()
        except (OSError, EOFError):
            self._mourn(worker, task)
            return
        if message == "started":
            task.started, task.cpu_at_start = True, details[0]
        elif message == "importing":
            worker.has_xgrammar, task.cpu_at_start = True, None
        else:
            outcome, reusable = details
            self._finish(task, outcome)
            del self._running[worker]
            self._num_faults = 0
            worth_keeping = worker.has_xgrammar or not worker.yields
            if reusable and worth_keeping and len(self._idle) < self._num_lanes:
                self._idle.append(worker)
            else:
                worker.kill()

    def _mourn(self, worker: Worker, task: _Task) -> None:
        """Blame the task only for a crash. If its worker was killed, it gets one more."""
        exit_code = self._kill(worker)
        if exit_code is not None and exit_code in _CRASHES and task.cpu_at_start is not None:
            limit = f"its limit of {self._memory_bytes >> 20} MB"
            cause = f"the process compiling the constraint {describe_exit(exit_code)}, most likely at {limit}"
            self._finish(task, GrammarLimitError(cause, hint="Simplify the constraint."))
        elif task.was_lost:
            fate = "was lost" if exit_code is None else describe_exit(exit_code)
            self._answer(task, UnavailableError(f"the process compiling it {fate}, for the second time"))
        else:
            task.was_lost = True
            (self._deferred if task.slow else self._waiting).appendleft(task)

    def _supervise(self, worker: Worker, task: _Task) -> None:
        used_s = 0.0 if task.cpu_at_start is None else worker.cpu_seconds() - task.cpu_at_start
        is_importing = task.started and task.cpu_at_start is None
        if used_s > self._timeout_s:
            self._kill(worker)
            cause = f"compiling took longer than the limit of {self._timeout_s:g} s of CPU time (--compile-timeout)"
            other_way = ", or check fewer instances and outputs" if isinstance(task.request[0], Trial) else ""
            self._finish(task, GrammarLimitError(cause, hint=f"Simplify the constraint{other_way}."))
        elif time.monotonic() > task.start_time + self._patience_s:
            self._kill(worker)
            self._finish(task, UnavailableError(f"the machine was too busy to compile it in {self._patience_s:g} s"))
        elif not task.waiters:
            self._kill(worker)
        elif not task.slow and (used_s > _SLICE_S or is_importing):
            self._leave_quick_lane(worker, task)

    def _leave_quick_lane(self, worker: Worker, task: _Task) -> None:
        if self._has_lane(slow=True):
            task.slow = True
        elif self._waiting:
            self._kill(worker)
            task.slow = True
            self._deferred.append(task)
            return
        worker.give_way()

    def _kill(self, worker: Worker) -> int | None:
        del self._running[worker]
        return worker.kill()

    def _finish(self, task: _Task, outcome: Any) -> None:
        if isinstance(outcome, Lowered):
            with self._lock, contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._cache[task.request] = outcome
        self._on_compile(time.monotonic() - task.start_time)
        self._answer(task, outcome)

    def _answer(self, task: _Task, outcome: Any) -> None:
        with self._lock:
            waiters, task.waiters = task.waiters, set()
            if self._tasks.get(task.request) is task:
                del self._tasks[task.request]
        for future in waiters:
            if future.set_running_or_notify_cancel():
                (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)
