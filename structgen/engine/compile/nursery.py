"""Starts and kills compile workers, through the nursery: a process that has loaded the vocabulary and forks them."""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import sendfds
from typing import Any

import psutil

from structgen.host.priority import lower_process_priority
from structgen.host.processes import ONE_THREAD, ChildProcess
from structgen_grammars import GrammarCompiler

_ANSWER_TIMEOUT_S = 600.0  # The first answer waits for the vocabulary to load.


class NurseryDiedError(Exception):
    """The nursery is gone, and all its workers with it."""


@dataclass(eq=False, slots=True)
class Worker:
    """A process that compiles one constraint at a time."""

    pid: int
    connection: Connection
    nursery: Nursery
    has_xgrammar: bool = False
    yields: bool = False

    def cpu_seconds(self) -> float:
        """What it has used since it was forked, or 0 if the system cannot say just now."""
        try:
            times = psutil.Process(self.pid).cpu_times()
        except (psutil.Error, OSError):
            return 0.0
        return times.user + times.system

    def give_way(self) -> None:
        """Lower its priority, which cannot be raised again."""
        if not self.yields:
            self.yields = True
            lower_process_priority(self.pid)

    def kill(self) -> int | None:
        """End it. Returns its exit code, or None if it went down with its nursery."""
        self.connection.close()
        return self.nursery.kill(self.pid)


class Nursery:
    """For one thread, except that any may call `interrupt`. Between calls, `connection` is readable only if it died."""

    def __init__(self, compiler: GrammarCompiler, memory_bytes: int) -> None:
        environment = os.environ | ONE_THREAD
        self._process = ChildProcess("structgen.engine.compile.worker", environment, stdout=subprocess.DEVNULL)
        self.connection = self._process.connection
        self._settings: tuple[GrammarCompiler, int] | None = (compiler, memory_bytes)

    def spawn(self, rehearsed: bool) -> Worker:
        """A new worker. Raises NurseryDiedError, or an OSError if descriptors, processes or memory are short."""
        if self.connection.closed:
            raise NurseryDiedError
        # All descriptors are taken before the first word is sent, so that a lack of them leaves no request half made.
        with socket.socket(fileno=os.dup(self.connection.fileno())) as line:
            ours, theirs = Pipe()
            with theirs, self._talking():
                if self._settings:
                    self.connection.send(self._settings)
                    self._settings = None
                self.connection.send("rehearse and fork" if rehearsed else "fork")
                sendfds(line, [theirs.fileno()])
                answer = self._answer()
        if isinstance(answer, OSError):
            raise answer
        return Worker(answer, ours, self)

    def kill(self, pid: int) -> int | None:
        """End a worker. Returns its exit code, or None if the nursery has died, which ends all its workers."""
        with suppress(NurseryDiedError), self._talking():
            self.connection.send(pid)
            return self._answer()
        return None

    def interrupt(self) -> None:
        """Kill the nursery and its workers, so that no call waits for them."""
        if self._process.returncode is None:  # Until it is waited for, the group's id cannot be another's.
            self._process.kill_group()

    def close(self) -> None:
        """Kill the nursery and its workers, and release what they held."""
        self.interrupt()
        self._process.wait()
        self.connection.close()

    def _answer(self) -> Any:
        if not self.connection.poll(_ANSWER_TIMEOUT_S):
            raise TimeoutError
        return self.connection.recv()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            self.close()
            raise NurseryDiedError from error
