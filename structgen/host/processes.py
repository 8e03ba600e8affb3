"""Runs one of structgen's modules in a process of its own."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe

# For a worker's environment. Forking is only safe in a process with one thread, and the cores are the model's.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class ChildProcess(subprocess.Popen[bytes]):
    """`python -m MODULE DESCRIPTOR`, where the descriptor is the other end of `connection`.

    Unlike a child of `multiprocessing`, it does not import the caller's script again. It leads a process group of its
    own, so Ctrl-C reaches only the parent, which can then stop it in good order.
    """

    def __init__(self, module: str, environment: Mapping[str, str], *, stdout: int | None = None) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            super().__init__(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=[theirs.fileno()],
                env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Not a new session: Linux weighs niceness only within one.
            )

    def kill_group(self) -> None:
        """Kill the child and the processes that it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    """How a process ended, in words that follow its name."""
    if code >= 0:
        return f"exited with status {code}"
    note = "which the system sends when memory runs out" if code == -signal.SIGKILL else signal.strsignal(-code)
    return f"was killed by signal {-code} ({note})"
