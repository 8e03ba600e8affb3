"""Gives the memory that a long-lived process has freed back to the system."""

import ctypes
import threading
import time

_PERIOD_S = 5.0


def trim() -> bool:
    """Give it back now. False if the allocator has no such call."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(ctypes.c_size_t(0))
    return malloc_trim is not None


def keep_trimming() -> None:
    """glibc keeps a heap for each thread at its peak, so a few large requests would swell a server for good."""
    threading.Thread(target=_trim_for_ever, name="structgen-trim", daemon=True).start()


def _trim_for_ever() -> None:
    while trim():
        time.sleep(_PERIOD_S)
