"""What grammars keep of their latest source: its program, and the closer for a token budget."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

T = TypeVar("T")

DEFAULT_BYTES = 128 << 20


class _Entry(NamedTuple):
    source: str | None
    value: Any
    size_bytes: int


class Kept:
    """One value for each key, within a bound for all of them together. Thread-safe.

    A value that is larger than the bound is kept alone, or else each output of its request would hold a copy.
    """

    def __init__(self, max_bytes: int = DEFAULT_BYTES) -> None:
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(max_bytes, lambda entry: min(entry.size_bytes, max_bytes))
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        """About how much memory the values hold."""
        with self._lock:
            return sum(entry.size_bytes for entry in self._entries.values())

    def get(self, key: Hashable, source: str | None, make: Callable[[], tuple[T, int]]) -> T:
        """The key's value if it is for this source. Otherwise `make` gives one in its place, with its size."""
        with self._lock:
            entry = self._entries.get(key)
        if entry is None or entry.source != source:
            entry = _Entry(source, *make())
            with self._lock:
                self._entries[key] = entry
        return entry.value
