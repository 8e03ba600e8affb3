"""Attention in tall tiles, for the keys that many queries read: a long prompt chunk's, and a shared prefix's.

It leaves each token's result over those keys, with the log of its softmax denominator. The kernel in
attention_triton.py goes on from there.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.attention_keys_triton import (
    LOG2_E,
    NO_SCORE,
    AttentionTile,
    attend_keys,
    head_blocks,
    load_queries,
    normalise,
)
from structgen_kernels.attention_plan_triton import WidePlan, plan_wide
from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, gpu_of, power_of_two
from structgen_kernels.layouts import AttentionBatch

MIN_TOKENS = 16  # A smaller step is spared the launch.
_MAX_SPLITS = 8
_SPARE_TILES = 2  # Each group's last tile is part empty. With more groups than this, programs take a second tile.
_FAR = tl.constexpr(2**30)


class WideResult(NamedTuple):
    covered: Tensor  # As in WidePlan.
    parts: Tensor  # [splits, T, heads, v_dim], each over a share of the covered keys
    log_masses: Tensor  # [splits, T, heads], in base 2
    long_tokens: int  # A sequence with so many new tokens has all its keys covered.


@triton.jit(
    do_not_specialize=["num_tokens", "num_splits", "table_stride", "window"],
    do_not_specialize_on_alignment=["page_table"],
)
def _wide_kernel(
    q, k_pool, v_pool, parts, log_masses, num_tiles, tile_slots, places, page_table, slopes,
    scale, soft_cap, window, num_tokens, num_splits, table_stride, q_token, q_head,
    K_PAGE: tl.constexpr, K_ROW: tl.constexpr, K_HEAD: tl.constexpr,
    V_PAGE: tl.constexpr, V_ROW: tl.constexpr, V_HEAD: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, V_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    KV_HEADS: tl.constexpr = HEADS // GROUP
    TOKENS: tl.constexpr = ROWS // GROUP
    rows = tl.arange(0, ROWS)
    for work in range(tl.program_id(0), tl.load(num_tiles) * num_splits * KV_HEADS, tl.num_programs(0)):
        kv_head, split, tile = work % KV_HEADS, work // KV_HEADS % num_splits, work // KV_HEADS // num_splits
        own = places + tile * 3 * TOKENS + rows // GROUP
        tokens = tl.load(own, mask=rows < TOKENS * GROUP, other=-1).to(tl.int64)
        live, heads = tokens >= 0, kv_head * GROUP + rows % GROUP
        positions, limits = tl.load(own + TOKENS, mask=live, other=0), tl.load(own + 2 * TOKENS, mask=live, other=0)
        pages = page_table + tl.load(tile_slots + tile).to(tl.int64) * table_stride

        key_start, key_end = 0, tl.max(limits)
        if window is not None:
            key_start = tl.maximum(tl.min(tl.where(live, positions, _FAR)) - window + 1, 0) // KEYS * KEYS
        share = tl.cdiv(tl.maximum(key_end - key_start, 0), num_splits * KEYS) * KEYS
        start = tl.multiple_of(key_start + split * share, KEYS)
        end = tl.minimum(start + share, key_end)

        q_rows = q + tokens * q_token + heads.to(tl.int64) * q_head
        q_main = load_queries(q_rows, live, k_pool, 0, MAIN, DIM)
        q_tail = load_queries(q_rows, live, k_pool, MAIN, TAIL, DIM) if TAIL > 0 else None
        slope = tl.load(slopes + heads).to(tl.float32)[:, None] * LOG2_E if slopes is not None else None
        keys, values = k_pool + tl.cast(kv_head, tl.int64) * K_HEAD, v_pool + tl.cast(kv_head, tl.int64) * V_HEAD
        acc = tl.zeros((ROWS, V_BLOCK), tl.float32)
        top = tl.full((ROWS,), NO_SCORE, tl.float32)
        mass = tl.zeros((ROWS,), tl.float32)
        if window is None:
            seen_by_all = tl.minimum(tl.min(tl.where(live, limits, _FAR)), end) // KEYS * KEYS
            acc, top, mass = attend_keys(
                acc, top, mass, q_main, q_tail, positions, None, start, seen_by_all, pages, keys, values,
                K_PAGE, K_ROW, V_PAGE, V_ROW, scale, soft_cap, slope, None,
                PAGE_SIZE, DIM, V_DIM, MAIN, TAIL, V_BLOCK, False, KEYS,
            )  # fmt: skip
            start = tl.multiple_of(tl.maximum(start, seen_by_all), KEYS)
        acc, top, mass = attend_keys(
            acc, top, mass, q_main, q_tail, positions, limits, start, end, pages, keys, values,
            K_PAGE, K_ROW, V_PAGE, V_ROW, scale, soft_cap, slope, window,
            PAGE_SIZE, DIM, V_DIM, MAIN, TAIL, V_BLOCK, False, KEYS,
        )  # fmt: skip

        out_rows, v_dims = (split * num_tokens + tokens) * HEADS + heads, tl.arange(0, V_BLOCK)[None, :]
        inside = live[:, None] & (v_dims < V_DIM)
        tl.store(parts + out_rows[:, None] * V_DIM + v_dims, normalise(acc, mass[:, None]), mask=inside)
        tl.store(log_masses + out_rows, top + tl.log2(tl.maximum(mass, 1e-30)), mask=live)


def choose_wide_tile(q: Tensor, v_pool: Tensor, gpu: Gpu) -> AttentionTile | None:
    """None where tall tiles would gain nothing, or not fit in shared memory. Measured on an H100."""
    (num_tokens, heads, dim), (_, _, kv_heads, v_dim) = q.shape, v_pool.shape
    widest = power_of_two(max(dim, v_dim))
    if num_tokens < MIN_TOKENS or q.element_size() > 2 or widest > 256:
        return None
    if not gpu.is_hopper:
        tile = AttentionTile(64, 64, 4, 2) if widest <= 128 else AttentionTile(32, 32, 4, 2)
    else:
        tile = AttentionTile(128, 128, 8, 3) if widest <= 128 else AttentionTile(128, 64, 8, 3)
    return tile if heads // kv_heads <= tile.rows // 2 else None


def wide_attention(
    q: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    out: Tensor,  # Stands for the parts where there is one split.
    batch: AttentionBatch,
    tile: AttentionTile,
    scores: tuple[Tensor | None, float, float | None, int | None],  # ALiBi's slopes, scale, soft cap and window
    reuse_plan: bool,
) -> WideResult:
    (num_tokens, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v_pool.shape
    gpu, table, tile_tokens = gpu_of(q.device), batch.page_table, tile.rows // (heads // kv_heads)
    key, long_tokens = (WidePlan, page_size, tile_tokens), max(2, tile_tokens // 2)
    plan = batch.memo.get(key) if reuse_plan else None
    if plan is None:
        plan = batch.memo[key] = plan_wide(batch, num_tokens, page_size, tile_tokens, long_tokens)
    full_tiles = ceil_div(num_tokens, tile_tokens)
    splits = max(1, min(_MAX_SPLITS, gpu.multiprocessors // (full_tiles * kv_heads)))
    parts = out[None] if splits == 1 else out.new_empty(splits, *out.shape)
    log_masses = out.new_empty(splits, num_tokens, heads, dtype=torch.float32)
    _wide_kernel[((full_tiles + _SPARE_TILES) * splits * kv_heads,)](
        q, k_pool, v_pool, parts, log_masses, plan.num_tiles, plan.slots, plan.places, table, *scores,
        num_tokens, splits, table.stride(0), *q.stride()[:2], *k_pool.stride()[:3], *v_pool.stride()[:3],
        HEADS=heads, GROUP=heads // kv_heads, PAGE_SIZE=page_size, **head_blocks(dim, v_dim), **tile.options,
        **gpu.overlap,
    )  # fmt: skip
    return WideResult(plan.covered, parts, log_masses, long_tokens)
