"""The program that `Workers` runs: it converts one file after another."""

from __future__ import annotations

import math
import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from structgen.client.errors import InputError
from structgen.client.files.converting import convert, draw, explained
from structgen.client.files.workers import IDLE_S

TASKS: dict[str, Any] = {"convert": convert, "draw": draw}
_GRACE_S = 5


def serve(parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # The libraries warn of every flaw in a file.
    with suppress(EOFError, ConnectionError):
        while parent.poll(IDLE_S):
            task, file, *arguments = parent.recv()
            # The parent keeps the time. This ends a worker that hangs after its parent was killed.
            signal.alarm(math.ceil(min(file.limits.seconds, 1e6)) + _GRACE_S)
            try:
                with explained():
                    outcome = TASKS[task](file, *arguments)
            except InputError as error:
                outcome = type(error)(str(error))
            signal.alarm(0)
            parent.send(outcome)
            del file, outcome


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
