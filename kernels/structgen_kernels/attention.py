"""Causal attention of a flat batch of tokens over paged keys and values."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels.attention_plan import Block, Planner
from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.layouts import AttentionBatch
from structgen_kernels.pools import read_rows

MAX_SCORES = 1 << 24  # held at once where the scores have to be written out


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
    key = ("attention", heads, kv_heads, page_size, window, invariant)
    if key not in batch.memo:
        batch.memo[key] = _prepare(batch, *key[1:])
    own, prefixes = batch.memo[key]

    queries = q.float().reshape(-1, dim)
    out = queries.new_zeros(num_tokens * heads, v_dim)
    log_mass = queries.new_empty(num_tokens * heads)
    for gather in own:
        part, part_log_mass = _attend(gather, queries, k_pool, v_pool, scale, soft_cap, alibi_slopes)
        out.index_copy_(0, gather.query_rows, part)
        if prefixes:
            log_mass.index_copy_(0, gather.query_rows, part_log_mass)
    for gather in prefixes:
        part, part_log_mass = _attend(gather, queries, k_pool, v_pool, scale, soft_cap, alibi_slopes)
        rows = gather.query_rows
        so_far = log_mass.index_select(0, rows)
        out.index_copy_(0, rows, part.lerp_(out.index_select(0, rows), (so_far - part_log_mass).sigmoid_()[:, None]))
        if gather is not prefixes[-1]:
            log_mass.index_copy_(0, rows, torch.logaddexp(so_far, part_log_mass))
    return out.view(num_tokens, heads, v_dim).to(q.dtype)


def _prepare(
    batch: AttentionBatch, heads: int, kv_heads: int, page_size: int, window: int | None, invariant: bool
) -> tuple[list[_Gather], list[_Gather]]:
    seq_lens = batch.seq_lens.tolist()
    pages = batch.page_table[:, : -(-max(seq_lens, default=0) // page_size)][batch.slots]
    planner = Planner(batch.query_start.tolist(), seq_lens, pages.long().numpy(force=True), page_size, window)
    plan = planner.invariant() if invariant else planner.fastest()
    device = batch.page_table.device
    return (
        [_to_gather(block, heads, kv_heads, device, window, masked=True) for block in plan.own],
        [_to_gather(block, heads, kv_heads, device, window, masked=False) for block in plan.prefixes],
    )


def _to_gather(
    block: Block, heads: int, kv_heads: int, device: torch.device, window: int | None, masked: bool
) -> _Gather:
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
    consecutive = bool((np.diff(rows) == 1).all())
    return _Gather(
        shape=(len(positions), positions.shape[2]),
        query_rows=torch.as_tensor(query_rows.ravel(), device=device),
        key_rows=slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else torch.as_tensor(rows, device=device),
        num_keys=block.key_rows.shape[1],
        mask=mask,
        positions=torch.as_tensor(positions, device=device),
        key_positions=torch.as_tensor(key_positions, device=device),
    )


def _attend(
    gather: _Gather,
    queries: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    scale: float,
    soft_cap: float | None,
    alibi_slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each query row's result over the block's keys alone, and the log of its softmax denominator."""
    count, height = gather.shape
    kv_heads, v_dim = v_pool.shape[2:]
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
    if soft_cap is None and q.device.type == "cpu":
        out, log_mass = _fused(q, k, v, bias, scale)
    else:
        out, log_mass = _unfused(q, k, v, bias, scale, soft_cap)
    return out.reshape(-1, v_dim), log_mass.reshape(-1)


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """torch's CPU flash attention, by the one entry point that also returns the softmax denominators."""
    v_dim = v.shape[-1]
    dim = max(q.shape[-1], v_dim)
    q, k, v = (x if x.shape[-1] == dim else F.pad(x, (0, dim - x.shape[-1])) for x in (q, k, v))
    k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
    out, log_mass = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
    return out[..., :v_dim], log_mass


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, soft_cap: float | None
) -> tuple[Tensor, Tensor]:
    """One rectangle at a time, since a batched product's rounding may depend on the size of the batch."""
    k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
    out, log_mass = q.new_empty(*q.shape[:3], v.shape[-1]), q.new_empty(q.shape[:3])
    step = max(1, MAX_SCORES // (k.shape[1] * k.shape[2]))
    for index in range(len(q)):
        for start in range(0, q.shape[2], step):
            rows = (index, slice(None), slice(start, start + step))
            scores = torch.bmm(q[rows], k[index].mT).mul_(scale)
            if soft_cap is not None:
                scores.div_(soft_cap).tanh_().mul_(soft_cap)
            if bias is not None:
                scores += bias[rows]
            out[rows], log_mass[rows] = torch.bmm(scores.softmax(-1), v[index]), scores.logsumexp(-1)
    return out, log_mass
