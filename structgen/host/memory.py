"""Gives the memory that a long-lived process has freed back to the system."""

import ctypes
import threading
import time
from collections.abc import Callable

_PERIOD_S = 5.0


def keep_trimming() -> None:
    """glibc keeps a heap for each thread at its peak, so a few large requests would swell a server for good."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        threading.Thread(target=_trim_for_ever, args=(trim,), name="structgen-trim", daemon=True).start()


def _trim_for_ever(trim: Callable[[ctypes.c_size_t], int]) -> None:
    while True:
        time.sleep(_PERIOD_S)
        trim(ctypes.c_size_t(0))
