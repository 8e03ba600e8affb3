"""The `structgen` command, but its compile pool's own thread raises at a constraint that holds the word "boom".

Run as a script, it serves whichever tree is on PYTHONPATH.
"""

import sys

from structgen.cli.main import main

try:
    from structgen.engine.compile.pool import CompilePool
except ImportError:
    from structgen.engine.compile_pool import CompilePool  # As in 7c64b10.


def _start_or_raise(pool, task, start=CompilePool._start):
    if "boom" in task.request[1].text:
        raise RuntimeError("a fault that the benchmark planted")
    start(pool, task)


if __name__ == "__main__":
    CompilePool._start = _start_or_raise
    sys.exit(main())
