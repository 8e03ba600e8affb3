"""A batch-invariant matrix product.

An output is the sum, in order, of a fixed number of parts of the inner dimension, each accumulated from its start to
its end. That number depends on the weight's shape alone. With few rows each part has a program of its own, which
fills the GPU; with many, one program works through them all. Tile sizes do not change the order of any sum.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.layers_triton import activated

PART_ALIGNMENT = 256  # A part's length is a multiple of every tile depth.
STRIP = 64  # rows of the weight that one program streams
SUM_BLOCK = 512


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    spread: bool  # whether each part has its own program

    def fitted(self, element_size: int, gpu: Gpu) -> "ProductTile":
        """With no more stages than shared memory holds."""
        stage_bytes = (self.rows + self.columns) * self.depth * element_size
        return self._replace(stages=min(self.stages, gpu.shared_bytes // stage_bytes))


@triton.jit
def _finish(total, bias, columns, width):
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < width, other=0).to(tl.float32)
    return total


@triton.jit
def _rows_for(columns, width, GELU: tl.constexpr):
    """The weight's row for each column of a tile. Before an activation, the gate's rows and `up`'s alternate."""
    inside = tl.minimum(columns, width - 1)
    return inside if GELU is None else inside // 2 + inside % 2 * (width // 2)


@triton.jit
def _store_gated(out, rows, live, strip, total, width, GELU: tl.constexpr):
    """Write activation(gate) * up for a transposed tile whose columns went by `_rows_for`."""
    COLUMNS: tl.constexpr = total.shape[0] // 2
    gate, up = tl.trans(total).reshape(total.shape[1], COLUMNS, 2).split()
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    targets = out + rows.to(tl.int64)[:, None] * (width // 2) + columns
    tl.store(targets, activated(gate, GELU) * up, mask=live[:, None] & (columns < width // 2))


@triton.jit(do_not_specialize=["height"])
def _product_kernel(
    x, weight, x_scales, weight_scales, bias, out, height, width, depth, part_depth, x_stride, weight_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, EVEN: tl.constexpr,
    GELU: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Sums PARTS parts, from the program's own on, into plane `program_id(1)` of `out`."""
    await_inputs(OVERLAP)
    # Neighbouring programs share a strip of the weight, and bands of eight tiles keep their rows of x in cache.
    column_tiles = tl.cdiv(width, COLUMNS)
    band, in_band = tl.program_id(0) // (8 * column_tiles), tl.program_id(0) % (8 * column_tiles)
    band_height = tl.minimum(tl.cdiv(height, ROWS) - 8 * band, 8)
    rows = (8 * band + in_band % band_height) * ROWS + tl.arange(0, ROWS)
    columns = in_band // band_height * COLUMNS + tl.arange(0, COLUMNS)
    x_rows = x + rows.to(tl.int64)[:, None] * x_stride
    weight_rows = weight + _rows_for(columns, width, GELU).to(tl.int64)[:, None] * weight_stride

    # The tile is transposed, so that the weight takes the tensor cores' wide side and few rows waste little.
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for part in range(PARTS):
        start = (tl.program_id(1) + part) * part_depth
        partial_sum = tl.zeros_like(total)
        for step in range(tl.cdiv(tl.minimum(part_depth, depth - start), DEPTH)):
            inner = start + step * DEPTH + tl.arange(0, DEPTH)[None, :]
            if EVEN:
                a = tl.load(x_rows + inner, mask=rows[:, None] < height, other=0.0)
                b = tl.load(weight_rows + inner)
            else:
                a = tl.load(x_rows + inner, mask=(rows[:, None] < height) & (inner < depth), other=0.0)
                b = tl.load(weight_rows + inner, mask=inner < depth, other=0.0)
            partial_sum = tl.dot(b, tl.trans(a), partial_sum, input_precision="ieee")
        if x_scales is not None:
            partial_sum *= tl.load(weight_scales + columns, mask=columns < width, other=0)[:, None]
            partial_sum *= tl.load(x_scales + rows, mask=rows < height, other=0)[None, :]
        total = partial_sum if PARTS == 1 else total + partial_sum
    if GELU is None:
        targets = out + (tl.program_id(1) * height + rows).to(tl.int64)[:, None] * width + columns[None, :]
        inside = (rows[:, None] < height) & (columns[None, :] < width)
        tl.store(targets, _finish(tl.trans(total), bias, columns[None, :], width), mask=inside)
    else:
        _store_gated(out, rows, rows < height, in_band // band_height, total, width, GELU)


@triton.jit
def _sum_kernel(planes, bias, out, width, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(planes + (part * tl.num_programs(0) + row) * width + columns, mask=columns < width, other=0)
    tl.store(out + row * width + columns, _finish(total, bias, columns, width), mask=columns < width)


def count_parts(weight: Tensor, gpu: Gpu) -> int:
    """As many as give each multiprocessor at most one strip of the weight."""
    width, depth = weight.shape
    most = min(gpu.multiprocessors // ceil_div(width, STRIP), depth // (2 * PART_ALIGNMENT), 8)
    return power_of_two(max(most, 1) + 1) // 2


def choose_tile(height: int, weight: Tensor, gpu: Gpu) -> ProductTile:
    """Measured on an H200. A program that has a multiprocessor to itself needs a deeper pipeline."""
    rows = power_of_two(height, 16)
    if weight.element_size() > 2:
        return ProductTile(16 if rows == 16 else 64, STRIP, 32, 4, 3, spread=rows <= 64)
    if rows <= 128 and len(weight) <= STRIP * gpu.multiprocessors:
        tile = ProductTile(rows, STRIP, 128, 4, 6, spread=True)
    elif rows <= 64:
        tile = ProductTile(rows, STRIP if rows < 64 else 2 * STRIP, 128, 4, 4, spread=True)
    else:
        tile = ProductTile(128, 128, 64, 8, 5, spread=rows <= 256)
    return tile._replace(depth=tile.depth * 2 // weight.element_size()).fitted(weight.element_size(), gpu)


def tiled_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parts: int,
    tile: ProductTile,
    scales: tuple[Tensor, Tensor] | None = None,  # for 8-bit floats: of the rows of x, and of those of the weight
    dtype: torch.dtype | None = None,  # of the result, if not x's
    gelu: bool | None = None,  # With one part and no bias or scales, the result can go through this gate, or SiLU's.
) -> Tensor:
    x, dtype = dense_rows(x), dtype or x.dtype
    height, (width, depth) = len(x), weight.shape
    overlap = gpu_of(x.device).overlap
    spread = tile.spread and parts > 1
    shape = (parts, height, width) if spread else (height, width if gelu is None else width // 2)
    planes = x.new_empty(shape, dtype=torch.float32 if spread else dtype)
    _product_kernel[ceil_div(height, tile.rows) * ceil_div(width, tile.columns), parts if spread else 1](
        x, weight, *(scales or (None, None)), None if spread else bias, planes, height, width, depth,
        ceil_div(depth, parts * PART_ALIGNMENT) * PART_ALIGNMENT, x.stride(0), weight.stride(0),
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, PARTS=1 if spread else parts,
        EVEN=depth % tile.depth == 0, GELU=gelu,
        num_warps=tile.warps, num_stages=tile.stages, **overlap,
        # A part is scaled and then added. Fusing the two would round unlike parts that have programs of their own.
        enable_fp_fusion=scales is None,
    )  # fmt: skip
    return sum_planes(planes, bias, dtype) if spread else planes


def sum_planes(planes: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The sum, in order, of contiguous [parts, height, width], and then the bias."""
    parts, height, width = planes.shape
    out = planes.new_empty(height, width, dtype=dtype)
    _sum_kernel[height, ceil_div(width, SUM_BLOCK)](
        planes, bias, out, width, PARTS=parts, BLOCK=SUM_BLOCK, **gpu_of(planes.device).overlap
    )
    return out
