"""Copies the keys of a plan's leaders out of their pages, so that Hopper's copy engine can fetch them by the block.

That takes a twentieth of a long prompt's attention and saves a sixth, or a third where it also widens 8-bit keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.attention_plan_triton import GATHER_BLOCK, WidePlan, gathered_places, seq_block
from structgen_kernels.launch_triton import await_inputs, gpu_of
from structgen_kernels.layouts import AttentionBatch


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride"], do_not_specialize_on_alignment=["extents", "slots", "page_table"]
)
def _gather_kernel(
    k_pool, v_pool, out, extents, slots, page_table, num_seqs, table_stride, capacity,
    k_page, k_row, k_head, v_page, v_row, v_head,
    PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, SEQS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * GATHER_BLOCK
    starts, ends = gathered_places(extents, num_seqs, capacity, SEQS)
    leader = tl.sum((ends <= first).to(tl.int32))
    start = tl.max(tl.where(tl.arange(0, SEQS) == leader, starts, -1))
    if start < 0:
        return
    rows, dims = first + tl.arange(0, GATHER_BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    keys = rows - start
    present = keys < tl.load(extents + leader)
    pages = page_table + tl.load(slots + leader).to(tl.int64) * table_stride
    page, offset = tl.load(pages + keys // PAGE_SIZE, mask=present, other=0).to(tl.int64), keys % PAGE_SIZE
    k = tl.load(k_pool + page * k_page + offset * k_row + head * k_head + dims, mask=present, other=0.0)
    v = tl.load(v_pool + page * v_page + offset * v_row + head * v_head + dims, mask=present, other=0.0)
    tl.store(out + (2 * head * capacity + rows) * DIM + dims, k.to(tl.float32))
    tl.store(out + ((2 * head + 1) * capacity + rows) * DIM + dims, v.to(tl.float32))


def gather_keys(
    k_pool: Tensor, v_pool: Tensor, batch: AttentionBatch, plan: WidePlan, capacity: int, dtype: torch.dtype
) -> Tensor:
    """[kv_heads, keys then values, capacity, dim], of which only the leaders' blocks are written."""
    (_, page_size, kv_heads, dim), table = k_pool.shape, batch.page_table
    out = k_pool.new_empty(kv_heads, 2, capacity, dim, dtype=dtype)
    _gather_kernel[kv_heads, capacity // GATHER_BLOCK.value](
        k_pool, v_pool, out, plan.extents, batch.slots, table, len(batch.slots), table.stride(0), capacity,
        *k_pool.stride()[:3], *v_pool.stride()[:3],
        PAGE_SIZE=page_size, DIM=dim, SEQS=seq_block(batch), **gpu_of(out.device).overlap,
    )  # fmt: skip
    return out
