"""A batch-invariant matrix product.

An output is the sum, in order, of a fixed number of parts of the inner dimension, each accumulated from its start to
its end. That number depends on the weight's shape alone. With few rows each part has a program of its own, which
fills the GPU; with many, one program works through them all. Tile sizes do not change the order of any sum.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, dense_rows, gpu_of

PART_ALIGNMENT = 256  # A part's length is a multiple of every tile depth.
SUM_BLOCK = 512


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    spread: bool  # whether each part has its own program
    swap: bool = True
    prefetch: int = 0


@triton.jit
def _finish(total, bias, columns, width):
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < width, other=0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["height"])
def _product_kernel(
    x, weight, bias, out, height, width, depth, part_depth, x_stride, weight_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, EVEN: tl.constexpr,
    SWAP: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Sums PARTS parts, from the program's own on, into plane `program_id(1)` of `out`."""
    # Neighbouring programs share a strip of the weight, and bands of eight tiles keep their rows of x in cache.
    column_tiles = tl.cdiv(width, COLUMNS)
    band, in_band = tl.program_id(0) // (8 * column_tiles), tl.program_id(0) % (8 * column_tiles)
    band_height = tl.minimum(tl.cdiv(height, ROWS) - 8 * band, 8)
    rows = (8 * band + in_band % band_height) * ROWS + tl.arange(0, ROWS)
    columns = in_band // band_height * COLUMNS + tl.arange(0, COLUMNS)
    x_rows = x + rows.to(tl.int64)[:, None] * x_stride
    weight_rows = weight + tl.minimum(columns, width - 1).to(tl.int64)[:, None] * weight_stride
    if PREFETCH > 0:
        lines = tl.minimum(tl.program_id(1) * part_depth + 64 * tl.arange(0, PREFETCH), depth - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [weight_rows + lines[None, :]], tl.int32, is_pure=False, pack=1
        )
    await_inputs(OVERLAP)

    if SWAP:
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
    else:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in range(PARTS):
        start = (tl.program_id(1) + part) * part_depth
        partial_sum = tl.zeros_like(total)
        for step in range(tl.cdiv(tl.minimum(part_depth, depth - start), DEPTH)):
            inner = start + step * DEPTH + tl.arange(0, DEPTH)[None, :]
            if EVEN:
                a = tl.load(x_rows + inner, mask=rows[:, None] < height, other=0)
                b = tl.load(weight_rows + inner)
            else:
                a = tl.load(x_rows + inner, mask=(rows[:, None] < height) & (inner < depth), other=0)
                b = tl.load(weight_rows + inner, mask=inner < depth, other=0)
            if SWAP:
                partial_sum = tl.dot(b, tl.trans(a), partial_sum, input_precision="ieee")
            else:
                partial_sum = tl.dot(a, tl.trans(b), partial_sum, input_precision="ieee")
        total = partial_sum if PARTS == 1 else total + partial_sum
    if SWAP:
        total = tl.trans(total)
    targets = out + (tl.program_id(1) * height + rows).to(tl.int64)[:, None] * width + columns[None, :]
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(targets, _finish(total, bias, columns[None, :], width), mask=inside)


@triton.jit
def _sum_kernel(planes, bias, out, width, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(planes + (part * tl.num_programs(0) + row) * width + columns, mask=columns < width, other=0)
    tl.store(out + row * width + columns, _finish(total, bias, columns, width), mask=columns < width)


def count_parts(weight: Tensor, gpu: Gpu) -> int:
    width, depth = weight.shape
    parts = 1
    while parts < 8 and ceil_div(width, 64) * parts < gpu.multiprocessors * 0.7 and depth >= 4 * parts * PART_ALIGNMENT:
        parts *= 2
    return parts


def choose_tile(height: int, weight: Tensor, gpu: Gpu) -> Tile:
    if weight.element_size() > 2:
        return Tile(16 if height <= 16 else 64, 64, 32, 4, 3, spread=height <= 64)
    if height <= 16:
        tile = Tile(16, 64, 128, 4, 5, spread=True)
    elif height <= 64:
        tile = Tile(64, 64, 128, 4, 4, spread=True)
    else:
        tile = Tile(128, 128, 64, 8, 4, spread=height <= 256)
    stage_bytes = (tile.rows + tile.columns) * tile.depth * weight.element_size()
    return tile._replace(stages=min(tile.stages, gpu.shared_bytes // stage_bytes))


def tiled_product(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int, tile: Tile) -> Tensor:
    x = dense_rows(x)
    height, (width, depth) = len(x), weight.shape
    overlap = gpu_of(x.device).overlap
    spread = tile.spread and parts > 1
    out = x.new_empty(height, width)
    planes = x.new_empty(parts, height, width, dtype=torch.float32) if spread else out
    _product_kernel[ceil_div(height, tile.rows) * ceil_div(width, tile.columns), parts if spread else 1](
        x, weight, None if spread else bias, planes, height, width, depth,
        ceil_div(depth, parts * PART_ALIGNMENT) * PART_ALIGNMENT, x.stride(0), weight.stride(0),
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, PARTS=1 if spread else parts,
        EVEN=depth % tile.depth == 0, SWAP=tile.swap, PREFETCH=tile.prefetch,
        num_warps=tile.warps, num_stages=tile.stages, **overlap,
    )  # fmt: skip
    if spread:
        _sum_kernel[height, ceil_div(width, SUM_BLOCK)](
            planes, bias, out, width, PARTS=parts, BLOCK=SUM_BLOCK, **overlap
        )
    return out


def _invariant_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[1] != weight.shape[1] or x.dtype != weight.dtype:
        raise ValueError(f"x: expected {weight.shape[1]} columns of {weight.dtype}, got {x.shape[1]} of {x.dtype}")
    gpu = gpu_of(x.device)
    return tiled_product(x, weight, bias, count_parts(weight, gpu), choose_tile(len(x), weight, gpu))


def choose_product(weight: Tensor, bias: Tensor | None, invariant: bool) -> Callable[[Tensor], Tensor]:
    if invariant:
        return partial(_invariant_product, weight=dense_rows(weight), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)
