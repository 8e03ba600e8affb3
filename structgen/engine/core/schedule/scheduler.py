"""Decides which tokens of which samples go through the model next. No tensors here."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import islice

from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.sample import NO_SLOT, CoreSample
from structgen.engine.core.schedule.line import WaitingLine
from structgen.engine.core.schedule.pages import PagePool
from structgen.engine.core.schedule.plan import Chunk, NewPages, Plan
from structgen.engine.core.schedule.prefix_cache import PrefixCache
from structgen.engine.core.schedule.snapshots import Snapshots

_MUCH = 8
_MIN_CHUNK = 32
_NEXT_IN_LINE = 4  # Requests whose prompts a new sample's snapshots are planned for.
_PAGES_PER_STEP = 16_384  # Admitted. A cached prompt uses up no tokens, but each of its pages takes time.


@dataclass(slots=True)
class _Sketch:
    """A plan in the making. A sample that has its chunk may have offered pages to others, so it cannot be preempted."""

    busy: Set[CoreSample]  # In an earlier step that is not committed yet. They cannot be preempted either.
    resting: Set[CoreSample]  # Running samples that sit this step out, the busy ones among them.
    chunks: dict[CoreSample, Chunk] = field(default_factory=dict)
    admitted: list[CoreSample] = field(default_factory=list)
    new_pages: dict[int, NewPages] = field(default_factory=dict)  # By slot.
    pages_looked_up: int = 0
    num_scored: int = 0

    def __contains__(self, sample: object) -> bool:
        """Whether the sample must keep its slot and pages."""
        return sample in self.chunks or sample in self.busy


class Scheduler:
    """Continuous batching, in the order of the WaitingLine, with preemption by recompute.

    Every running sample gets at least one token in each step, or in every other one while they go in two shifts.
    Prompt chunks and forced text share `chunk_size` further tokens, oldest first, so a long prompt slows the others'
    streams by a bounded amount. At most `max_scored` of those get prompt logprobs. Attention costs more the further a
    prompt has got, so past `deep_position` they are fewer.
    An image whose tokens all see each other is never cut: a step runs over by one such, and the others wait.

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
        snapshots: Snapshots | None = None,
    ) -> None:
        self.pool = PagePool(num_pages)
        self.running: list[CoreSample] = []
        self.waiting = WaitingLine(num_slots, self.pool.capacity)
        self.free_slots = list(range(num_slots - 1, -1, -1))
        self.num_preemptions = 0
        self.repeats_drafts = snapshots is not None  # Whether right guesses go through the model a second time.
        self._num_slots = num_slots
        self._page_size = page_size
        self._chunk_size = chunk_size
        self._cache = PrefixCache(self.pool, page_size) if prefix_cache else None
        self._max_adapters = max_adapters
        self._rope_switch = rope_switch
        self._deep_position = deep_position
        self._snapshots = snapshots  # For a model with recurrent layers.
        self._max_scored = max_scored or chunk_size
        self._passers: dict[CoreSample, None] = {}  # Running samples that went ahead of the present head of the line.
        self._needs_busy = False  # Whether the head waits for pages that busy ones among those hold.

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
            if self._cache and sample.num_computed // self._page_size > sample.num_published:
                self._cache.publish(sample)  # What its last draft got right.
            self._release(sample)

    def plan(self, is_shift: bool = False, busy: Set[CoreSample] = frozenset()) -> Plan:
        """Plan a step and count its tokens as computed: the caller must run it.

        A shift has at most half of the running samples, besides any that are new or far behind. If some are `busy`, it
        has none of those, and is empty if the others' new tokens or the head of the line need their pages.
        """
        if busy and self._needs_busy:
            return Plan()
        resting, self._needs_busy = busy, False
        if is_shift:
            # One that is far behind is never busy, so it would take a younger sample's place in both shifts.
            others = [
                each for each in self.running if each not in busy and len(each.tokens) - each.num_computed <= _MIN_CHUNK
            ]
            resting = {*busy, *others[-(-len(self.running) // 2) :]}
        if self._rope_switch:
            for sample in self.running[::-1]:
                if self._position_offset(sample) != sample.position_offset and sample not in resting:
                    self._preempt(sample)
        sketch, preemptions, size = _Sketch(busy, resting), self.num_preemptions, self._page_size
        grown = [each for each in self.running if len(each.tokens) > len(each.pages) * size and each not in resting]
        if busy and sum(self._pages_for(sample) - len(sample.pages) for sample in grown) > self.pool.num_available:
            return Plan()
        for sample in grown:
            self._grow(sample, sketch)
        all_fit = self._share_tokens(sketch, may_admit=self.num_preemptions == preemptions)
        chunks = self._all_chunks(sketch, all_fit)
        moves = self._snapshots.moves(chunks) if self._snapshots else {}
        return Plan(chunks, sketch.admitted, list(sketch.new_pages.values()), state_moves=moves)

    def room_for_draft(self, sample: CoreSample) -> int:
        """How many tokens a running sample's draft may have. One more draw follows them."""
        if self._rope_switch and not sample.position_offset:
            return min(sample.room - 1, self._rope_switch - len(sample.tokens))
        return sample.room - 1

    def add_drafts(self, plan: Plan, drafts: Mapping[CoreSample, Draft]) -> Plan:
        """Lengthen the plan by each draft that the spare pages can hold. Its tokens do not count as computed.

        So no page with a guess in it is offered to others before that guess has proved right.
        """
        chunks, new_pages, added = [], list(plan.new_pages), {}
        for sample, start, end in plan.chunks:
            if draft := drafts.get(sample):
                num_pages = -(-(end + len(draft.tokens)) // self._page_size)
                if (pages := self.pool.acquire([], num_pages - len(sample.pages))) is not None:
                    new_pages.append((sample.slot, len(sample.pages), pages))
                    sample.pages = sample.pages + pages
                    added[sample], end = draft, end + len(draft.tokens)
            chunks.append((sample, start, end))
        return Plan(chunks, plan.admitted, new_pages, added, plan.state_moves)

    def drop_drafts(self, plan: Plan) -> None:
        """After the commit, take back the pages of wrong guesses. A sample that lacks a draw repeats its last token.

        A recurrent state has stayed before the draft, so there the right guesses are computed again, and no more.
        """
        for sample, draft in plan.drafts.items():
            if sample.slot != NO_SLOT:
                reached = min(sample.num_computed, len(sample.tokens) - 1)
                sample.num_computed = draft.start if self.repeats_drafts else reached
                self.pool.release(sample.pages[self._pages_for(sample) :])
                del sample.pages[self._pages_for(sample) :]

    def drop_kv(self) -> None:
        """Discard all keys and values, as after a change to the model. Running samples compute theirs again."""
        while self.running:
            self._preempt(self.running[-1])
        self.pool.forget()
        if self._snapshots:
            self._snapshots.forget()

    def audit(self) -> None:
        """Assert that no slot or page is lost or has two owners."""
        self.pool.audit(sample.pages for sample in self.running)
        slots = self.free_slots + [sample.slot for sample in self.running]
        assert sorted(slots) == list(range(self._num_slots)), "a slot is lost or has two owners"
        if self._snapshots:
            self._snapshots.audit(self.running)

    def _share_tokens(self, sketch: _Sketch, may_admit: bool) -> bool:
        """Hand out `chunk_size` tokens to the running samples that lack more than one, and to new ones.

        True if enough are left for all that the samples without a chunk lack.
        """
        behind = {
            sample: self._reach(sample, sketch) - sample.num_computed - 1 if sample.prompt_logprobs else lag
            for sample in self.running
            if (lag := len(sample.tokens) - sample.num_computed - 1) > 0 and sample not in sketch.resting
        }
        budget, backlog = self._budget(behind), sum(behind.values())
        if backlog < budget:
            # Prompts go first, so that new samples can share their pages.
            self._catch_up([sample for sample in behind if sample.num_computed < sample.num_prompt], budget, sketch)
            if may_admit:
                self._admit_some(budget - backlog, sketch, lambda sample: True)
            return True
        ahead: Counter[str] = Counter()
        short, total = [], 0
        for sample, lag in behind.items():
            if lag * _MUCH <= total - ahead[sample.request]:
                short.append(sample)
            ahead[sample.request] += lag
            total += lag
        spare = self._catch_up(short, budget // 2, sketch)
        if may_admit:
            spare = self._admit_some(spare, sketch, lambda new: len(new.tokens) * _MUCH <= total - ahead[new.request])
        budget -= budget // 2 - spare
        self._catch_up([each for each in behind if each.slot != NO_SLOT and each not in sketch.chunks], budget, sketch)
        return False

    def _all_chunks(self, sketch: _Sketch, all_fit: bool) -> list[Chunk]:
        """Give the other samples what they lack, or one token. Most get theirs here, while the device waits."""
        chunks, given, resting, cache, page_size = [], sketch.chunks, sketch.resting, self._cache, self._page_size
        for sample in self.running:
            if sample in given:
                chunks.append(given[sample])
            elif sample in resting:
                continue
            elif (start := sample.num_computed) < (length := len(sample.tokens)):  # Or it waits for its mask.
                end = length if all_fit else start + 1
                if end < length and sample.cut_at(end) > end:
                    continue  # Its image waits for a share of the step's tokens.
                sample.num_computed = end
                chunks.append((sample, start, end))
                if cache and end // page_size > sample.num_published:
                    cache.publish(sample)
        return chunks

    def _budget(self, behind: dict[CoreSample, int]) -> int:
        if self._deep_position is None:
            return self._chunk_size
        deepest = max((sample.num_computed for sample, lag in behind.items() if lag > _MIN_CHUNK), default=0)
        if deepest <= self._deep_position:
            return self._chunk_size
        return max(_MIN_CHUNK, self._chunk_size * self._deep_position // deepest)

    def _catch_up(self, samples: list[CoreSample], budget: int, sketch: _Sketch) -> int:
        """Give each sample its one token and what it needs of the budget, while that lasts. Returns what is left."""
        for sample in samples:
            if budget > 0:
                budget -= self._take(sample, budget + 1, sketch) - 1
        return budget

    def _admit_some(self, budget: int, sketch: _Sketch, is_wanted: Callable[[CoreSample], bool]) -> int:
        """Start waiting samples. Returns what is left of the budget."""
        while budget > 0 and self.waiting and sketch.pages_looked_up < _PAGES_PER_STEP:
            sample = head = self.waiting.head()
            if not (is_wanted(head) and self._admit(head, sketch, in_turn=True)):
                most = len(head.tokens) // _MUCH
                passer = next(
                    (new for new in self.waiting.firsts() if len(new.tokens) <= most and is_wanted(new)), None
                )
                if passer is None or not self._admit(sample := passer, sketch, in_turn=False):
                    break
            budget -= self._take(sample, budget, sketch)
        return budget

    def _take(self, sample: CoreSample, limit: int, sketch: _Sketch) -> int:
        start = sample.num_computed
        end = sample.num_computed = min(self._reach(sample, sketch), sample.cut_at(start + limit))
        if sample.prompt_logprobs and (first := sample.next_scored) is not None:
            sketch.num_scored += max(0, end - max(start, first)) * sample.scoring_cost
        sketch.chunks[sample] = (sample, start, end)
        if self._cache and end // self._page_size > sample.num_published:
            self._cache.publish(sample)
        return end - start

    def _reach(self, sample: CoreSample, sketch: _Sketch) -> int:
        """How far this step could take a sample, given enough of its tokens."""
        end = self._snapshots.reach(sample) if self._snapshots else len(sample.tokens)
        if (first := sample.next_scored) is None:
            return end
        affordable = (self._max_scored - sketch.num_scored) // sample.scoring_cost
        return min(end, sample.cut_at(max(sample.num_computed, first) + max(1, affordable)))

    def _pages_for(self, sample: CoreSample) -> int:
        return -(-len(sample.tokens) // self._page_size)

    def _grow(self, sample: CoreSample, sketch: _Sketch) -> None:
        """Give a sample pages for its new tokens. For lack of them the youngest is preempted, or one in its place."""
        while sample.slot != NO_SLOT:
            if (pages := self.pool.acquire([], self._pages_for(sample) - len(sample.pages))) is not None:
                sketch.new_pages[sample.slot] = (sample.slot, len(sample.pages), pages)
                sample.pages += pages
                return
            youngest = self.running[-1]
            self._preempt(next(self.waiting.surplus(youngest, 0), youngest))

    def _admit(self, sample: CoreSample, sketch: _Sketch, in_turn: bool) -> bool:
        could_get_slot = self.free_slots or (in_turn and self._passers) or any(self.waiting.surplus(sample, 0))
        if not could_get_slot or not self._adapter_fits(sample.spec.adapter):
            return False
        if (offset := self._position_offset(sample)) != sample.position_offset:
            sample.position_offset, sample.page_keys = offset, []
        shared = cached = self._cache.find(sample) if self._cache else []
        if self._snapshots:
            if (num_usable := self._snapshots.usable(sample, len(cached))) is None:
                return False
            shared = cached[:num_usable]
        num_pages, num_borrowed = self._pages_for(sample), self.pool.count_held(shared)
        self._make_room(sample, num_pages - num_borrowed, sketch, in_turn)
        pages = self.pool.acquire(shared, num_pages - len(shared)) if self.free_slots else None
        if pages is None:
            return False
        sample.seat(self.free_slots.pop(), pages, num_borrowed)
        sample.num_published, sample.num_computed = len(shared), len(shared) * self._page_size
        if not sample.num_preemptions:
            sample.cached_tokens = min(sample.num_computed, sample.num_prompt)
        self.running.append(sample)
        self.waiting.start(sample, in_turn)
        if self._snapshots:
            for other in (others := list(islice(self.waiting.firsts(), _NEXT_IN_LINE))):
                self.look_ahead(other)
            self._snapshots.seat(sample, len(shared), len(cached), others)
        if in_turn:
            self._passers.clear()
        else:
            self._passers[sample] = None
        sketch.admitted.append(sample)
        sketch.new_pages[sample.slot] = (sample.slot, 0, sample.pages)
        sketch.pages_looked_up += num_pages
        return True

    def _make_room(self, sample: CoreSample, num_pages: int, sketch: _Sketch, in_turn: bool) -> None:
        """Preempt those who must give way to a sample, if that frees a slot and enough pages."""
        lacking = num_pages - self.pool.num_available
        if lacking <= 0 and self.free_slots:
            return
        victims = _enough(self.waiting.surplus(sample, num_pages, sketch), lacking)
        if not victims and in_turn and lacking > 0:
            passers = [passer for passer in reversed(self._passers) if passer not in sketch.chunks]
            victims = _enough((passer for passer in passers if passer not in sketch.busy), lacking)
            self._needs_busy |= not victims and bool(_enough(passers, lacking))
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
        if self._snapshots:
            self._snapshots.release(sample)
        sample.slot, sample.pages, sample.num_computed = NO_SLOT, [], 0


def _enough(samples: Iterable[CoreSample], num_pages: int) -> list[CoreSample]:
    """The first few samples that hold so many pages, and at least one. None at all if they fall short."""
    chosen = []
    for sample in samples:
        chosen.append(sample)
        if (num_pages := num_pages - sample.num_own_pages) <= 0:
            return chosen
    return []
