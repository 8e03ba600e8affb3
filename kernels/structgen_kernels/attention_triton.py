"""The Triton twin of attention.py: decoding, forced text and drafts, after what attention_wide_triton.py covers.

A sequence's query rows (its tokens times the heads of one KV group) are cut into tiles, and each program finds its
own tile from `query_start`, so the launch depends on shapes alone. Where the tiles turn out too few to fill the GPU,
the spare programs each take a share of the keys, and a second kernel merges their partial softmaxes.

In invariant mode the keys are always cut at the same positions and the segments merged in order, by the same
arithmetic whether one program works through them all or each has its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.attention_keys_triton import (
    LOG2_E,
    NO_SCORE,
    AttentionTile,
    Scoring,
    add_sink,
    attend_keys,
    head_blocks,
    load_dims,
    load_queries,
    merge_weights,
    normalise,
)
from structgen_kernels.attention_plan_triton import seq_block
from structgen_kernels.attention_wide_triton import choose_wide_tile, wide_attention
from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.layouts import AttentionBatch

MAX_SPLITS = tl.constexpr(32)
# Segment i starts at key SEGMENT_UNIT * i * (i + 3), so their number and size grow as the square root of the context.
SEGMENT_UNIT = 64


@triton.jit
def _count_segments(num_keys, SEGMENT: tl.constexpr):
    count = 1
    while SEGMENT * count * (count + 3) < num_keys:
        count += 1
    return count


@triton.jit
def _find_work(
    index, query_start, seq_lens, num_seqs, done_tokens, split_budget,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SEQS: tl.constexpr, SEGMENT: tl.constexpr,
):  # fmt: skip
    """The sequence, tile and split of a KV head's `index`-th program, and the number of splits.

    Tiles times splits stay within `split_budget`. A program without work gets a sequence past the last. Sequences
    with `done_tokens` new ones or more have no tiles.
    """
    seqs = tl.arange(0, SEQS)
    starts = tl.load(query_start + seqs, mask=seqs < num_seqs, other=0)
    ends = tl.load(query_start + seqs + 1, mask=seqs < num_seqs, other=0)
    lengths = tl.load(seq_lens + seqs, mask=seqs < num_seqs, other=0)
    tile_ends = tl.cumsum(tl.where(ends - starts < done_tokens, tl.cdiv((ends - starts) * GROUP, ROWS), 0), 0)
    split, num_splits = 0, 1
    if split_budget > 0:
        num_tiles, longest = tl.maximum(tl.max(tile_ends), 1), tl.max(tl.where(ends > starts, lengths, 0))
        if SEGMENT > 0:
            num_splits = _count_segments(longest, SEGMENT)
            num_splits = tl.where(num_tiles * num_splits <= split_budget, num_splits, 1)
        else:
            num_splits = tl.maximum(
                tl.minimum(tl.minimum(split_budget // num_tiles, tl.cdiv(longest, KEYS)), MAX_SPLITS), 1
            )
        index, split = index // num_splits, index % num_splits
    earlier = tile_ends <= index
    return tl.sum(earlier.to(tl.int32)), index - tl.max(tl.where(earlier, tile_ends, 0)), split, num_splits


@triton.jit(
    do_not_specialize=[
        "wide_splits",
        "num_tokens",
        "num_seqs",
        "done_tokens",
        "table_stride",
        "split_budget",
        "window",
    ],
    do_not_specialize_on_alignment=["covered", "query_start", "seq_lens", "slots", "page_table", "sees_until"],
)
def _attention_kernel(
    q, k_pool, v_pool, out, parts, part_stats, splits_used, covered, wide_parts, wide_masses, wide_splits,
    query_start, seq_lens, slots, page_table, slopes, scale, soft_cap, window, sinks, sees_until,
    num_tokens, num_seqs, done_tokens, split_budget, table_stride, q_token, q_head,
    k_page, k_row, k_head, v_page, v_row, v_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, V_BLOCK: tl.constexpr, LATENT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SEQS: tl.constexpr, SEGMENT: tl.constexpr,
    SETTLED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """If the batch's tensors are SETTLED, it finds its work while the kernel before it still runs."""
    await_inputs(OVERLAP and not SETTLED)
    KV_HEADS: tl.constexpr = HEADS // GROUP
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    v_dims = tl.arange(0, V_BLOCK)[None, :]
    owned_tokens = tl.load(query_start + num_seqs)
    seq, tile, split, num_splits = _find_work(
        index, query_start, seq_lens, num_seqs, done_tokens, split_budget, GROUP, ROWS, KEYS, SEQS, SEGMENT
    )
    has_work = seq < num_seqs
    first_token = tl.load(query_start + seq, mask=has_work, other=0)
    new_tokens = tl.load(query_start + seq + 1, mask=has_work, other=0) - first_token
    past = tl.load(seq_lens + seq, mask=has_work, other=0) - new_tokens
    pages = page_table + tl.load(slots + seq, mask=has_work, other=0).to(tl.int64) * table_stride
    await_inputs(OVERLAP and SETTLED)
    if tl.program_id(0) == 0:
        tl.store(splits_used, num_splits)

    for spare in range(owned_tokens * GROUP + index * ROWS, num_tokens * GROUP, tl.num_programs(0) // KV_HEADS * ROWS):
        padding = spare + tl.arange(0, ROWS)[:, None]
        padding_rows = (padding // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + padding % GROUP
        tl.store(out + padding_rows * V_DIM + v_dims, 0.0, mask=(padding < num_tokens * GROUP) & (v_dims < V_DIM))
    if not has_work:
        return

    rows = tile * ROWS + tl.arange(0, ROWS)
    live = rows < new_tokens * GROUP
    tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    positions = past + rows // GROUP
    if sees_until is None:
        limits = positions + 1
        key_end = past + tl.minimum((tile * ROWS + ROWS - 1) // GROUP + 1, new_tokens)
    else:
        limits = tl.load(sees_until + tokens, mask=live, other=0) + 1
        key_end = tl.max(limits)
    key_start = 0
    if window is not None:
        key_start = tl.maximum(past + tile * ROWS // GROUP - window + 1, 0) // KEYS * KEYS
    if covered is not None:
        num_covered = tl.load(covered + seq)
        key_start = tl.minimum(tl.maximum(key_start, num_covered), key_end)

    q_rows = q + tokens * q_token + heads.to(tl.int64) * q_head
    q_main = load_queries(q_rows, live, k_pool, 0, MAIN, DIM)
    q_tail = load_queries(q_rows, live, k_pool, MAIN, TAIL, DIM) if TAIL > 0 else None
    slope = tl.load(slopes + heads).to(tl.float32)[:, None] * LOG2_E if slopes is not None else None
    out_rows = tokens * HEADS + heads
    k_pool += kv_head.to(tl.int64) * k_head
    v_pool += kv_head.to(tl.int64) * v_head

    last_segment = split
    if SEGMENT > 0:
        last_segment = tl.where(num_splits == 1, _count_segments(key_end, SEGMENT) - 1, split)
    total = tl.zeros((ROWS, V_BLOCK), tl.float32)
    total_top = tl.full((ROWS,), NO_SCORE, tl.float32)
    total_mass = tl.zeros((ROWS,), tl.float32)
    for segment in range(split, last_segment + 1):
        if SEGMENT > 0:
            start = tl.maximum(SEGMENT * segment * (segment + 3), key_start)
            end = tl.minimum(SEGMENT * (segment + 1) * (segment + 4), key_end)
        else:
            share = tl.cdiv(key_end - key_start, num_splits * KEYS) * KEYS
            start = key_start + segment * share
            end = tl.minimum(start + share, key_end)
        acc = tl.zeros((ROWS, V_BLOCK), tl.float32)
        top = tl.full((ROWS,), NO_SCORE, tl.float32)
        mass = tl.zeros((ROWS,), tl.float32)
        if covered is not None:
            for part in range(tl.where((num_covered > 0) & (split == 0), wide_splits, 0)):
                wide_rows = part * num_tokens * HEADS + out_rows
                top, old, new = merge_weights(top, tl.load(wide_masses + wide_rows, mask=live, other=0))
                found = load_dims(wide_parts + wide_rows * V_DIM, live, 0, V_BLOCK, V_DIM).to(tl.float32)
                acc, mass = acc * old[:, None] + found * new[:, None], mass * old + new
        acc, top, mass = attend_keys(
            acc, top, mass, q_main, q_tail, positions, limits, start, end, pages, k_pool, v_pool,
            k_page, k_row, v_page, v_row, scale, soft_cap, slope, window,
            PAGE_SIZE, DIM, V_DIM, MAIN, TAIL, V_BLOCK, LATENT, KEYS,
        )  # fmt: skip
        if sinks is not None:
            wanted = segment == 0
            if covered is not None:
                wanted &= num_covered == 0  # Else it is in the wide parts.
            acc, top, mass = add_sink(acc, top, mass, sinks, heads, wanted)
        if SEGMENT > 0:
            total_top, old, new = merge_weights(total_top, top)
            total, total_mass = tl.fma(total, old[:, None], acc * new[:, None]), tl.fma(total_mass, old, mass * new)
        else:
            total, total_top, total_mass = acc, top, mass

    inside = live[:, None] & (v_dims < V_DIM)
    if num_splits == 1:
        tl.store(out + out_rows[:, None] * V_DIM + v_dims, normalise(total, total_mass[:, None]), mask=inside)
    else:
        part_rows = out_rows * num_splits + split
        tl.store(parts + part_rows[:, None] * V_DIM + v_dims, total, mask=inside)
        tl.store(part_stats + 2 * part_rows, total_top, mask=live)
        tl.store(part_stats + 2 * part_rows + 1, total_mass, mask=live)


@triton.jit(do_not_specialize=["num_seqs"], do_not_specialize_on_alignment=["query_start"])
def _merge_kernel(
    out, parts, part_stats, splits_used, query_start, num_seqs,
    V_DIM: tl.constexpr, V_BLOCK: tl.constexpr, IN_ORDER: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    num_splits = tl.load(splits_used)
    if (num_splits == 1) | (tl.program_id(0) >= tl.load(query_start + num_seqs)):
        return
    row = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    dims = tl.arange(0, V_BLOCK)
    parts += row * num_splits * V_DIM
    part_stats += 2 * row * num_splits
    if IN_ORDER:
        total = tl.zeros((V_BLOCK,), tl.float32)
        top, mass = tl.full((), NO_SCORE, tl.float32), tl.zeros((), tl.float32)
        for split in range(num_splits):
            top, old, new = merge_weights(top, tl.load(part_stats + 2 * split))
            total = tl.fma(total, old, tl.load(parts + split * V_DIM + dims, mask=dims < V_DIM, other=0) * new)
            mass = tl.fma(mass, old, tl.load(part_stats + 2 * split + 1) * new)
    else:
        splits = tl.arange(0, MAX_SPLITS)
        tops = tl.load(part_stats + 2 * splits, mask=splits < num_splits, other=NO_SCORE)
        masses = tl.load(part_stats + 2 * splits + 1, mask=splits < num_splits, other=0)
        inside = (splits[:, None] < num_splits) & (dims[None, :] < V_DIM)
        accs = tl.load(parts + splits[:, None] * V_DIM + dims[None, :], mask=inside, other=0)
        weights = tl.exp2(tops - tl.max(tops))
        total, mass = tl.sum(accs * weights[:, None], 0), tl.sum(masses * weights)
    tl.store(out + row * V_DIM + dims, normalise(total, mass), mask=dims < V_DIM)


def choose_tile(q: Tensor, v_pool: Tensor, gpu: Gpu, many_tokens: bool) -> AttentionTile:
    """Measured on an H200 for 16-bit heads of 128. Larger heads take what fits in shared memory."""
    dim, v_dim, element_size = q.shape[2], v_pool.shape[3], q.element_size()
    key_bytes = (power_of_two(dim) + power_of_two(v_dim)) * element_size
    if element_size > 2 or v_dim > 256:
        return AttentionTile(16, 32 if key_bytes <= 1024 else 16, 4, 2 if key_bytes * 64 <= gpu.shared_bytes else 1)
    if key_bytes > 512:
        return AttentionTile(16, 32, 4, 5 if gpu.is_hopper else 2)
    if v_pool.element_size() == 1 and gpu.is_hopper:
        return AttentionTile(16, 64, 4, 5, max_registers=128)
    if many_tokens and gpu.is_hopper and key_bytes > 256:
        return AttentionTile(16, 64, 4, 3)
    # The page look-up takes pipeline stages of its own. The cap on registers fits four programs on a multiprocessor.
    return AttentionTile(16, 32 if key_bytes > 256 else 64, 4, 5, max_registers=128 if gpu.is_hopper else None)


def choose_split_budget(fewest_tiles: int, kv_heads: int, gpu: Gpu, invariant: bool) -> int:
    """How many programs each KV head may spread over; 0 where the tokens alone fill the GPU, which saves the merge."""
    if 2 * fewest_tiles * kv_heads > gpu.multiprocessors:
        return 0
    return (8 if invariant else 2) * gpu.multiprocessors // kv_heads  # Segments differ in length, so allow more.


def paged_attention(
    q: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    batch: AttentionBatch,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    both_ways: bool = False,
    invariant: bool = False,
    reuse_plan: bool = False,
) -> Tensor:
    q = dense_rows(q)
    (num_tokens, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v_pool.shape
    out = q.new_empty(num_tokens, heads, v_dim)
    if num_tokens == 0:
        return out
    gpu, group, num_seqs, table = gpu_of(q.device), heads // kv_heads, len(batch.seq_lens), batch.page_table
    sees_until = batch.sees_until if both_ways else None
    scores = Scoring(alibi_slopes, float(scale), float(soft_cap) if soft_cap else None, window, sinks, sees_until)
    # A tile's shape affects its rounding, so invariant mode has only one.
    tile = choose_tile(q, v_pool, gpu, not invariant and num_tokens > 64)
    wide_tile = None if invariant or not num_seqs else choose_wide_tile(q, v_pool, gpu)
    most_tiles = min(num_tokens * ceil_div(group, tile.rows), num_tokens * group // tile.rows + max(num_seqs, 1))
    budget = choose_split_budget(ceil_div(num_tokens * group, tile.rows), kv_heads, gpu, invariant)
    head_start: tuple[Tensor | int | None, ...] = (None, None, None, 0)
    done_tokens = num_tokens + 1
    if wide_tile:
        wide = wide_attention(q, k_pool, v_pool, out, batch, wide_tile, scores, reuse_plan)
        head_start = (wide.covered, wide.parts, wide.log_masses, len(wide.parts))
        if len(wide.parts) == 1 and not budget:  # Long chunks' results are in `out` already.
            done_tokens = wide.long_tokens
            most_tiles = min(most_tiles, num_seqs * ceil_div((done_tokens - 1) * group, tile.rows))
    part_rows = max(budget * kv_heads * tile.rows, 1)
    parts, part_stats = (q.new_empty(part_rows, width, dtype=torch.float32) for width in (v_dim, 2))
    outputs, blocks = (out, parts, part_stats, q.new_empty(1, dtype=torch.int32)), head_blocks(dim, v_dim)
    latent = v_dim == blocks["MAIN"] and v_pool.data_ptr() == k_pool.data_ptr() and v_pool.stride() == k_pool.stride()
    _attention_kernel[(max(most_tiles, budget) * kv_heads,)](
        q, k_pool, v_pool, *outputs, *head_start, batch.query_start, batch.seq_lens, batch.slots, table, *scores,
        num_tokens, num_seqs, done_tokens, budget, table.stride(0),
        *q.stride()[:2], *k_pool.stride()[:3], *v_pool.stride()[:3],
        HEADS=heads, GROUP=group, PAGE_SIZE=page_size, LATENT=latent, SEQS=seq_block(batch),
        SEGMENT=SEGMENT_UNIT if invariant else 0, SETTLED=reuse_plan, **blocks, **tile.options, **gpu.overlap,
    )  # fmt: skip
    if budget:
        _merge_kernel[num_tokens, heads](
            *outputs, batch.query_start, num_seqs,
            V_DIM=v_dim, V_BLOCK=blocks["V_BLOCK"], IN_ORDER=invariant, **gpu.overlap,
        )  # fmt: skip
    return out
