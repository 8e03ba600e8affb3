"""A clock for a thread's own work that can time a fraction of a millisecond."""

import time
from collections.abc import Callable

_READINGS = 100


def choose_work_clock() -> Callable[[], float]:
    """The thread's CPU time. Where that moves in ticks, as it does by 10 ms under gVisor, the wall's time serves."""
    is_fine = len({time.thread_time() for _ in range(_READINGS)}) > _READINGS // 10
    return time.thread_time if is_fine else time.perf_counter


work_time = choose_work_clock()
