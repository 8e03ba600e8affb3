"""The scheduler and the page pool, against a pretend model that checks every key it reads."""

import random
import subprocess
import sys

import pytest

from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.schedule.scheduler import Scheduler
from structgen.engine.core.schedule.snapshots import Snapshots, own_row
from structgen.engine.ipc.messages import SampleSpec, Sampling
from structgen.models.images import PromptImage

PAGE = 4


def sample(prompt, max_new_tokens=4, **spec):
    return CoreSample(SampleSpec("", list(prompt), Sampling(max_new_tokens), **spec))


def scheduler(*samples, num_slots=4, num_pages=64, chunk_size=64, **settings):
    made = Scheduler(num_slots=num_slots, num_pages=num_pages, page_size=PAGE, chunk_size=chunk_size, **settings)
    for each in samples:
        made.add(each)
    return made


def spans(plan):
    return [(start, end) for _, start, end in plan.chunks]


class PretendModel:
    """Stores, for each token, everything that its real key would depend on."""

    def __init__(self):
        self.pool, self.table = {}, {}

    def run(self, plan):
        for slot, column, pages in plan.new_pages:
            self.table.update({(slot, column + index): page for index, page in enumerate(pages)})
        for each, start, end in plan.chunks:
            self.pool.update({self.row(each, at): self.key(each, at) for at in range(start, end)})
        for each, _, end in plan.chunks:
            assert [self.pool[self.row(each, at)] for at in range(end)] == [self.key(each, at) for at in range(end)]

    def row(self, each, at):
        return self.table[each.slot, at // PAGE], at % PAGE

    @staticmethod
    def key(each, at):
        return each.spec.cache_salt, each.spec.adapter, each.position_offset, each.tokens[: at + 1]


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_reads_the_right_keys_and_loses_no_page(seed):
    rng = random.Random(seed)
    under_test = scheduler(
        num_slots=rng.randint(1, 6),
        num_pages=rng.randint(12, 30),
        chunk_size=rng.choice([1, 5, 64]),
        prefix_cache=rng.random() < 0.8,
        max_adapters=rng.choice([None, 1]),
        rope_switch=rng.choice([None, 14]),
    )
    model, live, arrivals = PretendModel(), [], 30
    for _ in range(5000):
        if arrivals and rng.random() < 0.5:
            arrivals -= 1
            prompt = [7] * rng.randint(0, 16) + [rng.randint(0, 2) for _ in range(rng.randint(1, 8))]
            options = {"cache_salt": rng.choice(["", "", "x"]), "adapter": rng.choice([None, None, "a", "b"])}
            live.append(sample(prompt, rng.randint(1, 16), **options))
            under_test.add(live[-1])
        if live and rng.random() < 0.03:
            under_test.remove(live.pop(rng.randrange(len(live))))
        if rng.random() < 0.01:
            under_test.drop_kv()
        plan = under_test.plan()
        assert bool(plan.chunks) == bool(live)
        model.run(plan)
        for each, _, end in plan.chunks:
            if end == len(each.tokens):
                each.tokens += [7] * min(rng.choice([1, 1, 6]), each.max_tokens - end)
                if len(each.tokens) == each.max_tokens:
                    under_test.remove(each)
                    live.remove(each)
        under_test.audit()
        if not arrivals and not live:
            break
    assert not live
    assert under_test.pool.num_available == under_test.pool.capacity


@pytest.mark.parametrize("seed", range(30))
def test_a_shift_leaves_the_busy_alone_and_all_get_their_turn(seed):
    rng = random.Random(seed)
    under_test = scheduler(
        num_slots=rng.randint(2, 8),
        num_pages=rng.choice([14, 24, 200]),
        chunk_size=rng.choice([5, 64]),
        rope_switch=rng.choice([None, 14]),
    )
    prompts = [[7] * rng.randint(0, 16) + [number] for number in range(30)]
    waiting = [sample(prompt, rng.randint(1, 16), request=rng.choice("aab ").strip()) for prompt in prompts]
    model, busy, rested, num_shifts = PretendModel(), {}, set(), 0
    while waiting or under_test.running or under_test.waiting:
        if waiting and rng.random() < 0.5:
            under_test.add(waiting.pop())
        before = set(under_test.running)
        plan = under_test.plan(bool(busy) or not rested, busy.keys())
        assert all((each.slot, each.pages) == seat for each, seat in busy.items())
        taken = {each for each, _, _ in plan.chunks}
        assert taken.isdisjoint(busy)
        num_shifts += bool(busy and taken)
        left_out = (before & set(under_test.running)) - taken - busy.keys()
        assert not (taken and left_out & rested and busy and len(busy) * 2 >= len(before))
        rested = left_out
        model.run(plan)
        for each in busy:
            each.tokens += [7] * min(rng.choice([1, 1, 6]), each.room)
            if not each.room:
                under_test.remove(each)
        busy = {each: (each.slot, each.pages.copy()) for each in plan.last_rows()}
        under_test.audit()
    assert num_shifts and under_test.pool.num_available == under_test.pool.capacity


def in_shifts(under_test, num_steps):
    """Plans as the stepper does while shifts pay, and gives each plan. A sample gets its token a step later."""
    busy, left_some_out = {}, False
    for _ in range(num_steps):
        plan = under_test.plan(not left_some_out, busy.keys())
        for each in busy:
            each.tokens.append(7)
            if not each.room:
                under_test.remove(each)
        busy, left_some_out = plan.last_rows(), not plan.chunks
        yield plan


def test_a_long_prompt_keeps_no_younger_sample_out_of_the_shifts():
    long, short = sample(range(2000)), sample([1, 2], 100, request="short")
    list(in_shifts(scheduler(long, short, num_pages=600), 21))
    assert short.num_output >= 9 and 1200 < long.num_computed < 2000


def test_those_that_passed_the_head_of_the_line_give_way_from_both_shifts():
    first, head = sample(range(40), 6, request="first"), sample(range(100, 340), request="head")
    under_test = scheduler(first, head, num_slots=16)
    for step, plan in enumerate(in_shifts(under_test, 40)):
        under_test.add(sample([step] * 5, 4, request=str(step)))
        if head in plan.admitted:
            break
    assert step < 20


@pytest.mark.parametrize("seed", range(20))
def test_no_chunk_ends_within_an_image_that_is_seen_both_ways_and_a_step_runs_over_by_one_at_most(seed):
    rng, chunk_size, image_size = random.Random(seed), [1, 5, 16, 40][seed % 4], 12
    live = []
    for index in range(8):
        length = rng.choice([30, 30, 300])
        firsts = rng.choice([[], [0], [3, 16], [length - image_size]])
        images = tuple(PromptImage(str(index), list(range(at, at + image_size)), {}, both_ways=True) for at in firsts)
        live.append(sample([index] * length, images=images, request=str(index)))
    under_test, model = scheduler(*live, num_pages=999, chunk_size=chunk_size), PretendModel()
    while live:
        plan = under_test.plan()
        model.run(plan)
        assert 0 < plan.first_rows[-1] <= chunk_size + 4 + image_size
        for each, start, end in plan.chunks:
            assert start < end
            assert not any(end in image.positions[1:] for image in each.spec.images)
        for each in plan.last_rows():
            under_test.remove(each)
            live.remove(each)


def recurrent_scheduler(*samples, num_slots=4, num_snapshots=4, **settings):
    snapshots = Snapshots(num_slots, num_snapshots, PAGE, turn_ends={2})
    return scheduler(*samples, num_slots=num_slots, snapshots=snapshots, **settings)


def move_states(states, plan):
    """A pretend state is the tokens that have gone into it."""
    moves = [plan.state_moves.get(each) or (own_row(each.slot),) * 2 for each, _, _ in plan.chunks]
    for (each, start, end), (source, target) in zip(plan.chunks, moves, strict=True):
        assert [other for _, other in moves].count(source) <= (source == target)
        assert states[source] == ((each.spec.cache_salt, each.tokens[:start]) if start else None)
        states[target] = each.spec.cache_salt, each.tokens[:end]


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_starts_from_the_right_recurrent_states(seed):
    rng = random.Random(seed)
    has_cache = rng.random() < 0.9
    under_test = recurrent_scheduler(
        num_slots=rng.randint(1, 6),
        num_snapshots=rng.randint(1, 6) * has_cache,
        num_pages=rng.randint(45, 150),
        chunk_size=rng.choice([7, 64, 500]),
        prefix_cache=has_cache,
    )
    model, states, live, arrivals, cached = PretendModel(), {0: None}, [], 30, 0
    while arrivals or live:
        if arrivals and rng.random() < 0.5:
            arrivals -= 1
            turns = [[rng.choice([5, 5, 5, 6])] * rng.choice([3, 37]) + [2] for _ in range(rng.randint(1, 4))]
            prompt = [token for turn in turns for token in turn]
            live.append(sample(prompt, rng.randint(1, 16), cache_salt=rng.choice(["", "", "", "x"])))
            under_test.add(live[-1])
        if live and rng.random() < 0.03:
            under_test.remove(live.pop(rng.randrange(len(live))))
        if rng.random() < 0.003:
            under_test.drop_kv()
        plan = under_test.plan()
        assert bool(plan.chunks) == bool(live)
        model.run(plan)
        move_states(states, plan)
        cached += sum(each.cached_tokens for each in plan.admitted)
        due = list(plan.last_rows())
        drafted = under_test.add_drafts(plan, {each: Draft(len(each.tokens), [7, 7]) for each in due[::2]})
        model.table |= {
            (slot, at): page for slot, first, new in drafted.new_pages for at, page in enumerate(new, first)
        }
        for each in due:
            each.tokens += [7] * min(rng.choice([1, 3, 6]), each.room)
            if not each.room:
                under_test.remove(each)
                live.remove(each)
        under_test.drop_drafts(drafted)
        under_test.audit()
    assert bool(cached) == has_cache


def test_a_snapshot_in_use_outlives_many_that_never_are():
    under_test, cached = recurrent_scheduler(num_pages=999), []
    for prompt in [[5] * 41, [5] * 41, *([other] * 41 for other in range(10, 20)), [5] * 41]:
        under_test.add(each := sample(prompt))
        while each.num_computed < len(prompt):
            under_test.plan()
        cached.append(each.cached_tokens)
        under_test.remove(each)
    assert cached == [0, 40, *[0] * 10, 40]


def test_requests_that_arrive_together_compute_their_prefix_once():
    prefix = list(range(12))
    plan = scheduler(*(sample([*prefix, tail]) for tail in (20, 21, 22))).plan()
    assert spans(plan) == [(0, 13), (12, 13), (12, 13)]
    assert [each.cached_tokens for each in plan.admitted] == [0, 12, 12]


def test_a_wholly_cached_prompt_still_computes_its_last_token():
    assert spans(scheduler(sample(range(8)), sample(range(8))).plan()) == [(0, 8), (4, 8)]


@pytest.mark.parametrize("other", [{"cache_salt": "x"}, {"adapter": "x"}])
def test_salts_and_adapters_share_nothing(other):
    assert spans(scheduler(sample(range(9)), sample(range(9), **other)).plan()) == [(0, 9), (0, 9)]


def test_a_long_prompt_goes_in_chunks_beside_decoding():
    decoding = sample([1, 2])
    under_test = scheduler(decoding, chunk_size=8)
    under_test.plan()
    under_test.add(sample(range(100, 120)))
    seen = []
    for _ in range(3):
        decoding.tokens.append(0)
        seen.append(spans(under_test.plan()))
    assert seen == [[(2, 3), (0, 8)], [(3, 4), (8, 17)], [(4, 5), (17, 20)]]


def test_the_youngest_is_preempted_when_pages_run_out():
    old, young = sample(range(4)), sample(range(10, 14))
    under_test = scheduler(old, young, num_pages=3)
    under_test.plan()
    old.tokens.append(0)
    young.tokens.append(0)
    assert under_test.plan().chunks == [(old, 4, 5)]
    assert list(under_test.waiting) == [young]
    assert young.num_preemptions == 1


def test_the_number_of_adapters_in_a_batch_is_bounded():
    adapters = ["a", None, "a", "b"]
    plan = scheduler(*(sample([1], adapter=name) for name in adapters), max_adapters=1).plan()
    assert [each.spec.adapter for each in plan.admitted] == adapters[:3]


def test_the_scheduler_imports_no_torch():
    code = "import sys, structgen.engine.core.schedule.scheduler; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
