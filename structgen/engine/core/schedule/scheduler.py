"""Decides which tokens of which samples go through the model next. No tensors here."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from structgen.engine.core.sample import NO_SLOT, CoreSample
from structgen.engine.core.schedule.line import WaitingLine
from structgen.engine.core.schedule.pages import PagePool
from structgen.engine.core.schedule.prefix_cache import PrefixCache

Chunk = tuple[CoreSample, int, int]  # The start and end of the sample's tokens that a step computes.
NewPages = tuple[int, int, list[int]]  # A slot, the first column of its page table row to set, and the pages.

_MUCH = 8
_MIN_CHUNK = 32
_PAGES_PER_STEP = 16_384  # Admitted. A cached prompt uses up no tokens, but each of its pages takes time.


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


@dataclass(slots=True)
class _Draft:
    """A plan in the making. A sample that has its chunk may have offered pages to others, so it cannot be preempted."""

    chunks: dict[CoreSample, Chunk] = field(default_factory=dict)
    admitted: list[CoreSample] = field(default_factory=list)
    new_pages: dict[int, NewPages] = field(default_factory=dict)  # By slot.
    pages_looked_up: int = 0
    num_scored: int = 0


class Scheduler:
    """Continuous batching, in the order of the WaitingLine, with preemption by recompute.

    Every running sample gets at least one token in each step. Prompt chunks and forced text share `chunk_size` further
    tokens, oldest first, so a long prompt slows the others' streams by a bounded amount. At most `max_scored` of those
    get prompt logprobs. Attention costs more the further a prompt has got, so past `deep_position` they are fewer.

    A sample may pass what is _MUCH times its length. It then gets up to half of the step's tokens, or pages that the
    head of the line cannot use yet, and gives those back as soon as the head can.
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
        max_scored: int | None = None,
        deep_position: int | None = None,
    ) -> None:
        self.pool = PagePool(num_pages)
        self.running: list[CoreSample] = []
        self.waiting = WaitingLine(num_slots, self.pool.capacity)
        self.free_slots = list(range(num_slots - 1, -1, -1))
        self.num_preemptions = 0
        self._num_slots = num_slots
        self._page_size = page_size
        self._chunk_size = chunk_size
        self._cache = PrefixCache(self.pool, page_size) if prefix_cache else None
        self._max_adapters = max_adapters
        self._rope_switch = rope_switch
        self._deep_position = deep_position
        self._max_scored = max_scored or chunk_size
        self._passers: dict[CoreSample, None] = {}  # Running samples that went ahead of the present head of the line.

    def look_ahead(self, sample: CoreSample) -> None:
        """Do the part of admitting a sample that touches nothing else, on any thread."""
        if self._cache:
            self._cache.extend_keys(sample, sample.num_prompt // self._page_size)

    def add(self, sample: CoreSample) -> None:
        self.waiting.add(sample)

    def remove(self, sample: CoreSample) -> None:
        """Forget a sample that has finished, failed or been aborted."""
        self.waiting.remove(sample)
        if sample.slot != NO_SLOT:
            self._release(sample)

    def plan(self) -> Plan:
        """Plan a step and count its tokens as computed: the caller must run it."""
        if self._rope_switch:
            for sample in self.running[::-1]:
                if self._position_offset(sample) != sample.position_offset:
                    self._preempt(sample)
        draft, preemptions = _Draft(), self.num_preemptions
        for sample in [sample for sample in self.running if len(sample.tokens) > len(sample.pages) * self._page_size]:
            self._grow(sample, draft)
        self._share_tokens(draft, may_admit=self.num_preemptions == preemptions)
        for sample in self.running:
            if sample.num_computed < len(sample.tokens) and sample not in draft.chunks:  # Or it waits for its mask.
                self._take(sample, 1, draft)
        chunks = [draft.chunks[sample] for sample in self.running if sample in draft.chunks]
        return Plan(chunks, draft.admitted, list(draft.new_pages.values()))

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

    def _share_tokens(self, draft: _Draft, may_admit: bool) -> None:
        """Hand out `chunk_size` tokens to the running samples that lack more than one, and to new ones."""
        lagging = (sample for sample in self.running if sample.num_computed + 1 < len(sample.tokens))
        behind = {sample: self._reach(sample, draft) - sample.num_computed - 1 for sample in lagging}
        budget, backlog = self._budget(behind), sum(behind.values())
        if backlog < budget:
            # Prompts go first, so that new samples can share their pages.
            self._catch_up([sample for sample in behind if sample.num_computed < sample.num_prompt], budget, draft)
            budget, spare = backlog, budget - backlog
            if may_admit:
                self._admit_some(spare, draft, lambda sample: True)
        else:
            ahead: Counter[str] = Counter()
            short, total = [], 0
            for sample, lag in behind.items():
                if lag * _MUCH <= total - ahead[sample.request]:
                    short.append(sample)
                ahead[sample.request] += lag
                total += lag
            spare = self._catch_up(short, budget // 2, draft)
            if may_admit:
                spare = self._admit_some(
                    spare, draft, lambda new: len(new.tokens) * _MUCH <= total - ahead[new.request]
                )
            budget -= budget // 2 - spare
        self._catch_up([each for each in behind if each.slot != NO_SLOT and each not in draft.chunks], budget, draft)

    def _budget(self, behind: dict[CoreSample, int]) -> int:
        deepest = max((sample.num_computed for sample, lag in behind.items() if lag > _MIN_CHUNK), default=0)
        if self._deep_position is None or deepest <= self._deep_position:
            return self._chunk_size
        return max(_MIN_CHUNK, self._chunk_size * self._deep_position // deepest)

    def _catch_up(self, samples: list[CoreSample], budget: int, draft: _Draft) -> int:
        """Give each sample its one token and what it needs of the budget, while that lasts. Returns what is left."""
        for sample in samples:
            if budget:
                budget -= self._take(sample, budget + 1, draft) - 1
        return budget

    def _admit_some(self, budget: int, draft: _Draft, is_wanted: Callable[[CoreSample], bool]) -> int:
        """Start waiting samples. Returns what is left of the budget."""
        while budget > 0 and self.waiting and draft.pages_looked_up < _PAGES_PER_STEP:
            sample = head = self.waiting.head()
            if not (is_wanted(head) and self._admit(head, draft, in_turn=True)):
                most = len(head.tokens) // _MUCH
                passer = next(
                    (new for new in self.waiting.firsts() if len(new.tokens) <= most and is_wanted(new)), None
                )
                if passer is None or not self._admit(sample := passer, draft, in_turn=False):
                    break
            budget -= self._take(sample, budget, draft)
        return budget

    def _take(self, sample: CoreSample, limit: int, draft: _Draft) -> int:
        start = sample.num_computed
        end = sample.num_computed = start + 1 if limit == 1 else min(self._reach(sample, draft), start + limit)
        if sample.prompt_logprobs and (first := sample.next_scored) is not None:
            draft.num_scored += max(0, end - max(start, first)) * sample.scoring_cost
        draft.chunks[sample] = (sample, start, end)
        if self._cache and end // self._page_size > sample.num_published:
            self._cache.publish(sample)
        return end - start

    def _reach(self, sample: CoreSample, draft: _Draft) -> int:
        """How far this step could take a sample, given enough of its tokens."""
        if (first := sample.next_scored) is None:
            return len(sample.tokens)
        affordable = (self._max_scored - draft.num_scored) // sample.scoring_cost
        return min(len(sample.tokens), max(sample.num_computed, first) + max(1, affordable))

    def _pages_for(self, sample: CoreSample) -> int:
        return -(-len(sample.tokens) // self._page_size)

    def _grow(self, sample: CoreSample, draft: _Draft) -> None:
        """Give a sample pages for its new tokens. For lack of them the youngest is preempted, or one in its place."""
        while sample.slot != NO_SLOT:
            if (pages := self.pool.acquire([], self._pages_for(sample) - len(sample.pages))) is not None:
                draft.new_pages[sample.slot] = (sample.slot, len(sample.pages), pages)
                sample.pages += pages
                return
            youngest = self.running[-1]
            self._preempt(next(self.waiting.surplus(youngest, 0), youngest))

    def _admit(self, sample: CoreSample, draft: _Draft, in_turn: bool) -> bool:
        could_get_slot = self.free_slots or (in_turn and self._passers) or any(self.waiting.surplus(sample, 0))
        if not could_get_slot or not self._adapter_fits(sample.spec.adapter):
            return False
        if (offset := self._position_offset(sample)) != sample.position_offset:
            sample.position_offset, sample.page_keys = offset, []
        shared = self._cache.find(sample) if self._cache else []
        num_pages, num_borrowed = self._pages_for(sample), self.pool.count_held(shared)
        self._make_room(sample, num_pages - num_borrowed, draft, in_turn)
        pages = self.pool.acquire(shared, num_pages - len(shared)) if self.free_slots else None
        if pages is None:
            return False
        sample.seat(self.free_slots.pop(), pages, num_borrowed)
        sample.num_published, sample.num_computed = len(shared), len(shared) * self._page_size
        if not sample.num_preemptions:
            sample.cached_tokens = min(sample.num_computed, sample.num_prompt)
        self.running.append(sample)
        self.waiting.start(sample, in_turn)
        if in_turn:
            self._passers.clear()
        else:
            self._passers[sample] = None
        draft.admitted.append(sample)
        draft.new_pages[sample.slot] = (sample.slot, 0, sample.pages)
        draft.pages_looked_up += num_pages
        return True

    def _make_room(self, sample: CoreSample, num_pages: int, draft: _Draft, in_turn: bool) -> None:
        """Preempt those who must give way to a sample, if that frees a slot and enough pages."""
        lacking = num_pages - self.pool.num_available
        if lacking <= 0 and self.free_slots:
            return
        victims = _enough(self.waiting.surplus(sample, num_pages, draft.chunks), lacking)
        if not victims and in_turn and lacking > 0:
            victims = _enough((passer for passer in reversed(self._passers) if passer not in draft.chunks), lacking)
        for victim in victims:
            self._preempt(victim)

    def _adapter_fits(self, adapter: str | None) -> bool:
        if adapter is None or self._max_adapters is None:
            return True
        return len({adapter, *(other.spec.adapter for other in self.running)} - {None}) <= self._max_adapters

    def _position_offset(self, sample: CoreSample) -> int:
        return self._rope_switch if self._rope_switch and len(sample.tokens) > self._rope_switch else 0

    def _preempt(self, sample: CoreSample) -> None:
        self._release(sample)
        self.waiting.put_back(sample)
        sample.num_preemptions += 1
        self.num_preemptions += 1

    def _release(self, sample: CoreSample) -> None:
        self.running.remove(sample)
        self._passers.pop(sample, None)
        self.pool.release(sample.pages)
        self.free_slots.append(sample.slot)
        sample.slot, sample.pages, sample.num_computed = NO_SLOT, [], 0


def _enough(samples: Iterable[CoreSample], num_pages: int) -> list[CoreSample]:
    """The first few samples that hold so many pages, and at least one. None at all if they fall short."""
    chosen = []
    for sample in samples:
        chosen.append(sample)
        if (num_pages := num_pages - sample.num_own_pages) <= 0:
            return chosen
    return []
