"""The Triton twins of sampling.py.

A first kernel, spread over rows and vocabulary, adjusts the logits and sums each block of tokens up in four numbers:
its top logit, its probability mass, and its best noisy score with that score's token. pick_triton.py then draws from
those summaries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels import layouts, sampling
from structgen_kernels.bitmask_triton import load_bits, unpack_bits
from structgen_kernels.launch_triton import await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.layouts import SamplerTables
from structgen_kernels.noise_triton import gumbel_noise, noise_key
from structgen_kernels.pick_triton import BLOCK, SUMMARY_PLANES, best_of, load_filters, pick_kernel, summary_planes

TILE = 512  # tokens to a program of one warp, which needs no barrier
LARGEST_LOGIT = tl.constexpr(sampling.LARGEST_LOGIT)
FREQUENCY, PRESENCE, REPETITION, HAS_BIAS = map(
    tl.constexpr, (layouts.FREQUENCY, layouts.PRESENCE, layouts.REPETITION, layouts.HAS_BIAS)
)


@triton.jit
def _adjusted_logits(logits, counts, bias, settings, octets, bits, width, adjust):
    """[octets, 8] float32. The pointers are those of one row. Wholly forbidden octets are not read."""
    tokens = octets[:, None] * 8 + tl.arange(0, 8)[None, :]
    inside = tokens < width
    needed = inside & (bits != 0)[:, None]
    frequency, presence = tl.load(settings + FREQUENCY), tl.load(settings + PRESENCE)
    repetition, has_bias = tl.load(settings + REPETITION), tl.load(settings + HAS_BIAS)
    penalised = adjust & ((frequency != 0) | (presence != 0) | (repetition != 1))
    values = tl.load(logits + tokens, mask=needed, other=0).to(tl.float32)
    seen = tl.load(counts + tokens, mask=inside & (tl.where(penalised, bits, 0) != 0)[:, None], other=0)
    if penalised:
        lowered = values - (frequency * seen.to(tl.float32) + presence)
        values = tl.where(seen > 0, tl.where(lowered < 0, lowered * repetition, lowered / repetition), values)
    if adjust & (has_bias != 0):
        values += tl.load(bias + tokens, mask=needed, other=0)
    return tl.where(inside & unpack_bits(bits, 8), values, float("-inf"))


@triton.jit(do_not_specialize_on_alignment=["slots", "mask_rows"])
def _adjust_kernel(
    out, logits, slots, mask_rows, settings, counts, bias, masks,
    width, num_words, logits_stride, settings_stride, counts_stride, bias_stride, mask_stride, word_stride,
    TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    octets = tl.program_id(1) * (TILE // 8) + tl.arange(0, TILE // 8)
    bits = load_bits(masks, tl.load(mask_rows + row), octets, num_words, mask_stride, word_stride, 8)
    values = _adjusted_logits(
        logits + row * logits_stride, counts + slot * counts_stride, bias + slot * bias_stride,
        settings + slot * settings_stride, octets, bits, width, True,
    )  # fmt: skip
    tokens = octets[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(out + row * width + tokens, values, mask=tokens < width)


@triton.jit(
    do_not_specialize=["adjust", "truncate"], do_not_specialize_on_alignment=["slots", "mask_rows", "positions"]
)
def _scan_kernel(
    summaries, kept_logits, seeds, positions, adjust, truncate, logits, slots, mask_rows, settings, counts, bias, masks,
    width, num_words, logits_stride, settings_stride, counts_stride, bias_stride, mask_stride, word_stride,
    TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    mask_row, position = tl.load(mask_rows + row), tl.load(positions + row)
    settings += slot * settings_stride
    sharpness, top_k, top_p, _, filtered = load_filters(settings, truncate)
    key = noise_key(tl.load(seeds + slot), position)
    octets = tl.program_id(1) * (TILE // 8) + tl.arange(0, TILE // 8)
    bits = load_bits(masks, mask_row, octets, num_words, mask_stride, word_stride, 8)
    num_blocks = tl.num_programs(1) * (TILE // BLOCK)
    blocks = tl.program_id(1) * (TILE // BLOCK) + tl.arange(0, TILE // BLOCK)
    tops, masses, scores, winners, _list = summary_planes(summaries, row, num_blocks)
    if tl.max(bits) == 0:
        tl.store(tops + blocks, float("-inf"))
        return

    values = _adjusted_logits(
        logits + row * logits_stride, counts + slot * counts_stride, bias + slot * bias_stride,
        settings, octets, bits, width, adjust != 0,
    )  # fmt: skip
    values = tl.reshape(values, (TILE // BLOCK, BLOCK))
    values = tl.where(values != values, float("inf"), tl.minimum(values, LARGEST_LOGIT))  # Now infinity marks NaN.
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    top = tl.max(values, 1)
    # Scores are relative to the block's top, so that a huge bias does not swallow the noise.
    gaps = (values - tl.where(top > float("-inf"), top, 0.0)[:, None]) * sharpness
    if filtered:
        tl.store(kept_logits + row * num_blocks * BLOCK + tokens, values)
        if top_p < 1:
            tl.store(masses + blocks, tl.sum(tl.exp(gaps), 1))
    if top_k != 1:
        gaps += gumbel_noise(key, tokens)
    score = tl.max(gaps, 1)
    tl.store(tops + blocks, top)
    tl.store(scores + blocks, score)
    tl.store(winners + blocks, best_of(gaps, score[:, None], tokens, 1))


def _row_arguments(logits: Tensor, tables: SamplerTables, slots: Tensor, mask_rows: Tensor) -> tuple[Tensor | int, ...]:
    sampling.check_table_width(logits, tables)
    logits, settings, counts, bias = map(dense_rows, (logits, tables.params, tables.counts, tables.bias))
    return (
        logits, slots.contiguous(), mask_rows.contiguous(), settings, counts, bias, tables.masks,
        logits.shape[1], tables.masks.shape[1],
        logits.stride(0), settings.stride(0), counts.stride(0), bias.stride(0), *tables.masks.stride(),
    )  # fmt: skip


def adjust_logits(logits: Tensor, tables: SamplerTables, slots: Tensor, mask_rows: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    _adjust_kernel[len(logits), ceil_div(logits.shape[1], TILE)](
        out, *_row_arguments(logits, tables, slots, mask_rows), TILE=TILE, num_warps=1
    )
    return out


def sample_tokens(
    logits: Tensor,
    tables: SamplerTables,
    slots: Tensor,
    mask_rows: Tensor,
    positions: Tensor,
    *,
    truncate: bool = True,
    adjusted: bool = False,
    token_ids: Tensor | None = None,
) -> Tensor:
    if token_ids is not None:
        raise ValueError("token_ids: only the CPU sampler takes a subset of the columns")
    rows, tiles = len(logits), ceil_div(logits.shape[1], TILE)
    num_blocks = tiles * TILE // BLOCK.value
    summaries = logits.new_empty(rows, SUMMARY_PLANES.value, num_blocks, dtype=torch.float32)
    kept_logits = summaries.new_empty(rows, tiles * TILE) if truncate else summaries
    drawn = logits.new_empty(rows, dtype=torch.int32)
    overlap, settings = gpu_of(logits.device).overlap, dense_rows(tables.params)
    shared = (summaries, kept_logits, tables.seeds.contiguous(), positions.contiguous())
    _scan_kernel[rows, tiles](
        *shared,
        int(not adjusted),
        int(truncate),
        *_row_arguments(logits, tables, slots, mask_rows),
        TILE=TILE,
        num_warps=1,
        **overlap,
    )
    pick_kernel[(rows,)](
        *shared, int(truncate), slots.contiguous(), settings, drawn, settings.stride(0), num_blocks,
        BLOCKS=power_of_two(num_blocks), num_warps=16, **overlap,
    )  # fmt: skip
    return drawn
