"""Ownership of the KV pool's pages."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import chain

SCRATCH_PAGE = 0  # Padding tokens write here.


class PagePool:
    """Counts references to pages, and keeps unreferenced ones that have a key until the room is needed."""

    def __init__(self, num_pages: int) -> None:
        self.capacity = num_pages - 1
        self._references = [0] * num_pages
        self._free = list(range(num_pages - 1, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and unreferenced, least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def num_cached(self) -> int:
        return len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run of these keys, from the first on."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def count_held(self, pages: list[int]) -> int:
        """How many of the pages that `find` gave have an owner."""
        return len(pages) - sum(map(self._idle.__contains__, pages))

    def acquire(self, shared: list[int], num_new: int) -> list[int] | None:
        """References to the `shared` pages and to `num_new` unwritten ones; None, changing nothing, if short."""
        if num_new + len(shared) - self.count_held(shared) > self.num_available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._free.pop() if self._free else self._evict() for _ in range(num_new)]
        for page in pages:
            self._references[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Backwards, so that a prefix outlives its continuations, which are of no use without it.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] > 0:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Let `find` return a full page. The first page with a key keeps it."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._free.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()

    def audit(self, held: Iterable[list[int]]) -> None:
        """Assert that each page is free, cached or held by just these owners, and counted once."""
        owners = Counter(chain.from_iterable(held))
        counts_agree = all(self._references[page] == count for page, count in owners.items())
        assert counts_agree and sum(self._references) == owners.total(), "a page's count differs from its owners"
        pages = [SCRATCH_PAGE, *self._free, *self._idle, *owners]
        assert len(pages) == len(set(pages)) == len(self._references), "a page is lost or listed twice"

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
