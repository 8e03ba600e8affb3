"""However masks are grouped on threads, each is its own matcher's, and a bad one harms few others."""

import threading
from types import SimpleNamespace

import pytest

from structgen.engine.core.masks import builder as builder_module
from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.masks.builder import MaskBuilder
from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.sample import CoreSample, Draw, Settled
from structgen.engine.ipc.messages import Finish
from structgen_grammars import GrammarCompiler, MaskFiller
from tests.engine.core.driver import spec


class Clock:
    """Waits for as long as more than this share of the masks is missing."""

    def __init__(self, tolerated=0.0):
        self.tolerated = tolerated

    def time_left(self, missing_share):
        return 0.05 if missing_share > self.tolerated else 0


class Bench:
    """A builder whose threads read a made-up time, which passes only where a test says so."""

    def __init__(self, compiler):
        self.compiler, self.builder, self.time = compiler, MaskBuilder(compiler.vocabulary), threading.local()
        self.tasks = []  # The matchers that were filled together in the last step.
        self.accepted_natively = 0

    def now(self):
        return getattr(self.time, "now", 0.0)

    def start(self, schema, jumps_forward=True):
        grammar = self.compiler.json_schema(schema)
        sample = CoreSample(spec([1], 1000, constraint=grammar.lowered))
        guide = self.builder.guides[sample] = Guide(sample, grammar.matcher(), grammar.vocabulary, jumps_forward)
        sample.append_settled(guide.catch_up())
        return sample

    def in_strings(self, count, max_length=300):
        """Samples of different schemas, each of which has been through three steps inside a string."""
        samples = [self.start({"type": "string", "maxLength": max_length + index}) for index in range(count)]
        for text in ('"', "a", "b", "c"):
            self.step(samples)
            self.write(samples, text)
        return samples

    def matcher(self, sample):
        return self.builder.guides[sample].matcher

    def step(self, samples, tolerated=0.0):
        self.tasks.clear()
        self.builder.request(samples)
        return {guide.sample: built for guide, built in self.builder.collect(Clock(tolerated), 0).items()}

    def write(self, samples, text):
        (token,) = self.compiler.vocabulary.encode(text.encode())
        for sample in samples:
            sample.append_drawn(Draw(token))
            sample.append_settled(self.builder.guides[sample].accept(token, AcceptTiming(False)))

    def own_result(self, sample):
        """What a matcher of its own says after the sample's tokens."""
        matcher, row = self.compiler.bind(sample.spec.constraint).matcher(), self.compiler.vocabulary.mask_of(())
        assert all(map(matcher.accept, sample.tokens[1:]))
        matcher.fill_mask(row)
        return Finish("grammar") if matcher.is_finished() else row.tobytes()

    def companions(self, sample):
        return next(len(task) for task in self.tasks if self.matcher(sample) in task) - 1


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


@pytest.fixture
def bench(compiler, monkeypatch):
    def fill(filler, matchers, *rest):
        bench.tasks.append(matchers)
        return real_fill(filler, matchers, *rest)

    def accept_allowed(filler, matchers, tokens):
        bench.accepted_natively += len(matchers)
        return real_accept(filler, matchers, tokens)

    bench, real_fill, real_accept = Bench(compiler), MaskFiller.fill, MaskFiller.accept_allowed
    monkeypatch.setattr(builder_module, "time", SimpleNamespace(perf_counter=bench.now))
    monkeypatch.setattr(MaskFiller, "fill", fill)
    monkeypatch.setattr(MaskFiller, "accept_allowed", accept_allowed)
    yield bench
    bench.builder.close()


def test_free_text_gets_the_masks_of_a_matcher_of_its_own(bench):
    samples = bench.in_strings(12)
    for text in [" international", "7", ",", "{"] * 17:  # This comes up to the length limit.
        assert bench.step(samples) == {sample: bench.own_result(sample) for sample in samples}
        bench.write(samples, text)
    assert bench.accepted_natively


def test_a_quote_is_accepted_at_once(bench):
    (sample,) = bench.in_strings(1)
    bench.step([sample])
    bench.write([sample], '"')
    assert sample.finish.kind == "grammar"


def test_a_stalled_task_holds_up_its_own_samples_alone(bench):
    samples = bench.in_strings(14)
    stalled, others, release = samples[:7], samples[7:], threading.Event()
    bench.matcher(stalled[0]).finish_mask = lambda mask: release.wait(30)
    try:
        assert bench.step(stalled, tolerated=1.0) == {}
        assert bench.step(others).keys() == set(others)
    finally:
        release.set()
    late = {}
    while not late:
        late = bench.step([])
    assert late.keys() == set(stalled)


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, ['["', *"abcd", '",', ' "', *"abcd"]),
        ({"type": "string", "pattern": "^[a-c]{40}x$"}, ['"', *"a" * 40]),
        ({"type": "integer", "minimum": 0, "maximum": 99999}, [*"12345"]),
    ],
)
def test_tokens_accepted_natively_count_as_any_others(bench, schema, texts):
    sample = bench.start(schema, jumps_forward=False)
    for text in [None, *texts]:
        if text:
            bench.write([sample], text)
        result = sample.finish or bench.step([sample])[sample]
        assert (result.finish if isinstance(result, Settled) else result) == bench.own_result(sample)
    assert bench.accepted_natively >= 2


@pytest.mark.parametrize(("seconds", "every"), [(0.008, 1), (0.015, 3), (0.3, 20)])
def test_a_sample_whose_masks_keep_being_slow_soon_stops_delaying_most_others(bench, seconds, every):
    def finish_mask(mask):
        bench.time.now = bench.now() + (seconds if index % every == 0 else 0)

    culprit, *others = samples = bench.in_strings(21, max_length=1000)
    bench.matcher(culprit).finish_mask, num_spoilt = finish_mask, 0
    for index in range(400):
        bench.step(samples)
        num_spoilt += index % every == 0 and bench.companions(culprit) > len(others) // 2
        bench.write(samples, "a")
    assert 1 <= num_spoilt <= 3
    assert bench.companions(others[-1]) > len(others) // 2


def test_a_spell_that_slows_every_task_is_soon_forgotten(bench):
    samples = bench.in_strings(21)
    for seconds in [0.012] * 30 + [0] * 9:
        for sample in samples:
            bench.matcher(sample).finish_mask = lambda mask, by=seconds / 2: setattr(
                bench.time, "now", bench.now() + by
            )
        bench.step(samples)
        bench.write(samples, "a")
    assert bench.companions(samples[0]) == len(samples) - 1


def test_a_failure_ends_its_own_sample_alone(bench):
    broken, *others = samples = bench.in_strings(7)
    bench.matcher(broken).finish_accept = lambda token: 1 / 0
    built = bench.step(samples)
    assert all(built[sample] == bench.own_result(sample) for sample in others)
    assert (built[broken].finish.status, "ZeroDivisionError" in built[broken].finish.message) == (500, True)
