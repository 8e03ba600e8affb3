"""How many processor cores this process can keep busy."""

import math
import os
from pathlib import Path

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """The cores that the process may run on, or fewer under a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, _QUOTA_FILE.read_text().split())
    except (OSError, ValueError):  # No cgroup, or "max".
        return cores
    return min(cores, math.ceil(quota / period))
