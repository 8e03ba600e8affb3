"""The process of one other rank, as rank 0 sees it."""

import os
import subprocess
import threading
from collections.abc import Callable
from typing import Any

import cloudpickle

from structgen.host.processes import ChildProcess, describe_exit
from structgen.models.errors import ModelError

_EXIT_TIMEOUT_S = 5.0


class RankProcess:
    """`on_death` is called, on another thread, when the process ends for any reason."""

    def __init__(self, rank: int, on_death: Callable[[], None]) -> None:
        self._rank = rank
        self._process = ChildProcess("structgen.models.parallel.worker", os.environ)
        self._connection = self._process.connection
        self._watcher = threading.Thread(target=self._watch, args=(on_death,), name=f"rank-{rank}", daemon=True)
        self._watcher.start()

    def send(self, message: Any) -> None:
        try:
            self._connection.send_bytes(cloudpickle.dumps(message))
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        """Return the result of the last call, or raise what the call raised."""
        try:
            value, error = cloudpickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        if error is not None:
            raise error
        return value

    def check_alive(self) -> None:
        if self._process.returncode is not None:  # The watching thread sets it.
            raise self._death()

    def stop(self) -> None:
        """Kill it outright: it holds nothing worth saving, and may be stuck waiting for the other ranks."""
        self._process.kill()
        self._watcher.join()
        self._connection.close()

    def _watch(self, on_death: Callable[[], None]) -> None:
        self._process.wait()
        on_death()

    def _death(self) -> ModelError:
        try:
            status = self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return ModelError(f"Tensor-parallel rank {self._rank} has closed its connection.")
        return ModelError(f"Tensor-parallel rank {self._rank} {describe_exit(status)}, so the model cannot run.")
