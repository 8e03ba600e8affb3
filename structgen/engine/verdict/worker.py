"""The program behind a lane: `python -m structgen.engine.verdict.worker DESCRIPTOR`.

It is sent a question with its seconds of CPU time, and sends a Finding, or None if the time or the memory ran out.
Native code cannot be interrupted, so the questions go to a forked child, which the system kills at the limit. The next
child is forked in a millisecond.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from structgen.engine.verdict.finding import examine

_MEMORY_BYTES = 256 << 20
_OVERRUNS = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)  # Of time, of memory, of the stack


def main(lane: Connection) -> None:
    """Serve until the lane is closed."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) not in _OVERRUNS:
            return
        lane.send(None)
    most = psutil.Process().memory_info().vms + _MEMORY_BYTES
    with suppress(ValueError, OSError):  # The hard limit is lower already, or the system has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    while True:
        question, cpu_s = lane.recv()
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        try:
            finding = examine(question)
        except BaseException:  # A panic in Rust is no Exception.
            os.abort()
        signal.setitimer(signal.ITIMER_PROF, 0)
        lane.send(finding)


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        main(Connection(int(sys.argv[1])))
