"""Giving freed memory back."""

import platform

import psutil
import pytest

from structgen.host import memory
from tests.server.live import wait_until


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators need no asking")
def test_memory_freed_below_a_live_block_is_given_back(monkeypatch):
    blocks = [bytes(range(256)) * 256 for _ in range(2000)]
    del blocks[:-1]
    swollen = psutil.Process().memory_info().rss
    monkeypatch.setattr(memory, "_PERIOD_S", 0.01)
    memory.keep_trimming()
    wait_until(lambda: psutil.Process().memory_info().rss < swollen - (64 << 20))
