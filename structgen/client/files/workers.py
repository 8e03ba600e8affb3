"""The processes that convert files. They start on demand and are used again; one that passes a limit is killed."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import threading
import time
from typing import Any

from structgen.client.errors import InputError
from structgen.client.extras import needing
from structgen.client.files.contents import File, FileLimits
from structgen.host.processes import ChildProcess, describe_exit

PROGRAM = "structgen.client.files.worker"
IDLE_S = 30.0  # A worker that has had no file for so long exits.
_MOST_WORKERS = 4
_CHECK_EVERY_S = 0.02
_MOST_KEPT_MB = 400  # A worker that a file has left larger than this is replaced.


class TransientError(InputError):
    """A file was not read, for a cause that may lie in the machine, so that another try may succeed."""


class MachineError(TransientError):
    """The process that read a file was killed from outside."""


class Workers:
    """Threads may share one. A call waits while all the workers are busy, and that time is not held against it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Begin with no worker, as a forked process must: those that it knows of are its parent's."""
        self._idle: list[tuple[ChildProcess, float]] = []  # Each with the time of its last reply.
        self._busy: set[ChildProcess] = set()
        self._turns = threading.Semaphore(_MOST_WORKERS)

    def call(self, task: str, file: File, *arguments: Any) -> Any:
        """The outcome of one of the worker's tasks. Raises an InputError with the cause if there is none."""
        with self._turns:
            worker = self._take()
            self._busy.add(worker)
            try:
                outcome = _outcome(worker, (task, file, *arguments), file.limits)
                is_bloated = _memory_mb(worker) > _MOST_KEPT_MB
            except BaseException:
                _end(worker)
                raise
            finally:
                self._busy.discard(worker)
            if is_bloated:
                _end(worker)
            else:
                self._idle.append((worker, time.monotonic()))
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def close(self) -> None:
        """End the workers, which fails the calls that are under way."""
        for worker in list(self._busy):
            worker.kill()
        while self._idle:
            _end(self._idle.pop()[0])

    def _take(self) -> ChildProcess:
        while True:
            try:
                worker, since = self._idle.pop()
            except IndexError:
                return ChildProcess(PROGRAM, os.environ, stdout=subprocess.DEVNULL)
            if worker.poll() is None and time.monotonic() - since < 0.8 * IDLE_S:  # Or it might be just leaving.
                return worker
            _end(worker)


def _outcome(worker: ChildProcess, request: tuple[Any, ...], limits: FileLimits) -> Any:
    try:
        worker.connection.send(request)
        deadline = time.monotonic() + limits.seconds
        while not worker.connection.poll(_CHECK_EVERY_S):
            if _memory_mb(worker) > limits.memory_mb:
                raise TransientError(f"reading it takes more than the limit of {limits.memory_mb} MB of memory")
            if time.monotonic() > deadline:
                raise TransientError(f"reading it takes longer than the limit of {limits.seconds:g} s")
        return worker.connection.recv()
    except (EOFError, OSError):
        cause = f"the process that read it {describe_exit(worker.wait())}"
        if -worker.returncode in (signal.SIGKILL, signal.SIGTERM):
            raise MachineError(cause) from None
        raise TransientError(f"{cause}; it may be damaged") from None


def _memory_mb(worker: ChildProcess) -> float:
    with needing("converting a file"):
        import psutil

    try:
        return psutil.Process(worker.pid).memory_info().rss / 2**20
    except psutil.NoSuchProcess:
        return 0


def _end(worker: ChildProcess) -> None:
    worker.kill()
    worker.wait()
    worker.connection.close()


WORKERS = Workers()
atexit.register(WORKERS.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WORKERS.forget)
