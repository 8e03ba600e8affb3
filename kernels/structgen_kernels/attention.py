"""Causal attention of a flat batch of tokens over paged keys and values."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structgen_kernels.attention_dense import dense_attention, invariant_attention
from structgen_kernels.attention_plan import Block, Planner
from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.layouts import AttentionBatch
from structgen_kernels.pools import read_rows


class _Layout(NamedTuple):
    """All that a step's plan depends on besides the batch. Layers that agree on it share one plan."""

    heads: int
    kv_heads: int
    page_size: int
    window: int | None
    invariant: bool


@dataclass(frozen=True)
class _Gather:
    """A block of the plan as tensors. Its R rows are each token's `group` query heads, for one KV head at a time."""

    shape: tuple[int, int]  # G, R
    query_rows: Tensor  # [G * kv_heads * R], rows of q seen as [T * heads, dim]
    key_rows: Tensor | slice
    num_keys: int
    mask: Tensor | None  # [G, 1, R, K], 0 or -inf
    positions: Tensor  # [G, 1, R, 1]
    key_positions: Tensor  # [G or 1, 1, 1, K]


@with_triton_twin
def paged_attention(
    q: Tensor,  # [T, heads, dim]
    k_pool: Tensor,  # [pages, page_size, kv_heads, dim], holding this step's keys already
    v_pool: Tensor,  # [pages, page_size, kv_heads, v_dim]
    batch: AttentionBatch,
    *,
    scale: float,
    window: int | None = None,  # how many keys a token sees, its own included
    soft_cap: float | None = None,  # scores become soft_cap * tanh(score / soft_cap)
    alibi_slopes: Tensor | None = None,  # [heads]; slope * distance is taken off each score
    invariant: bool = False,  # a token's result is the same, bit for bit, in any batch, chunking and pages
) -> Tensor:
    """[T, heads, v_dim]; zero for tokens that belong to no sequence. Pool rows outside a sequence are never read."""
    num_tokens, heads, dim = q.shape
    _, page_size, kv_heads, v_dim = v_pool.shape
    layout = _Layout(heads, kv_heads, page_size, window, invariant)
    if layout not in batch.memo:
        batch.memo[layout] = _prepare(batch, layout)
    own, prefixes = batch.memo[layout]

    queries = q.float().reshape(-1, dim)
    dense = partial(invariant_attention if invariant else dense_attention, scale=scale, soft_cap=soft_cap)
    out = queries.new_zeros(num_tokens * heads, v_dim)
    log_mass = queries.new_empty(num_tokens * heads)

    def attend(gather: _Gather) -> tuple[Tensor, Tensor]:
        part, part_log_mass = dense(*_operands(gather, queries, k_pool, v_pool, alibi_slopes))
        return part.reshape(-1, v_dim), part_log_mass.reshape(-1)

    for gather in own:
        part, part_log_mass = attend(gather)
        out.index_copy_(0, gather.query_rows, part)
        log_mass.index_copy_(0, gather.query_rows, part_log_mass)
    for gather in prefixes:
        part, part_log_mass = attend(gather)
        rows = gather.query_rows
        so_far = log_mass.index_select(0, rows)
        out.index_copy_(0, rows, part.lerp_(out.index_select(0, rows), (so_far - part_log_mass).sigmoid_()[:, None]))
        log_mass.index_copy_(0, rows, torch.logaddexp(so_far, part_log_mass))
    return out.view(num_tokens, heads, v_dim).to(q.dtype)


def _prepare(batch: AttentionBatch, layout: _Layout) -> tuple[list[_Gather], list[_Gather]]:
    seq_lens, device = batch.seq_lens.tolist(), batch.page_table.device
    pages = batch.page_table[:, : -(-max(seq_lens, default=0) // layout.page_size)][batch.slots].long()
    planner = Planner(batch.query_start.tolist(), seq_lens, pages.numpy(force=True), layout.page_size, layout.window)
    plan = planner.invariant() if layout.invariant else planner.fastest()
    return (
        [_to_gather(block, layout, device, masked=True) for block in plan.own],
        [_to_gather(block, layout, device, masked=False) for block in plan.prefixes],
    )


def _to_gather(block: Block, layout: _Layout, device: torch.device, masked: bool) -> _Gather:
    heads, kv_heads, _, window, invariant = layout
    group = heads // kv_heads
    query_rows = block.tokens[:, None, :, None] * heads + np.arange(heads).reshape(kv_heads, 1, group)
    positions = block.positions.repeat(group, axis=1)[:, None, :, None]
    key_positions = block.key_positions[:, None, None, :]
    mask = None
    if masked:
        hidden = key_positions > positions
        if window is not None:
            hidden |= key_positions <= positions - window
        mask = torch.as_tensor(np.where(hidden, np.float32(-np.inf), np.float32(0)), device=device)
    rows = block.key_rows.ravel()
    consecutive = not invariant and bool((np.diff(rows) == 1).all())
    return _Gather(
        shape=(len(positions), positions.shape[2]),
        query_rows=torch.as_tensor(query_rows.ravel(), device=device),
        key_rows=slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else torch.as_tensor(rows, device=device),
        num_keys=block.key_rows.shape[1],
        mask=mask,
        positions=torch.as_tensor(positions, device=device),
        key_positions=torch.as_tensor(key_positions, device=device),
    )


def _operands(
    gather: _Gather, queries: Tensor, k_pool: Tensor, v_pool: Tensor, alibi_slopes: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The block's q, k, v and bias."""
    count, height = gather.shape
    kv_heads = k_pool.shape[2]
    q = queries.index_select(0, gather.query_rows).view(count, kv_heads, height, -1)
    k, v = (
        read_rows(pool, gather.key_rows).float().unflatten(0, (-1, gather.num_keys)).transpose(1, 2)
        for pool in (k_pool, v_pool)
    )
    bias = gather.mask
    if alibi_slopes is not None:
        slopes = alibi_slopes.float().view(kv_heads, -1)
        penalty = slopes.repeat(1, height // slopes.shape[1])[:, :, None] * (gather.key_positions - gather.positions)
        bias = penalty if bias is None else penalty.add_(bias)
    return q, k, v, bias
