"""The process of one other rank, as rank 0 sees it."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from structgen.models.errors import ModelError

_EXIT_TIMEOUT_S = 5.0


class RankProcess:
    """A child that runs the worker module, not the caller's script, and talks over a private socket pair."""

    def __init__(self, rank: int, on_death: Callable[[], None]) -> None:
        self._rank = rank
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "structgen.models.parallel.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for rank 0, which then stops the others.
            )
        self._connection = Connection(ours.detach())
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
        """A rank holds nothing worth saving, and may be stuck in a collective."""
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
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return ModelError(f"Tensor-parallel rank {self._rank} {how}, so the model cannot run.")
