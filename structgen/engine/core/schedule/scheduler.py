"""Decides which tokens of which samples go through the model next. No tensors here."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from structgen.engine.core.sample import NO_SLOT, CoreSample
from structgen.engine.core.schedule.pages import PagePool
from structgen.engine.core.schedule.prefix_cache import PrefixCache

Chunk = tuple[CoreSample, int, int]  # The start and end of the sample's tokens that a step computes.
NewPages = tuple[int, int, list[int]]  # A slot, the first column of its page table row to set, and the pages.


@dataclass(frozen=True)
class Plan:
    """One step, as a flat batch. A chunk is part of a prompt, or a drawn token with the forced text after it."""

    chunks: Sequence[Chunk] = ()
    admitted: Sequence[CoreSample] = ()  # New to their slots.
    new_pages: Sequence[NewPages] = ()

    @cached_property
    def first_rows(self) -> list[int]:
        """Where each chunk starts among the step's tokens, and then their number."""
        return [0, *accumulate([end - start for _, start, end in self.chunks])]

    def last_rows(self) -> dict[CoreSample, int]:
        """The last row of each sample that has no token left to compute."""
        ends = zip(self.chunks, self.first_rows[1:], strict=True)
        return {sample: row - 1 for (sample, _, end), row in ends if end == len(sample.tokens)}


class Scheduler:
    """Continuous batching, oldest first, with preemption by recompute.

    Every running sample gets at least one token in each step. Prompt chunks and forced text share
    `chunk_size` further tokens, so a long prompt slows the others' streams by a bounded amount.
    When pages run out, the youngest sample gives up its own, and later computes them again.
    """

    def __init__(
        self,
        *,
        num_slots: int,
        num_pages: int,
        page_size: int,
        chunk_size: int,
        prefix_cache: bool = True,
        max_adapters: int | None = None,
        rope_switch: int | None = None,
    ) -> None:
        self.pool = PagePool(num_pages)
        self.running: list[CoreSample] = []
        self.waiting: deque[CoreSample] = deque()
        self.free_slots = list(range(num_slots - 1, -1, -1))
        self.num_preemptions = 0
        self._num_slots = num_slots
        self._page_size = page_size
        self._chunk_size = chunk_size
        self._cache = PrefixCache(self.pool, page_size) if prefix_cache else None
        self._max_adapters = max_adapters
        self._rope_switch = rope_switch

    def look_ahead(self, sample: CoreSample) -> None:
        """Do the part of admitting a sample that touches nothing else, on any thread."""
        if self._cache:
            self._cache.extend_keys(sample, sample.num_prompt // self._page_size)

    def add(self, sample: CoreSample) -> None:
        self.waiting.append(sample)

    def remove(self, sample: CoreSample) -> None:
        """Forget a sample that has finished, failed or been aborted."""
        if sample.slot == NO_SLOT:
            self.waiting.remove(sample)
        else:
            self._release(sample)

    def plan(self) -> Plan:
        """Plan a step and count its tokens as computed: the caller must run it."""
        chunks: list[Chunk] = []
        admitted: list[CoreSample] = []
        new_pages: list[NewPages] = []
        budget = self._chunk_size
        if self._rope_switch:
            for sample in self.running[::-1]:
                if self._position_offset(sample) != sample.position_offset:
                    self._preempt(sample)
        preemptions = self.num_preemptions
        for sample in self.running:  # Preemption shortens the list from its end, beyond what is planned.
            if len(sample.tokens) > len(sample.pages) * self._page_size and not self._grow(sample, new_pages):
                break
            if sample.num_computed < len(sample.tokens):  # Or else it waits for its mask.
                budget -= self._take(sample, budget + 1, chunks) - 1
        if self.num_preemptions == preemptions:
            # Skipping the head would let short prompts starve a long one.
            while budget > 0 and self.waiting and self.free_slots and self._admit(self.waiting[0]):
                admitted.append(sample := self.waiting.popleft())
                new_pages.append((sample.slot, 0, sample.pages))
                budget -= self._take(sample, budget, chunks)
        return Plan(chunks, admitted, new_pages)

    def drop_kv(self) -> None:
        """Discard all keys and values, as after a change to the model. Running samples compute theirs again."""
        while self.running:
            self._preempt(self.running[-1])
        self.pool.forget()

    def audit(self) -> None:
        """Assert that no slot or page is lost or has two owners."""
        self.pool.audit(sample.pages for sample in self.running)
        slots = self.free_slots + [sample.slot for sample in self.running]
        assert sorted(slots) == list(range(self._num_slots)), "a slot is lost or has two owners"

    def _take(self, sample: CoreSample, limit: int, chunks: list[Chunk]) -> int:
        start = sample.num_computed
        end = sample.num_computed = min(len(sample.tokens), start + limit)
        chunks.append((sample, start, end))
        if self._cache and end // self._page_size > sample.num_published:
            self._cache.publish(sample)
        return end - start

    def _pages_for(self, sample: CoreSample) -> int:
        return -(-len(sample.tokens) // self._page_size)

    def _grow(self, sample: CoreSample, new_pages: list[NewPages]) -> bool:
        """Give a sample pages for its new tokens. False if it was itself preempted for lack of them."""
        while (pages := self.pool.acquire([], self._pages_for(sample) - len(sample.pages))) is None:
            self._preempt(self.running[-1])
            if sample.slot == NO_SLOT:
                return False
        new_pages.append((sample.slot, len(sample.pages), pages))
        sample.pages += pages
        return True

    def _admit(self, sample: CoreSample) -> bool:
        if not self._adapter_fits(sample.spec.adapter):
            return False
        if (offset := self._position_offset(sample)) != sample.position_offset:
            sample.position_offset, sample.page_keys = offset, []
        shared = self._cache.find(sample) if self._cache else []
        pages = self.pool.acquire(shared, self._pages_for(sample) - len(shared))
        if pages is None:
            return False
        sample.slot, sample.pages = self.free_slots.pop(), pages
        sample.num_published, sample.num_computed = len(shared), len(shared) * self._page_size
        if not sample.num_preemptions:
            sample.cached_tokens = min(sample.num_computed, sample.num_prompt)
        self.running.append(sample)
        return True

    def _adapter_fits(self, adapter: str | None) -> bool:
        if adapter is None or self._max_adapters is None:
            return True
        return len({adapter, *(other.spec.adapter for other in self.running)} - {None}) <= self._max_adapters

    def _position_offset(self, sample: CoreSample) -> int:
        return self._rope_switch if self._rope_switch and len(sample.tokens) > self._rope_switch else 0

    def _preempt(self, sample: CoreSample) -> None:
        self._release(sample)
        self.waiting.appendleft(sample)
        sample.num_preemptions += 1
        self.num_preemptions += 1

    def _release(self, sample: CoreSample) -> None:
        self.running.remove(sample)
        self.pool.release(sample.pages)
        self.free_slots.append(sample.slot)
        sample.slot, sample.pages, sample.num_computed = NO_SLOT, [], 0
