"""Keeps a long-lived process's memory tidy, without holding up its threads."""

import ctypes
import gc
import math
import sys
import threading
import time

_PERIOD_S = 5.0
_PATIENCE_S = 30.0
_FEW_BLOCKS = 100_000  # A full collection over so many takes about ten milliseconds.
_NEVER = 1 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2 << 20


def trim() -> bool:
    """Give freed memory back to the system. False if the allocator has no such call."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(ctypes.c_size_t(0))
    return malloc_trim is not None


def map_large_blocks() -> None:
    """Have glibc map each large block by itself. A list of millions then grows with no copy, which holds the GIL."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def keep_tidy() -> None:
    """Call once the process has loaded all that it will keep. Then no collection goes through that again.

    glibc keeps a heap for each thread at its peak, so a few large requests would swell a server for good.
    """
    gc.freeze()
    threading.Thread(target=_tidy_for_ever, args=(FullCollections(),), name="structgen-tidy", daemon=True).start()


class FullCollections:
    """Takes the oldest generation over from Python, which collects it again and again just while it grows.

    A collection stops every thread for a time that grows with the live objects, so it waits for them to be few.
    """

    def __init__(self) -> None:
        young, middle, self._due_count = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)
        self._calm_blocks = sys.getallocatedblocks()
        self._deadline = math.inf

    def collect_if_due(self, now: float) -> None:
        if gc.get_count()[2] < self._due_count:
            return
        self._deadline = min(self._deadline, now + _PATIENCE_S)
        if now >= self._deadline or sys.getallocatedblocks() < self._calm_blocks + _FEW_BLOCKS:
            gc.collect()
            self._deadline = math.inf


def _tidy_for_ever(collections: FullCollections) -> None:
    while True:
        gc.collect(0)  # A quiet process may not reach its threshold for hours.
        collections.collect_if_due(time.monotonic())
        trim()
        time.sleep(_PERIOD_S)
