"""Cuts a request into the blocks in which it goes to the core."""

from collections.abc import Iterator

from structgen.engine.inflight.sample import Sample

_BLOCK_SAMPLES = 256
_BLOCK_TOKENS = 131_072  # A prompt counts once for all its samples.


def blocks(samples: list[Sample]) -> Iterator[list[Sample]]:
    """The prepared samples in order, so few at a time that neither loop is held up by a block."""
    block: list[Sample] = []
    num_tokens = 0
    for sample in samples:
        assert sample.prepared is not None
        is_new_prompt = not block or sample.prepared is not block[-1].prepared
        if len(block) == _BLOCK_SAMPLES or (is_new_prompt and num_tokens >= _BLOCK_TOKENS):
            yield block
            block, num_tokens, is_new_prompt = [], 0, True
        block.append(sample)
        num_tokens += is_new_prompt * len(sample.prepared.prompt_ids)
    yield block
