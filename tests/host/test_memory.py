"""Giving freed memory back, and choosing the time for full collections."""

import gc
import platform
import weakref

import psutil
import pytest

from structgen.host import memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators need no asking")
def test_memory_freed_below_a_live_block_is_given_back():
    blocks = [bytes(range(256)) * 256 for _ in range(2000)]
    del blocks[:-1]
    swollen = psutil.Process().memory_info().rss
    assert memory.trim() and psutil.Process().memory_info().rss < swollen - (64 << 20)


@pytest.fixture
def collections():
    thresholds = gc.get_threshold()
    gc.collect()
    yield memory.FullCollections()
    gc.set_threshold(*thresholds)


class Knot:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("stays", [False, True])
def test_a_full_collection_waits_for_a_large_request_but_not_for_ever(collections, stays):
    knot = Knot()
    request = [[] for _ in range(600_000)]
    garbage = weakref.ref(knot)
    del knot
    collections.collect_if_due(0)
    collections.collect_if_due(29)
    assert garbage() is not None
    if not stays:
        request.clear()
    collections.collect_if_due(30 if stays else 29)
    assert garbage() is None
