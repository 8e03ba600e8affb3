"""Decides which tokens of which sequences go through the model next. No tensors here."""

from collections import deque
from dataclasses import dataclass, field

from structgen.engine.core.sample import NO_SLOT, Sequence
from structgen.engine.core.schedule.pages import PagePool
from structgen.engine.core.schedule.prefix_cache import PrefixCache


@dataclass(slots=True)
class Plan:
    """One step. Each chunk is (sequence, start, end): those of its tokens are computed."""

    chunks: list[tuple[Sequence, int, int]] = field(default_factory=list)
    first_rows: list[int] = field(default_factory=lambda: [0])  # Of each chunk among the step's tokens; then the total.
    admitted: list[Sequence] = field(default_factory=list)  # New to their slots.
    new_pages: list[tuple[int, int, list[int]]] = field(default_factory=list)  # (slot, first column, pages)

    def add(self, sequence: Sequence, start: int, end: int) -> None:
        self.chunks.append((sequence, start, end))
        self.first_rows.append(self.first_rows[-1] + end - start)


class Scheduler:
    """Continuous batching, oldest first, with preemption by recompute.

    Every running sequence gets at least one token in each step. Prompt chunks and forced text share
    `chunk_size` further tokens, so a long prompt slows the others' streams by a bounded amount.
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
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.free_slots = list(range(num_slots - 1, -1, -1))
        self.num_preemptions = 0
        self._num_slots = num_slots
        self._page_size = page_size
        self._chunk_size = chunk_size
        self._cache = PrefixCache(self.pool, page_size) if prefix_cache else None
        self._max_adapters = max_adapters
        self._rope_switch = rope_switch

    def look_ahead(self, sequence: Sequence) -> None:
        """Do the part of admitting a sequence that touches nothing else, on any thread."""
        if self._cache:
            self._cache.extend_keys(sequence, sequence.num_prompt // self._page_size)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished, failed or been aborted."""
        if sequence.slot == NO_SLOT:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)

    def plan(self) -> Plan:
        """Plan a step and count its tokens as computed: the caller must run it."""
        plan = Plan()
        budget = self._chunk_size
        if self._rope_switch:
            for sequence in self.running[::-1]:
                if self._position_offset(sequence) != sequence.position_offset:
                    self._preempt(sequence)
        preemptions = self.num_preemptions
        for sequence in self.running:  # Preemption shortens the list from its end, beyond what is planned.
            if len(sequence.tokens) > len(sequence.pages) * self._page_size and not self._grow(sequence, plan):
                break
            if sequence.num_computed < len(sequence.tokens):  # Or else it waits for its mask.
                budget -= self._take(sequence, budget + 1, plan) - 1
        if self.num_preemptions == preemptions:
            # Skipping the head would let short prompts starve a long one.
            while budget > 0 and self.waiting and self.free_slots and self._admit(self.waiting[0], plan):
                budget -= self._take(self.waiting.popleft(), budget, plan)
        return plan

    def drop_kv(self) -> None:
        """Discard all keys and values, as after a change to the model. Running sequences compute theirs again."""
        while self.running:
            self._preempt(self.running[-1])
        self.pool.forget()

    def audit(self) -> None:
        """Assert that no slot or page is lost or has two owners."""
        self.pool.audit(sequence.pages for sequence in self.running)
        slots = self.free_slots + [sequence.slot for sequence in self.running]
        assert sorted(slots) == list(range(self._num_slots)), "a slot is lost or has two owners"

    def _take(self, sequence: Sequence, limit: int, plan: Plan) -> int:
        start = sequence.num_computed
        end = sequence.num_computed = min(len(sequence.tokens), start + limit)
        plan.add(sequence, start, end)
        if self._cache:
            self._cache.publish(sequence)
        return end - start

    def _pages_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._page_size)

    def _grow(self, sequence: Sequence, plan: Plan) -> bool:
        """Give a sequence pages for its new tokens. False if it was itself preempted for lack of them."""
        while (pages := self.pool.acquire([], self._pages_for(sequence) - len(sequence.pages))) is None:
            self._preempt(self.running[-1])
            if sequence.slot == NO_SLOT:
                return False
        plan.new_pages.append((sequence.slot, len(sequence.pages), pages))
        sequence.pages += pages
        return True

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        if not self._adapter_fits(sequence.job.adapter):
            return False
        if (offset := self._position_offset(sequence)) != sequence.position_offset:
            sequence.position_offset, sequence.page_keys = offset, []
        shared = self._cache.find(sequence) if self._cache else []
        pages = self.pool.acquire(shared, self._pages_for(sequence) - len(shared))
        if pages is None:
            return False
        sequence.slot, sequence.pages = self.free_slots.pop(), pages
        sequence.num_published, sequence.num_computed = len(shared), len(shared) * self._page_size
        if not sequence.num_preemptions:
            sequence.cached_tokens = min(sequence.num_computed, sequence.num_prompt)
        self.running.append(sequence)
        plan.admitted.append(sequence)
        plan.new_pages.append((sequence.slot, 0, pages))
        return True

    def _adapter_fits(self, adapter: str | None) -> bool:
        if adapter is None or self._max_adapters is None:
            return True
        return len({adapter, *(other.job.adapter for other in self.running)} - {None}) <= self._max_adapters

    def _position_offset(self, sequence: Sequence) -> int:
        return self._rope_switch if self._rope_switch and len(sequence.tokens) > self._rope_switch else 0

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        sequence.num_preemptions += 1
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self.free_slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.num_computed = NO_SLOT, [], 0
