"""How requests share slots, pages and a step's tokens. The scheduler runs against the pretend model, or none."""

import itertools
import random

import pytest

from structgen.engine.core.sample import NO_SLOT, CoreSample, Settled
from structgen.engine.ipc.messages import LogprobOptions, SampleSpec, Sampling
from tests.engine.core.test_scheduler import PAGE, PretendModel, scheduler

_numbers = itertools.count(1)


def request(count=1, length=2, outputs=2, same_prompt=True, **options):
    name = next(_numbers)
    prompts = [[name] * length] * count if same_prompt else [[next(_numbers)] * length for _ in range(count)]
    return [CoreSample(SampleSpec("", prompt, Sampling(outputs), request=str(name), **options)) for prompt in prompts]


class Run:
    def __init__(self, checks_keys=False, **sizes):
        self.scheduler = scheduler(**{"num_slots": 16, "num_pages": 2000, **sizes})
        self.model = PretendModel() if checks_keys else None
        self.started, self.ended, self.num_tokens = [], set(), 0

    def add(self, samples):
        for each in samples:
            self.scheduler.add(each)
        return samples

    def step(self, times=1):
        for _ in range(times):
            plan = self.scheduler.plan()
            self.started += plan.admitted
            self.num_tokens += plan.first_rows[-1]
            assert plan.first_rows[-1] <= self.scheduler._chunk_size + len(plan.chunks)
            if self.model:
                self.model.run(plan)
                self.scheduler.audit()
            for each in plan.last_rows():
                each.tokens.append(7)
                if not each.room:
                    self.scheduler.remove(each)
                    self.ended.add(each)

    def steps_for(self, samples, most=5000):
        for steps in range(most):
            if self.ended.issuperset(samples):
                return steps
            self.step()
        raise AssertionError("starved")


HOGS = {
    "every slot": lambda: request(500, outputs=100),
    "every page": lambda: request(500, length=1500, outputs=400, same_prompt=False),
    "every token of each step": lambda: request(2000, length=64, outputs=1, same_prompt=False),
    "one long prompt": lambda: request(length=7000),
    "a long prompt that waits for pages": lambda: request(length=2000, outputs=2000) + request(length=7000),
    "three batches": lambda: [each for _ in range(3) for each in request(200, outputs=300)],
}


@pytest.mark.parametrize("hog", HOGS)
@pytest.mark.parametrize("seed", range(2))
def test_a_small_request_hardly_waits(hog, seed):
    rng, run = random.Random(seed), Run()
    run.add(HOGS[hog]())
    for _ in range(12):
        run.step(rng.randint(1, 20))
        assert run.steps_for(run.add(request(length=rng.randint(1, 7)))) <= 5


@pytest.mark.parametrize("slots", [1, 16])
@pytest.mark.parametrize(("count", "length"), [(40, 2), (1, 390), (6, 200)])
def test_a_stream_of_small_requests_starves_no_large_one(slots, count, length):
    run = Run(num_slots=slots, num_pages=101)
    run.add(request(outputs=30))
    large = run.add(request(count, length, outputs=5, same_prompt=False))
    for _ in range(600):
        while len(run.scheduler.waiting._new) < 20:
            run.add(request(outputs=6))
        run.step()
    assert run.ended.issuperset(large)
    assert len(run.ended) > 2 * count


@pytest.mark.parametrize("count", [1, 2])
def test_ordinary_overload_is_first_come_first_served(count):
    rng, run = random.Random(0), Run()
    samples = [each for _ in range(300) for each in run.add(request(count, rng.randint(10, 60), rng.randint(1, 20)))]
    run.steps_for(samples)
    assert (run.started, run.scheduler.num_preemptions) == (samples, 0)


def test_a_lone_batch_fills_the_slots_and_computes_its_prompt_once():
    run = Run()
    samples = run.add(request(160, length=25 * PAGE + 1, outputs=10))
    assert run.steps_for(samples) <= 101
    assert (run.started, run.num_tokens) == (samples, 25 * PAGE + 160 * 10)


def test_two_batches_come_to_hold_half_each():
    run = Run()
    first = run.add(request(500, outputs=20))
    run.step(3)
    run.add(request(500, outputs=20))
    run.step(50)
    assert sum(each.slot != NO_SLOT for each in first) == 8
    assert run.scheduler.num_preemptions <= 6


def test_waiting_samples_share_their_tokens_and_keys():
    run, samples = Run(num_slots=1), request(50, length=40)
    for each in samples:
        each.append_settled(Settled([5]))
    run.add(samples)
    run.step()
    assert len({(id(each.tokens), id(each.page_keys)) for each in samples}) == 2
    assert (len(samples[1].tokens), len(samples[1].page_keys), len(samples[1].spec.prompt_ids)) == (41, 10, 40)


def test_chunks_shrink_deep_in_a_prompt_and_its_samples_still_share_it():
    run = Run(chunk_size=256, deep_position=512)
    samples = run.add(request(4, length=3001, outputs=1))
    run.step(12)
    before = run.num_tokens
    run.step()
    assert run.num_tokens - before == 1 + 256 * 512 // before
    run.steps_for(samples)
    assert run.num_tokens < 3001 + 4 * 32


def test_few_prompt_tokens_are_scored_in_a_step():
    (scored,), (plain,) = request(length=60, logprobs=LogprobOptions(prompt_start=10)), request(length=30)
    assert scheduler(scored, plain, max_scored=4).plan().chunks == [(scored, 0, 14), (plain, 0, 30)]
    (costly,) = request(length=60, logprobs=LogprobOptions(prompt_start=10, top=1000))
    assert scheduler(costly, max_scored=8).plan().chunks == [(costly, 0, 12)]


@pytest.mark.parametrize("seed", range(25))
def test_random_requests_all_end_with_the_right_keys_and_little_waste(seed):
    rng = random.Random(seed)
    sizes = {"num_slots": rng.choice([1, 3, 9, 16]), "num_pages": rng.randint(22, 60)}
    run = Run(True, **sizes, chunk_size=rng.choice([1, 8, 64]), prefix_cache=rng.random() < 0.8, max_adapters=1)
    samples = []
    for _ in range(15):
        shape = rng.choice([1, 1, 2, 12]), rng.choice([1, 3, 9, 64]), rng.randint(1, 16), rng.random() < 0.5
        samples += run.add(request(*shape, adapter=rng.choice([None, None, None, "a", "b"])))
        run.step(rng.randint(0, 8))
        if (aborted := rng.choice(samples)) not in run.ended:
            run.scheduler.remove(aborted)
            run.ended.add(aborted)
    run.steps_for(samples)
    assert run.scheduler.num_preemptions <= len(samples)
    assert not run.scheduler.waiting._requests
    assert run.scheduler.pool.num_available == run.scheduler.pool.capacity
