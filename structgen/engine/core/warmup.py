"""Runs made-up steps at start, so that no request waits for a kernel to compile."""

from structgen.engine.core.masks.table import MaskTable
from structgen.engine.core.run.runner import Runner
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.sampling.sampler import DrawRow, Sampler
from structgen.engine.core.schedule.pages import SCRATCH_PAGE
from structgen.engine.core.schedule.plan import Plan
from structgen.engine.core.sizing import Sizes
from structgen.engine.ipc.messages import LogprobOptions, SampleSpec, Sampling

_SAMPLINGS = (
    Sampling(2, temperature=0.0),
    Sampling(2, top_p=0.9, frequency_penalty=0.1, logit_bias={0: 1.0}),
)


def warm_up(runner: Runner, sampler: Sampler, masks: MaskTable, sizes: Sizes) -> None:
    """Touch only the scratch page. The largest step also leaves the allocator holding its peak memory."""
    num_tokens = min(sizes.chunk_size, sizes.context_length)
    for num_sequences in sorted(
        {min(size, sizes.num_slots, num_tokens) for size in (1, 3, 16, 32, 64, sizes.num_slots)}
    ):
        for length in sorted({1, num_tokens // num_sequences}):
            samples = _samples(SampleSpec("", [0] * length, _SAMPLINGS[0]), num_sequences, sizes)
            hidden = runner.stage(Plan([(sample, 0, length) for sample in samples]))()
            runner.wait()
        masks.write({slot: bytes(masks.rows[0].nbytes) for slot in range(num_sequences)})
        for sampling in _SAMPLINGS:
            for spec in (
                SampleSpec("", [0], sampling),
                SampleSpec("", [0], sampling, logprobs=LogprobOptions(1), confidence=True),
            ):
                samples = _samples(spec, num_sequences, sizes)
                sampler.state.admit(samples)
                rows = [DrawRow.next_of(sample, sample.slot) for sample in samples]
                sampler.draw(sampler.prepare(hidden, rows), set(rows))
    # Drafts have more draws in a step than there are samples, and the head's kernel goes by their number.
    (sample,) = _samples(SampleSpec("", [0], _SAMPLINGS[1]), 1, sizes)
    sampler.state.admit([sample])
    for count in (16, 32, 64, 128, len(masks.rows)):
        if sizes.num_slots < count <= len(masks.rows):
            rows = [DrawRow.next_of(sample, 0) for _ in range(count)]
            sampler.draw(sampler.prepare(hidden, rows), set(rows))
    runner.num_tokens = 0


def _samples(spec: SampleSpec, count: int, sizes: Sizes) -> list[CoreSample]:
    samples = [CoreSample(spec) for _ in range(count)]
    for slot, sample in enumerate(samples):
        sample.slot = slot
        sample.pages = [SCRATCH_PAGE] * (len(spec.prompt_ids) // sizes.page_size + 1)
    return samples
