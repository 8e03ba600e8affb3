# mypy: allow-untyped-defs
"""Works out on the GPU, once for all layers, how a step's tokens are shared among the recurrent kernels.

A sequence is *long* if it keeps at least LONG_TOKENS. What it keeps is then cut into chunks for the tensor cores.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import ceil_div, power_of_two
from structgen_kernels.layouts import StateBatch
from structgen_kernels.recurrent import CHUNK_TOKENS

LONG_TOKENS = CHUNK_TOKENS // 2  # So a step has at most one chunk for every LONG_TOKENS of its tokens.
CHUNK, LONG = tl.constexpr(CHUNK_TOKENS), tl.constexpr(LONG_TOKENS)
# The engine cuts these out of one buffer, at any offset.
STEP_INDICES = ["query_start", "sources", "targets", "kept"]


class StepPlan(NamedTuple):
    offsets: Tensor  # [T] how many of its sequence's tokens precede each in this step, or -1 for padding
    chunks: Tensor  # [T / LONG_TOKENS, 2] each chunk's first token and its length, which is 0 past the last chunk
    long_seqs: Tensor  # [T / LONG_TOKENS]
    counts: Tensor  # [2] the sequences up to the last that owns a token, and the long ones


@triton.jit(do_not_specialize=["num_seqs", "num_tokens"], do_not_specialize_on_alignment=["query_start", "kept"])
def _plan_kernel(query_start, kept, offsets, chunks, long_seqs, counts, num_seqs, num_tokens, SEQS: tl.constexpr):
    """Program i fills in the i-th block of offsets, the i-th chunk and the i-th long sequence."""
    index, seqs = tl.program_id(0), tl.arange(0, SEQS)
    starts = tl.load(query_start + seqs, mask=seqs < num_seqs, other=0)
    lengths = tl.load(query_start + seqs + 1, mask=seqs < num_seqs, other=0) - starts
    tokens = index * LONG + tl.arange(0, LONG)
    own_start = tl.max(tl.where(starts[None, :] <= tokens[:, None], starts[None, :], 0), 1)
    is_owned = tokens < tl.load(query_start + num_seqs)
    tl.store(offsets + tokens, tl.where(is_owned, tokens - own_start, -1), mask=tokens < num_tokens)

    num_kept = tl.load(kept + seqs, mask=lengths > 0, other=0)
    is_long = (num_kept >= LONG).to(tl.int32)
    num_chunks = is_long * tl.cdiv(num_kept, CHUNK)
    place = index - (tl.cumsum(num_chunks, 0) - num_chunks)
    holds = (place >= 0) & (place < num_chunks)
    tl.store(chunks + 2 * index, tl.sum(tl.where(holds, starts + place * CHUNK, 0)))
    tl.store(chunks + 2 * index + 1, tl.sum(tl.where(holds, tl.minimum(num_kept - place * CHUNK, CHUNK), 0)))
    tl.store(long_seqs + index, tl.sum((tl.cumsum(is_long, 0) <= index).to(tl.int32)))
    if index == 0:
        tl.store(counts, tl.max(tl.where(lengths > 0, seqs + 1, 0)))
        tl.store(counts + 1, tl.sum(is_long))


def plan_step(batch: StateBatch, num_tokens: int) -> StepPlan:
    if StepPlan not in batch.memo:
        blocks, num_seqs, empty = ceil_div(num_tokens, LONG_TOKENS), len(batch.kept), batch.kept.new_empty
        plan = batch.memo[StepPlan] = StepPlan(empty(num_tokens), empty(blocks, 2), empty(blocks), empty(2))
        _plan_kernel[(blocks,)](
            batch.query_start, batch.kept, *plan, num_seqs, num_tokens, SEQS=power_of_two(num_seqs, 512), num_warps=8
        )
    return batch.memo[StepPlan]
