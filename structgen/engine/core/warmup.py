"""Runs made-up steps at start, so that no request waits for a kernel to compile."""

from structgen.engine.core.masks.table import MaskTable
from structgen.engine.core.run.runner import Runner
from structgen.engine.core.sample import Sequence
from structgen.engine.core.sampling.sampler import Sampler
from structgen.engine.core.schedule.pages import SCRATCH_PAGE
from structgen.engine.core.schedule.scheduler import Plan
from structgen.engine.core.sizing import Shape
from structgen.engine.ipc.messages import Job, LogprobOptions, Sampling

_SAMPLINGS = (
    Sampling(2, temperature=0.0),
    Sampling(2, top_p=0.9, frequency_penalty=0.1, logit_bias={0: 1.0}),
)


def warm_up(runner: Runner, sampler: Sampler, masks: MaskTable, shape: Shape) -> None:
    """Touch only the scratch page. The largest step also leaves the allocator holding its peak memory."""
    num_tokens = min(shape.chunk_size, shape.context_length)
    for num_sequences in sorted(
        {min(size, shape.num_slots, num_tokens) for size in (1, 3, 16, 32, 64, shape.num_slots)}
    ):
        for length in sorted({1, num_tokens // num_sequences}):
            plan = Plan()
            for sequence in _sequences(Job("", [0] * length, _SAMPLINGS[0]), num_sequences, shape):
                plan.add(sequence, 0, length)
            hidden = runner.forward(plan)
            runner.wait()
        masks.write({slot: bytes(masks.rows[0].nbytes) for slot in range(num_sequences)})
        for sampling in _SAMPLINGS:
            for job in (Job("", [0], sampling), Job("", [0], sampling, logprobs=LogprobOptions(1), confidence=True)):
                sequences = _sequences(job, num_sequences, shape)
                sampler.state.admit(sequences)
                sampler.draw(
                    sampler.prepare(hidden, {sequence: sequence.slot for sequence in sequences}), set(sequences)
                )
    runner.num_tokens = 0


def _sequences(job: Job, count: int, shape: Shape) -> list[Sequence]:
    sequences = [Sequence(job) for _ in range(count)]
    for slot, sequence in enumerate(sequences):
        sequence.slot = slot
        sequence.pages = [SCRATCH_PAGE] * (len(job.prompt_ids) // shape.page_size + 1)
    return sequences
