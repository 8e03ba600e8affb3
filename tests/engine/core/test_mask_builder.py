import threading

import pytest

from structgen.engine.core.decoding import append_forced, append_sampled
from structgen.engine.core.masks import builder as mask_builder
from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.masks.builder import MaskBuilder
from structgen.engine.core.sample import CoreSample
from structgen.engine.ipc.messages import Finish
from structgen_grammars import GrammarCompiler
from tests.engine.core.driver import spec


class Clock:
    """Waits for as long as more than this share of the masks is missing."""

    def __init__(self, tolerated=0.0):
        self.tolerated = tolerated

    def time_left(self, missing_share):
        return 0.05 if missing_share > self.tolerated else 0


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


@pytest.fixture
def builder(compiler, monkeypatch):
    monkeypatch.setattr(mask_builder, "_SLOW_S", 60.0)
    monkeypatch.setattr(mask_builder, "_QUICK_TASK_S", 60.0)
    builder = MaskBuilder(compiler.vocabulary, 4)
    builder.tasks, build = [], builder._fill
    builder._fill = lambda samples, *rest: builder.tasks.append(set(samples)) or build(samples, *rest)
    yield builder
    builder.close()


@pytest.fixture
def in_strings(compiler, builder):
    """Sequences of different schemas, each of which has been through three steps inside a string."""

    def start(count):
        samples = []
        for index in range(count):
            grammar = compiler.json_schema({"type": "string", "maxLength": 300 + index})
            sample = CoreSample(spec([1], 1000, constraint=grammar.lowered))
            sample.matcher = grammar.matcher()
            append_forced(sample, sample.matcher.accept_forced())
            samples.append(sample)
        for text in ('"', "a", "b", "c"):
            step(builder, samples)
            write(compiler, samples, text)
        return samples

    return start


def step(builder, samples, tolerated=0.0):
    builder.tasks.clear()
    builder.request(samples)
    return builder.collect(Clock(tolerated), 0)


def write(compiler, samples, text):
    (token,) = compiler.vocabulary.encode(text.encode())
    for sample in samples:
        append_sampled(sample, token, text.encode(), AcceptTiming(False))


def test_free_text_shares_one_task_and_gets_the_masks_of_a_matcher_of_its_own(compiler, builder, in_strings):
    samples = in_strings(12)
    row, sizes = compiler.vocabulary.mask_of(()), []
    for text in [" international", "7", ",", "{"] * 17:  # This comes up to the length limit.
        masks = step(builder, samples)
        sizes.append(max(map(len, builder.tasks)))
        for sample in samples:
            matcher = compiler.bind(sample.spec.constraint).matcher()
            assert all(map(matcher.accept, sample.tokens[1:]))
            matcher.fill_mask(row)
            assert masks[sample] == row.tobytes()
        write(compiler, samples, text)
    assert sizes[0] == 12 and sizes[-1] <= 5


def test_a_quote_is_accepted_at_once(compiler, in_strings, builder):
    (sample,) = in_strings(1)
    assert sample.deferred_token is not None
    step(builder, [sample])
    write(compiler, [sample], '"')
    assert sample.finish.kind == "grammar"


def test_a_stalled_shared_task_holds_up_its_own_sequences_once(compiler, builder, in_strings, monkeypatch):
    samples = in_strings(14)
    stalled, others, release = samples[:7], samples[7:], threading.Event()
    stalled[0].matcher.finish_mask = lambda mask: release.wait(30)
    try:
        assert step(builder, stalled, tolerated=1.0) == {}
        assert step(builder, others).keys() == set(others)
        monkeypatch.setattr(mask_builder, "_QUICK_TASK_S", 0.0)
        monkeypatch.setattr(mask_builder, "_QUICK_MASK_S", 1e-9)
    finally:
        release.set()
    late = {}
    while not late:
        late = step(builder, [])
    assert late.keys() == set(stalled)
    monkeypatch.setattr(mask_builder, "_QUICK_TASK_S", 60.0)
    for _ in range(2):
        write(compiler, stalled, "d")
        step(builder, stalled)
        assert sorted(map(len, builder.tasks)) == [2, 5]


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, ['["', *"abcd", '",', ' "', *"abcd"]),
        ({"type": "string", "pattern": "^[a-c]{40}x$"}, ['"', *"a" * 40]),
        ({"type": "integer", "minimum": 0, "maximum": 99999}, [*"12345"]),
    ],
)
def test_tokens_accepted_in_the_shared_task_count_as_any_others(compiler, builder, schema, texts):
    grammar = compiler.json_schema(schema)
    sample, alone = CoreSample(spec([1], 1000, constraint=grammar.lowered), jumps_forward=False), grammar.matcher()
    sample.matcher, row, num_steady = grammar.matcher(), compiler.vocabulary.mask_of(()), 0
    for text in [None, *texts]:
        if text:
            (token,) = compiler.vocabulary.encode(text.encode())
            append_sampled(sample, token, text.encode(), AcceptTiming(False))
            assert alone.accept(token)
        num_steady += mask_builder._is_steady(sample)
        result = sample.finish or step(builder, [sample])[sample]
        alone.fill_mask(row)
        assert result == (Finish("grammar") if alone.is_finished() else row.tobytes())
    assert num_steady >= 2


@pytest.mark.parametrize(("seconds", "every"), [(0.008, 1), (0.015, 3), (0.3, 20)])
def test_a_sequence_whose_masks_keep_being_slow_leaves_the_shared_task(seconds, every):
    culprit, *others = (CoreSample(spec([1])) for _ in range(21))
    num_spoilt = 0
    for index in range(400):
        cost = seconds if index % every == 0 else 0.001
        shared = [sample for sample in (culprit, *others) if not sample.masks_apart]
        for sample in {culprit, *others} - {*shared}:
            mask_builder._note_time([sample], cost if sample is culprit else 0.001, was_shared=False)
        mask_builder._note_time(shared, cost if culprit in shared else 0.001, was_shared=True)
        num_spoilt += culprit in shared and cost == seconds
    assert num_spoilt <= 3 and shared == others


def test_a_spell_that_slows_every_task_is_soon_forgotten():
    sample = CoreSample(spec([1]))
    for seconds in [0.012] * 30 + [0.001] * 8:
        mask_builder._note_time([sample], seconds, was_shared=not sample.masks_apart)
    assert not sample.masks_apart


def test_a_failure_in_the_shared_task_ends_its_own_sequence_alone(builder, in_strings):
    broken, *others = samples = in_strings(7)
    broken.matcher.finish_accept = lambda token: 1 / 0
    built = step(builder, samples)
    assert builder.tasks == [set(others)] and all(isinstance(built[sample], bytes) for sample in others)
    assert (built[broken].status, "ZeroDivisionError" in built[broken].message) == (500, True)
