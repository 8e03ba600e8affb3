"""Attention in tall tiles, for the keys that many queries read: a long prompt chunk's, and a shared prefix's.

It leaves each token's result over those keys, with the log of its softmax denominator, any sink included. The
kernel in attention_triton.py goes on from there.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from structgen_kernels.attention_gather_triton import gather_keys
from structgen_kernels.attention_keys_triton import (
    LOG2_E,
    NO_SCORE,
    AttentionTile,
    Scoring,
    add_sink,
    attend_keys,
    head_blocks,
    load_queries,
    normalise,
)
from structgen_kernels.attention_plan_triton import GATHER_BLOCK, PlanTerms, plan_wide
from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, gpu_of, power_of_two
from structgen_kernels.layouts import AttentionBatch

MIN_TOKENS = 16  # A smaller step is spared the launch.
GATHER_CAPACITY = 32_768  # In keys. Those beyond it are read from their pages.
_MIN_GATHER_TOKENS = 1024
_MAX_SPLITS = 8
_MIN_SPLIT_WORK = 65_536  # Tokens times keys. A chunk with less is done sooner than its splits would be merged.
_SPARE_TILES = 2  # Each group's last tile is part empty. With more groups than this, programs take a second tile.
_FAR = tl.constexpr(2**30)


class WideResult(NamedTuple):
    covered: Tensor  # As in WidePlan.
    parts: Tensor  # [splits, T, heads, v_dim], each over a share of the covered keys
    log_masses: Tensor  # [splits, T, heads], in base 2
    long_tokens: int  # With one split, a sequence that has so many new tokens is finished.


@triton.jit(
    do_not_specialize=["num_tokens", "num_splits", "table_stride", "window"],
    do_not_specialize_on_alignment=["page_table", "sees_until"],
)
def _wide_kernel(
    gathered, q, k_pool, v_pool, parts, log_masses, num_tiles, tiles, places, page_table,
    slopes, scale, soft_cap, window, sinks, sees_until, num_tokens, num_splits, table_stride, q_token, q_head,
    K_PAGE: tl.constexpr, K_ROW: tl.constexpr, K_HEAD: tl.constexpr,
    V_PAGE: tl.constexpr, V_ROW: tl.constexpr, V_HEAD: tl.constexpr, CAPACITY: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, V_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Takes the tiles whose keys were gathered, or without `gathered` all the others."""
    await_inputs(OVERLAP)
    KV_HEADS: tl.constexpr = HEADS // GROUP
    TOKENS: tl.constexpr = ROWS // GROUP
    rows = tl.arange(0, ROWS)
    for work in range(tl.program_id(0), tl.load(num_tiles) * num_splits * KV_HEADS, tl.num_programs(0)):
        kv_head, split, tile = work % KV_HEADS, work // KV_HEADS % num_splits, work // KV_HEADS // num_splits
        first_row = tl.load(tiles + 2 * tile + 1)
        if (first_row < 0) == (gathered is None):
            own = places + tile * 3 * TOKENS + rows // GROUP
            tokens = tl.load(own, mask=rows < TOKENS * GROUP, other=-1)
            live, heads = tokens >= 0, kv_head * GROUP + rows % GROUP
            positions = tl.load(own + TOKENS, mask=live, other=0)
            limits = tl.load(own + 2 * TOKENS, mask=live, other=0)
            if sees_until is not None:  # A token that reads only a shared prefix here keeps its limit.
                limits = tl.where(limits > positions, tl.load(sees_until + tokens, mask=live, other=0) + 1, limits)
            key_start, key_end = 0, tl.max(limits)
            if window is not None:
                key_start = tl.maximum(tl.min(tl.where(live, positions, _FAR)) - window + 1, 0) // KEYS * KEYS
            share = tl.cdiv(tl.maximum(key_end - key_start, 0), num_splits * KEYS) * KEYS
            start = tl.multiple_of(key_start + split * share, KEYS)
            end = tl.minimum(start + share, key_end)

            if gathered is None:
                pages = page_table + tl.load(tiles + 2 * tile).to(tl.int64) * table_stride
                keys, k_page = k_pool + tl.cast(kv_head, tl.int64) * K_HEAD, K_PAGE
                values, v_page = v_pool + tl.cast(kv_head, tl.int64) * V_HEAD, V_PAGE
            else:
                pages: tl.constexpr = None  # type: ignore[no-redef]
                keys, k_page = gathered, 2 * kv_head * CAPACITY + first_row
                values, v_page = gathered, k_page + CAPACITY
            q_rows = q + tokens.to(tl.int64) * q_token + heads.to(tl.int64) * q_head
            q_main = load_queries(q_rows, live, k_pool, 0, MAIN, DIM)
            q_tail = load_queries(q_rows, live, k_pool, MAIN, TAIL, DIM) if TAIL > 0 else None
            slope = tl.load(slopes + heads).to(tl.float32)[:, None] * LOG2_E if slopes is not None else None
            acc = tl.zeros((ROWS, V_BLOCK), tl.float32)
            top = tl.full((ROWS,), NO_SCORE, tl.float32)
            mass = tl.zeros((ROWS,), tl.float32)
            if window is None:
                seen_by_all = tl.minimum(tl.min(tl.where(live, limits, _FAR)), end) // KEYS * KEYS
                acc, top, mass = attend_keys(
                    acc, top, mass, q_main, q_tail, positions, None, start, seen_by_all, pages, keys, values,
                    k_page, K_ROW, v_page, V_ROW, scale, soft_cap, slope, None,
                    PAGE_SIZE, DIM, V_DIM, MAIN, TAIL, V_BLOCK, False, KEYS,
                )  # fmt: skip
                start = tl.multiple_of(tl.maximum(start, seen_by_all), KEYS)
            acc, top, mass = attend_keys(
                acc, top, mass, q_main, q_tail, positions, limits, start, end, pages, keys, values,
                k_page, K_ROW, v_page, V_ROW, scale, soft_cap, slope, window,
                PAGE_SIZE, DIM, V_DIM, MAIN, TAIL, V_BLOCK, False, KEYS,
            )  # fmt: skip
            if sinks is not None:
                acc, top, mass = add_sink(acc, top, mass, sinks, heads, split == 0)

            out_rows = (split * num_tokens + tokens).to(tl.int64) * HEADS + heads
            v_dims = tl.arange(0, V_BLOCK)[None, :]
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
    elif widest > 128:
        tile = AttentionTile(128, 64, 8, 3)
    else:  # Two programs on a multiprocessor overlap one's softmax with the other's products.
        tile = AttentionTile(128, 64, 4, 3) if v_pool.element_size() == 1 else AttentionTile(128, 64, 8, 3, 128)
    return tile if heads // kv_heads <= tile.rows // 2 else None


def choose_gathered_tile(q: Tensor, v_pool: Tensor, window: int | None, gpu: Gpu) -> AttentionTile | None:
    """None where gathering the keys would not pay. It has the rows of the wide tile, whose plan it shares."""
    dim = q.shape[2]
    if (
        gpu.is_hopper
        and len(q) >= _MIN_GATHER_TOKENS
        and window is None
        and dim == v_pool.shape[3]
        and dim in (64, 128)
    ):
        return AttentionTile(128, GATHER_BLOCK.value, 4, 2)
    return None


def wide_attention(
    q: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    out: Tensor,  # Stands for the parts where there is one split.
    batch: AttentionBatch,
    tile: AttentionTile,
    scores: Scoring,
    reuse_plan: bool,
) -> WideResult:
    (num_tokens, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v_pool.shape
    gpu, table, tile_tokens = gpu_of(q.device), batch.page_table, tile.rows // (heads // kv_heads)
    full_tiles = ceil_div(num_tokens, tile_tokens)
    splits = max(1, min(_MAX_SPLITS, 2 * gpu.multiprocessors // (full_tiles * kv_heads)))
    gathered_tile = choose_gathered_tile(q, v_pool, scores.window, gpu)
    capacity = GATHER_CAPACITY if gathered_tile else 0
    terms = PlanTerms(tile_tokens, max(2, tile_tokens // 2), _MIN_SPLIT_WORK if splits > 1 else 0, capacity)
    plan = batch.memo.get((terms, page_size)) if reuse_plan else None
    if plan is None:
        plan = batch.memo[terms, page_size] = plan_wide(batch, num_tokens, page_size, terms)
    parts = out[None] if splits == 1 else out.new_empty(splits, *out.shape)
    log_masses = out.new_empty(splits, num_tokens, heads, dtype=torch.float32)

    def launch(gathered: TensorDescriptor | None, tile: AttentionTile, num_programs: int) -> None:
        _wide_kernel[(num_programs,)](
            gathered, q, k_pool, v_pool, parts, log_masses, plan.num_tiles, plan.tiles, plan.places, table, *scores,
            num_tokens, splits, table.stride(0), *q.stride()[:2], *k_pool.stride()[:3], *v_pool.stride()[:3],
            CAPACITY=GATHER_CAPACITY, HEADS=heads, GROUP=heads // kv_heads, PAGE_SIZE=page_size,
            **head_blocks(dim, v_dim), **tile.options, **gpu.overlap,
        )  # fmt: skip

    num_programs = (full_tiles + _SPARE_TILES) * splits * kv_heads
    if gathered_tile:
        dtype = torch.float16 if k_pool.element_size() == 1 else q.dtype  # As in `load_queries`.
        keys = gather_keys(k_pool, v_pool, batch, plan, capacity, dtype).view(-1, dim)
        launch(TensorDescriptor.from_tensor(keys, [gathered_tile.keys, dim]), gathered_tile, num_programs)
        num_programs = min(num_programs, 2 * gpu.multiprocessors)  # Mostly nothing is left.
    launch(None, tile, num_programs)
    return WideResult(plan.covered, parts, log_masses, terms.long_tokens)
