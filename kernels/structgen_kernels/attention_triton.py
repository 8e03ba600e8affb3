"""The Triton twin of attention.py: one kernel for prompt chunks, decoding and forced text.

A sequence's query rows (its tokens times the heads of one KV group) are cut into tiles, and each program finds its
own tile from `query_start`, so the launch depends on shapes alone. Where the tiles turn out too few to fill the GPU,
the spare programs each take a share of the keys, and a second kernel merges their partial softmaxes.

In invariant mode the keys are always cut at the same positions and the segments merged in order, by the same
arithmetic whether one program works through them all or each has its own.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.layouts import AttentionBatch

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # The running maximum before any key; finite, so that differences are never NaN.
MAX_SPLITS = tl.constexpr(32)
# Segment i starts at key SEGMENT_UNIT * i * (i + 3), so their number and size grow as the square root of the context.
SEGMENT_UNIT = 64


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    max_registers: int | None = None


@triton.jit
def _count_segments(num_keys, SEGMENT: tl.constexpr):
    count = 1
    while SEGMENT * count * (count + 3) < num_keys:
        count += 1
    return count


@triton.jit
def _find_work(
    index, query_start, seq_lens, num_seqs, split_budget,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SEQS: tl.constexpr, SEGMENT: tl.constexpr,
):  # fmt: skip
    """The sequence, tile and split of a KV head's `index`-th program, and the number of splits.

    Tiles times splits stay within `split_budget`. A program without work gets a sequence past the last.
    """
    seqs = tl.arange(0, SEQS)
    starts = tl.load(query_start + seqs, mask=seqs < num_seqs, other=0)
    ends = tl.load(query_start + seqs + 1, mask=seqs < num_seqs, other=0)
    lengths = tl.load(seq_lens + seqs, mask=seqs < num_seqs, other=0)
    tile_ends = tl.cumsum(tl.cdiv((ends - starts) * GROUP, ROWS), 0)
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


@triton.jit
def _load_dims(rows, live, START: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr):
    dims = START + tl.arange(0, BLOCK)[None, :]
    mask = live[:, None]
    if START + BLOCK > END:
        mask = mask & (dims < END)
    return tl.load(rows[:, None] + dims, mask=mask, other=0.0)


@triton.jit
def _merge_weights(top, other_top):
    new_top = tl.maximum(top, other_top)
    return new_top, tl.exp2(top - new_top), tl.exp2(other_top - new_top)


@triton.jit
def _normalise(acc, mass):
    return acc * tl.math.div_rn(1.0, tl.maximum(mass, 1e-30))


@triton.jit(
    do_not_specialize=["num_tokens", "num_seqs", "table_stride", "split_budget", "window"],
    do_not_specialize_on_alignment=["query_start", "seq_lens", "slots", "page_table"],
)
def _attention_kernel(
    q, k_pool, v_pool, out, parts, part_stats, splits_used, query_start, seq_lens, slots, page_table, slopes,
    scale, soft_cap, window, num_tokens, num_seqs, split_budget, table_stride, q_token, q_head,
    k_page, k_row, k_head, v_page, v_row, v_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, V_BLOCK: tl.constexpr, LATENT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SEQS: tl.constexpr, SEGMENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A head is MAIN + TAIL wide, both powers of two. LATENT: the values are the keys' MAIN part."""
    await_inputs(OVERLAP)
    index, kv_head = tl.program_id(0) // (HEADS // GROUP), tl.program_id(0) % (HEADS // GROUP)
    v_dims = tl.arange(0, V_BLOCK)[None, :]
    owned_tokens = tl.load(query_start + num_seqs)
    seq, tile, split, num_splits = _find_work(
        index, query_start, seq_lens, num_seqs, split_budget, GROUP, ROWS, KEYS, SEQS, SEGMENT
    )
    if tl.program_id(0) == 0:
        tl.store(splits_used, num_splits)

    spare = owned_tokens * GROUP + index * ROWS
    if spare < num_tokens * GROUP:
        padding = spare + tl.arange(0, ROWS)[:, None]
        padding_rows = (padding // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + padding % GROUP
        tl.store(out + padding_rows * V_DIM + v_dims, 0.0, mask=(padding < num_tokens * GROUP) & (v_dims < V_DIM))
    if seq >= num_seqs:
        return

    first_token = tl.load(query_start + seq)
    new_tokens = tl.load(query_start + seq + 1) - first_token
    past = tl.load(seq_lens + seq) - new_tokens
    pages = page_table + tl.load(slots + seq).to(tl.int64) * table_stride
    rows = tile * ROWS + tl.arange(0, ROWS)
    live = rows < new_tokens * GROUP
    tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    positions = past + rows // GROUP
    key_end = past + tl.minimum((tile * ROWS + ROWS - 1) // GROUP + 1, new_tokens)
    key_start = 0
    if window is not None:
        key_start = tl.maximum(past + tile * ROWS // GROUP - window + 1, 0) // KEYS * KEYS

    q_rows = q + tokens * q_token + heads.to(tl.int64) * q_head
    q_main = _load_dims(q_rows, live, 0, MAIN, DIM)
    if TAIL > 0:
        q_tail = _load_dims(q_rows, live, MAIN, TAIL, DIM)
    if slopes is not None:
        slope = tl.load(slopes + heads).to(tl.float32)[:, None] * LOG2_E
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
        for block in range(start, end, KEYS):
            keys = block + tl.arange(0, KEYS)
            present = keys < end
            page = tl.load(pages + keys // PAGE_SIZE, mask=present, other=0).to(tl.int64)
            offset = (keys % PAGE_SIZE).to(tl.int64)
            k_rows = k_pool + page * k_page + offset * k_row
            k = _load_dims(k_rows, present, 0, MAIN, DIM).to(q_main.dtype)
            scores = tl.dot(q_main, tl.trans(k), input_precision="ieee")
            if TAIL > 0:
                k_tail = _load_dims(k_rows, present, MAIN, TAIL, DIM).to(q_main.dtype)
                scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
            if soft_cap is None:
                scores *= scale * LOG2_E
            else:
                scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * LOG2_E)
            distance = positions[:, None] - keys[None, :]
            if slopes is not None:
                scores -= slope * distance.to(tl.float32)
            visible = distance >= 0
            if window is not None:
                visible &= distance < window
            scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, mass = new_top, mass * fade + tl.sum(weights, 1)
            if LATENT:
                v = k
            else:
                v = _load_dims(v_pool + page * v_page + offset * v_row, present, 0, V_BLOCK, V_DIM).to(q_main.dtype)
            acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        if SEGMENT > 0:
            total_top, old, new = _merge_weights(total_top, top)
            total, total_mass = tl.fma(total, old[:, None], acc * new[:, None]), tl.fma(total_mass, old, mass * new)
        else:
            total, total_top, total_mass = acc, top, mass

    out_rows = tokens * HEADS + heads
    inside = live[:, None] & (v_dims < V_DIM)
    if num_splits == 1:
        tl.store(out + out_rows[:, None] * V_DIM + v_dims, _normalise(total, total_mass[:, None]), mask=inside)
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
            top, old, new = _merge_weights(top, tl.load(part_stats + 2 * split))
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
    tl.store(out + row * V_DIM + dims, _normalise(total, mass), mask=dims < V_DIM)


def choose_tile(
    dim: int, v_dim: int, element_size: int, gpu: Gpu, mostly_prompt: bool, many_tokens: bool
) -> AttentionTile:
    """Measured on an H200 for 16-bit heads of 128. Larger heads take what fits in shared memory."""
    key_bytes = (power_of_two(dim) + power_of_two(v_dim)) * element_size
    if element_size > 2 or v_dim > 256:
        return AttentionTile(16, 32 if key_bytes <= 1024 else 16, 4, 2 if key_bytes * 64 <= gpu.shared_bytes else 1)
    if key_bytes > 512:
        return AttentionTile(32 if mostly_prompt else 16, 32, 4, 5 if gpu.is_hopper else 2)
    if mostly_prompt:
        return AttentionTile(64, 64, 4, 3 if gpu.is_hopper else 2)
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
    invariant: bool = False,
) -> Tensor:
    q = dense_rows(q)
    (num_tokens, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v_pool.shape
    out = q.new_empty(num_tokens, heads, v_dim)
    if num_tokens == 0:
        return out
    gpu, group, num_seqs, table = gpu_of(q.device), heads // kv_heads, len(batch.seq_lens), batch.page_table
    mostly_prompt = not invariant and num_tokens > max(256, 4 * num_seqs)  # A tile's shape affects its rounding.
    tile = choose_tile(dim, v_dim, q.element_size(), gpu, mostly_prompt, not invariant and num_tokens > 64)
    most_tiles = min(num_tokens * ceil_div(group, tile.rows), num_tokens * group // tile.rows + max(num_seqs, 1))
    budget = choose_split_budget(ceil_div(num_tokens * group, tile.rows), kv_heads, gpu, invariant)
    part_rows = max(budget * kv_heads * tile.rows, 1)
    parts, part_stats = (q.new_empty(part_rows, width, dtype=torch.float32) for width in (v_dim, 2))
    outputs = (out, parts, part_stats, q.new_empty(1, dtype=torch.int32))
    main, v_block = max(16, power_of_two(dim + 1) // 2), power_of_two(v_dim, 16)
    latent = v_dim == main and v_pool.data_ptr() == k_pool.data_ptr() and v_pool.stride() == k_pool.stride()
    _attention_kernel[(max(most_tiles, budget) * kv_heads,)](
        q, k_pool, v_pool, *outputs, batch.query_start, batch.seq_lens, batch.slots, table, alibi_slopes,
        float(scale), float(soft_cap) if soft_cap else None, window, num_tokens, num_seqs, budget, table.stride(0),
        *q.stride()[:2], *k_pool.stride()[:3], *v_pool.stride()[:3],
        HEADS=heads, GROUP=group, PAGE_SIZE=page_size, DIM=dim, V_DIM=v_dim,
        MAIN=main, TAIL=power_of_two(dim - main, 16) if dim > main else 0, V_BLOCK=v_block, LATENT=latent,
        ROWS=tile.rows, KEYS=tile.keys, SEQS=power_of_two(max(num_seqs, len(table)), 128),
        SEGMENT=SEGMENT_UNIT if invariant else 0, num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
        **({"maxnreg": tile.max_registers} if tile.max_registers else {}),
    )  # fmt: skip
    if budget:
        _merge_kernel[num_tokens, heads](
            *outputs, batch.query_start, num_seqs, V_DIM=v_dim, V_BLOCK=v_block, IN_ORDER=invariant, **gpu.overlap
        )
    return out
