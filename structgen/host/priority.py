"""Keeps background work from slowing the model's steps where cores are few."""

import os
import sys
import threading
from contextlib import suppress

_NICENESS = 10


def lower_thread_priority() -> None:
    """Let the calling thread, and any that it starts, yield to the model's. Only Linux has priorities by thread."""
    if sys.platform == "linux":
        lower_process_priority(threading.get_native_id())


def lower_process_priority(pid: int) -> None:
    """Let a process yield to the calling thread, and to all that are as urgent."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
