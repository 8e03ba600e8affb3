"""Starts and kills compile workers, through the nursery: a process that has loaded the vocabulary and forks them."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

from structgen.host.processes import ChildProcess
from structgen_grammars import GrammarCompiler

# Forking is only safe in a process with one thread.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(eq=False, slots=True)
class Worker:
    """A process that compiles one constraint at a time."""

    pid: int
    connection: Connection
    nursery: Nursery
    has_xgrammar: bool = False

    def kill(self) -> int | None:
        """End it. Returns its exit code, or None if it went down with its nursery."""
        self.connection.close()
        return self.nursery.kill(self.pid)


class Nursery:
    """For one thread, except that any may call `interrupt`."""

    def __init__(self, compiler: GrammarCompiler, memory_bytes: int) -> None:
        environment = os.environ | _ONE_THREAD
        self._process = ChildProcess("structgen.engine.compile.worker", environment, stdout=subprocess.DEVNULL)
        self._connection = self._process.connection
        self._settings: tuple[GrammarCompiler, int] | None = (compiler, memory_bytes)

    def spawn(self) -> Worker:
        """A new worker. Raises OSError or EOFError if the nursery has died."""
        if self._settings:
            self._connection.send(self._settings)
            self._settings = None
        ours, theirs = Pipe()
        with theirs:
            self._connection.send(None)
            send_handle(self._connection, theirs.fileno(), self._process.pid)
            return Worker(self._connection.recv(), ours, self)

    def kill(self, pid: int) -> int | None:
        """End a worker. Returns its exit code, or None if the nursery has died, which ends all its workers."""
        try:
            self._connection.send(pid)
            return self._connection.recv()
        except (OSError, EOFError):
            self.close()
            return None

    def interrupt(self) -> None:
        """Kill the nursery and its workers, so that no call waits for them."""
        if self._process.returncode is None:  # Until it is waited for, the group's id cannot be another's.
            self._process.kill_group()

    def close(self) -> None:
        """Kill the nursery and its workers, and release what they held."""
        self.interrupt()
        self._process.wait()
        self._connection.close()
