"""Keeps background work from slowing the model's steps where cores are few."""

import os
import sys
import threading
from contextlib import suppress

_NICENESS = 10


def lower_thread_priority() -> None:
    """Let the calling thread, and any that it starts, yield to the model's. Only Linux has priorities by thread."""
    if sys.platform == "linux":
        thread = threading.get_native_id()
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
