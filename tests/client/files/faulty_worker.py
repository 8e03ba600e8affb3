"""The worker, with a converter that misbehaves as a file's name says."""

import ctypes
import os
import sys
import time
from multiprocessing.connection import Connection

from structgen.client.files import worker
from structgen.client.files.contents import Contents


def convert(file):
    match file.name:
        case "hangs.pdf":
            ctypes.PyDLL(None).sleep(60)  # As a library would, it holds the GIL.
        case "crashes.pdf":
            os.abort()
        case "impatient.pdf":
            worker.IDLE_S = 0
        case "swells.pdf":
            _held = b"x" * (150 << 20)
            time.sleep(60)
    return Contents(str(os.getpid()))


if __name__ == "__main__":
    worker.TASKS["convert"] = convert
    worker.serve(Connection(int(sys.argv[1])))
