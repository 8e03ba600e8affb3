"""A process that examines one text at a time, each within the same CPU time."""

import logging
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from structgen.engine.verdict.finding import Finding, Question
from structgen.host.processes import ONE_THREAD, ChildProcess

logger = logging.getLogger(__name__)


class Lane:
    """Its process is started by the first question, and again by the first after its death."""

    def __init__(self, cpu_s: float) -> None:
        self.thread = ThreadPoolExecutor(1, "structgen-verdict")
        self._cpu_s = cpu_s
        self._lock = threading.Lock()  # Guards the next two.
        self._process: ChildProcess | None = None
        self._closed = False

    def ask(self, question: Question) -> Finding | None:
        """The finding, or None if the lane cannot reach one. Call it on `thread`."""
        for _ in range(2):
            try:
                connection = self._started().connection
                connection.send((question, self._cpu_s))
                return connection.recv()
            except (EOFError, OSError) as error:
                if self._closed:
                    break
                logger.warning("the process of the final check is gone, or could not start: %r", error)
                self._end_process()
        return None

    def close(self) -> None:
        """End the process, and wait for it."""
        with self._lock:
            self._closed = True
            if self._process is not None:
                self._process.kill_group()
        self.thread.shutdown()
        self._end_process()

    def _started(self) -> ChildProcess:
        with self._lock:
            if self._closed:
                raise EOFError
            if self._process is None:
                module = "structgen.engine.verdict.worker"
                self._process = ChildProcess(module, os.environ | ONE_THREAD, stdout=subprocess.DEVNULL)
            return self._process

    def _end_process(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            process.kill_group()
            process.wait()
            process.connection.close()
