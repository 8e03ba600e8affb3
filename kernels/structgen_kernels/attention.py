"""Attention of a flat batch of tokens over paged keys and values. It is causal, except maybe within an image."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels.attention_dense import dense_attention, invariant_attention
from structgen_kernels.attention_plan import Block, BlockPlanner, Ints
from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.layouts import AttentionBatch
from structgen_kernels.pools import read_rows

_NO_MASS = -1e30  # Stands for log(0). Finite, so that a padding token gets zero and not NaN.


class _Layout(NamedTuple):
    """All that a step's plan depends on besides the batch. Layers that agree on it share one plan."""

    heads: int
    kv_heads: int
    dim: int
    page_size: int
    window: int | None
    invariant: bool
    both_ways: bool


@dataclass(frozen=True)
class _Gather:
    """A block of the plan as tensors. Its R rows are each token's `group` query heads, for one KV head at a time."""

    shape: tuple[int, int]  # G, R
    key_rows: Tensor | slice
    num_keys: int
    mask: Tensor | None  # [G, 1, R, K], 0 or -inf
    positions: Tensor  # [G, 1, R, 1]
    key_positions: Tensor  # [G or 1, 1, 1, K]


@dataclass(frozen=True)
class _GatherPlan:
    """All the blocks of a step. They share one gather of queries and one merge, since each torch call is costly."""

    gathers: list[_Gather]
    query_rows: Tensor  # Rows of q seen as [T * heads, dim]: for each block in turn, [G, R, kv_heads] of them.
    sizes: list[int]  # How many of `query_rows` each block has.
    sources: Tensor  # [T * heads, n]: where each row of q occurs in `query_rows`, padded with len(query_rows).


@with_triton_twin
def paged_attention(
    q: Tensor,  # [T, heads, dim]
    k_pool: Tensor,  # [pages, page_size, kv_heads, dim], holding this step's keys already
    v_pool: Tensor,  # [pages, page_size, kv_heads, v_dim]
    batch: AttentionBatch,
    *,
    scale: float,
    window: int | None = None,  # how many keys a token sees up to its own, which counts
    soft_cap: float | None = None,  # scores become soft_cap * tanh(score / soft_cap)
    alibi_slopes: Tensor | None = None,  # [heads]; slope * distance is taken off each score
    sinks: Tensor | None = None,  # [heads]; the score of a further key whose value is zero, neither scaled nor capped
    both_ways: bool = False,  # a token also sees the later keys up to `batch.sees_until`, whatever the window
    invariant: bool = False,  # a token's result is the same, bit for bit, in any batch, chunking and pages
    reuse_plan: bool = False,  # the batch is as it was at the last call, unless its memo is empty; a CPU assumes so
) -> Tensor:
    """[T, heads, v_dim]; zero for tokens that belong to no sequence. Pool rows outside a sequence are never read."""
    num_tokens, heads, dim = q.shape
    _, page_size, kv_heads, v_dim = v_pool.shape
    layout = _Layout(heads, kv_heads, dim, page_size, window, invariant, both_ways and batch.sees_until is not None)
    if layout not in batch.memo:
        batch.memo[layout] = _prepare(batch, layout, num_tokens)
    step: _GatherPlan = batch.memo[layout]

    dense = partial(invariant_attention if invariant else dense_attention, scale=scale, soft_cap=soft_cap)
    queries = q.float().reshape(-1, dim).index_select(0, step.query_rows)
    parts, log_masses = [], []
    for gather, rows in zip(step.gathers, queries.split_with_sizes(step.sizes), strict=True):
        part, log_mass = dense(*_operands(gather, rows, k_pool, v_pool, alibi_slopes))
        parts.append(part.transpose(1, 2).reshape(-1, v_dim))  # Laid out like its queries, so this copies nothing.
        log_masses.append(log_mass.transpose(1, 2).reshape(-1))
    results = torch.cat([*parts, queries.new_zeros(1, v_dim)])
    if step.sources.shape[1] == 1:
        out = results.index_select(0, step.sources[:, 0])
    else:
        weights = _by_source(log_masses, step).softmax(0).T
        out = F.embedding_bag(step.sources, results, mode="sum", per_sample_weights=weights)
    out = out.view(num_tokens, heads, v_dim)
    if sinks is not None:  # Not by a sigmoid, whose last bit depends on a number's place in the tensor.
        log_mass = _by_source(log_masses, step).logsumexp(0).view(num_tokens, heads)
        out /= (sinks.float() - log_mass).exp_().add_(1)[..., None]
    return out.to(q.dtype)


def _by_source(log_masses: list[Tensor], step: _GatherPlan) -> Tensor:
    """[n, T * heads]: the log of each row's denominator in each block that has it."""
    nothing = step.sources.new_full((1,), _NO_MASS, dtype=torch.float32)
    return torch.cat([*log_masses, nothing]).take(step.sources.T)


def _prepare(batch: AttentionBatch, layout: _Layout, num_tokens: int) -> _GatherPlan:
    seq_lens, device = batch.seq_lens.tolist(), batch.page_table.device
    pages = batch.page_table[:, : -(-max(seq_lens, default=0) // layout.page_size)][batch.slots].long()
    starts, key_size = batch.query_start.tolist(), layout.kv_heads * layout.dim
    until = batch.sees_until.numpy(force=True) if layout.both_ways and batch.sees_until is not None else None
    planner = BlockPlanner(starts, seq_lens, pages.numpy(force=True), layout.page_size, layout.window, key_size, until)
    plan = planner.invariant() if layout.invariant else planner.fastest()
    gathers = [_to_gather(block, layout, device, planner.last_seen(block)) for block in plan.own]
    gathers += [_to_gather(block, layout, device, None) for block in plan.prefixes]
    heads = np.arange(layout.heads).reshape(layout.kv_heads, -1).T.ravel()
    rows = [(block.tokens.reshape(-1, 1) * layout.heads + heads).ravel() for block in (*plan.own, *plan.prefixes)]
    query_rows = np.concatenate([np.empty(0, np.int64), *rows])
    sources = _sources(rows, num_tokens * layout.heads)
    sizes = list(map(len, rows))
    return _GatherPlan(
        gathers, torch.as_tensor(query_rows, device=device), sizes, torch.as_tensor(sources, device=device)
    )


def _sources(blocks: list[Ints], num_rows: int) -> Ints:
    """For each row, its place in each of the joined blocks that has it. Padding repeats a row, which counts once."""
    total = sum(map(len, blocks))
    sources = np.full((num_rows, 1), total)
    counts, start = np.zeros(num_rows, np.int64), 0
    for rows in blocks:
        columns = counts[rows]
        if columns.max() == sources.shape[1]:
            sources = np.pad(sources, ((0, 0), (0, 1)), constant_values=total)
        sources[rows, columns], counts[rows] = start + np.arange(len(rows)), columns + 1
        start += len(rows)
    return sources


def _to_gather(block: Block, layout: _Layout, device: torch.device, last_seen: Ints | None) -> _Gather:
    """Without `last_seen`, every token sees all the block's keys."""
    heads, kv_heads, _, _, window, invariant, _ = layout
    group = heads // kv_heads
    positions = block.positions.repeat(group, axis=1)[:, None, :, None]
    key_positions = block.key_positions[:, None, None, :]
    mask = None
    if last_seen is not None:
        hidden = key_positions > last_seen.repeat(group, axis=1)[:, None, :, None]
        if window is not None:
            hidden |= key_positions <= positions - window
        mask = torch.as_tensor(np.where(hidden, np.float32(-np.inf), np.float32(0)), device=device)
    rows = block.key_rows.ravel()
    consecutive = not invariant and bool((np.diff(rows) == 1).all())
    return _Gather(
        shape=(len(positions), positions.shape[2]),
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
    q = queries.view(count, height, kv_heads, -1).transpose(1, 2)
    k, v = _keys(gather, k_pool), _keys(gather, v_pool)
    bias = gather.mask
    if alibi_slopes is not None:
        slopes = alibi_slopes.float().view(kv_heads, -1)
        penalty = slopes.repeat(1, height // slopes.shape[1])[:, :, None] * (gather.key_positions - gather.positions)
        bias = penalty if bias is None else penalty.add_(bias)
    return q, k, v, bias


def _keys(gather: _Gather, pool: Tensor) -> Tensor:
    """The block's rows of a pool, [G, kv_heads, K, dim]."""
    rows = read_rows(pool, gather.key_rows).float()
    (num_rows, kv_heads, dim), (row, head, _), num_keys = rows.shape, rows.stride(), gather.num_keys
    rectangle = 0 if num_rows == num_keys else num_keys * row
    return rows.as_strided((gather.shape[0], kv_heads, num_keys, dim), (rectangle, head, row, 1))
