"""Compiles constraints in other processes, so that a hostile one can be stopped and hurts only itself.

A compile starts in one of `workers` quick lanes. One that outlasts a short slice moves to one of as many slow lanes.
If those are full while others wait, it is stopped, and begins again when a slow lane is free. So an ordinary compile
waits for a slice, and not a whole timeout, for each hostile one ahead of it.
"""

import contextlib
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

from structgen.engine.compile.nursery import Nursery, Worker
from structgen.host.processes import describe_exit
from structgen_grammars import Constraint, GrammarCompiler, GrammarLimitError, Lowered

_SLICE_S = 0.25
_TICK_S = 0.05
_IMPORT_TIMEOUT_S = 300.0  # xgrammar brings in torch, which is no fault of the constraint that first needs it.
_MAX_LOST_WORKERS = 3
_CACHE_BYTES = 64 << 20

_Request = tuple[str, Constraint]


class PoolFullError(RuntimeError):
    """Too many different constraints are waiting to be compiled."""


@dataclass(eq=False, slots=True)
class _Task:
    request: _Request
    waiters: set[Future[Any]]  # Empty once it is cancelled or answered.
    slow: bool = False
    started: bool = False  # Its worker has said so.
    start_time: float = 0.0
    deadline: float = 0.0
    lost_workers: int = 0


class CompilePool:
    """Thread-safe. Futures are completed on the pool's own thread.

    A refusal is the future's GrammarError; running past `timeout_s` or `memory_bytes` is a GrammarLimitError. Equal
    requests share one compile, which is killed when all their futures are cancelled. `on_compile` is told the
    seconds that each compile took, whatever its outcome.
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
    ) -> None:
        self._num_lanes, self._timeout_s, self._max_pending = workers, timeout_s, max_pending
        self._memory_bytes, self._on_compile = memory_bytes, on_compile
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
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="compile-pool", daemon=True)
        self._thread.start()

    def lower(self, constraint: Constraint, for_budget: bool = False) -> Future[Lowered]:
        """`GrammarCompiler.lower`. Raises PoolFullError at once if `max_pending` compiles are unfinished."""
        return self._submit(("lower for budget" if for_budget else "lower", constraint))

    def check(self, schema_text: str, **options: Any) -> Future[dict[str, Any]]:
        """`check_schema(...).to_dict()`, with `whitespace`, `key_order` and `extra_keys` as options."""
        return self._submit(("check", Constraint("json_schema", schema_text, **options)))

    def close(self) -> None:
        """End all the processes. Unfinished futures fail with RuntimeError."""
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
                raise RuntimeError("the compile pool is closed")
            if cached := self._cache.get(request):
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
        try:
            with contextlib.suppress(OSError, EOFError):  # The first compile will try again, and report it.
                self._idle.append(self._nursery.spawn())
            while not self._closed:
                self._turn()
        finally:
            with self._lock:
                self._closed = True
                self._nursery.close()
            for task in list(self._tasks.values()):
                self._answer(task, RuntimeError("the compile pool was closed"))
            for worker in (*self._idle, *self._running):
                worker.connection.close()
            self._bell.close()
            self._button.close()

    def _turn(self) -> None:
        self._start_tasks()
        connections = [worker.connection for worker in self._running]
        ready = wait([self._bell, *connections], _TICK_S if connections else None)
        if self._bell in ready:
            self._bell.recv(4096)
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
                task = queue.popleft()
                if task.waiters:
                    self._start(task)

    def _start(self, task: _Task) -> None:
        try:
            worker = self._take_worker(wants_xgrammar=task.request[1].kind == "ebnf")
        except (OSError, EOFError) as error:
            self._answer(task, RuntimeError(f"could not start a process to compile the constraint: {error!r}"))
            return
        task.started, task.start_time = False, time.monotonic()
        task.deadline = task.start_time + self._timeout_s
        self._running[worker] = task
        with contextlib.suppress(OSError):  # A dead worker is noticed when it is read from.
            worker.connection.send(task.request)

    def _take_worker(self, wants_xgrammar: bool) -> Worker:
        if self._idle:
            self._idle.sort(key=lambda worker: worker.has_xgrammar == wants_xgrammar)
            return self._idle.pop()
        try:
            return self._nursery.spawn()
        except (OSError, EOFError):
            with self._lock:
                if self._closed:
                    raise
                self._nursery.close()
                self._nursery = self._new_nursery()
            return self._nursery.spawn()

    def _receive(self, worker: Worker, task: _Task) -> None:
        try:
            message, *details = worker.connection.recv()
        except (OSError, EOFError):
            self._mourn(worker, task)
            return
        if message == "started":
            task.started, task.deadline = True, time.monotonic() + self._timeout_s
        elif message == "importing":
            worker.has_xgrammar, task.deadline = True, time.monotonic() + _IMPORT_TIMEOUT_S
        else:
            outcome, reusable = details
            self._finish(task, outcome)
            del self._running[worker]
            if reusable and len(self._idle) < self._num_lanes:
                self._idle.append(worker)
            else:
                worker.kill()

    def _mourn(self, worker: Worker, task: _Task) -> None:
        """Blame the task for its worker's death, unless the worker was dead already or went with the nursery."""
        exit_code = self._kill(worker)
        if exit_code is not None and task.started:
            limit = f"its limit of {self._memory_bytes >> 20} MB"
            cause = f"the process compiling the constraint {describe_exit(exit_code)}, most likely at {limit}"
            self._finish(task, GrammarLimitError(cause, hint="Simplify the constraint."))
        elif task.lost_workers < _MAX_LOST_WORKERS + self._num_lanes:
            task.lost_workers += 1
            (self._deferred if task.slow else self._waiting).appendleft(task)
        else:
            self._answer(task, RuntimeError("the processes that compile constraints keep dying"))

    def _supervise(self, worker: Worker, task: _Task) -> None:
        now = time.monotonic()
        if now > task.deadline:
            self._kill(worker)
            cause = f"compiling took longer than the limit of {self._timeout_s:g} s"
            self._finish(task, GrammarLimitError(cause, hint="Simplify the constraint."))
        elif not task.waiters:
            self._kill(worker)
        elif not task.slow and now > task.start_time + _SLICE_S:
            if self._has_lane(slow=True):
                task.slow = True
            elif self._waiting:
                self._kill(worker)
                task.slow = True
                self._deferred.append(task)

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
