# mypy: allow-untyped-defs
"""The Triton twin of grouped.py, and the same product for experts. A tile of the weight is widened in registers.

The order of each sum depends on the weight's shape alone, as in linear_triton.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.experts import Routes
from structgen_kernels.experts_triton import count_tiles, find_pairs, listed_pairs
from structgen_kernels.grouped import GroupedWeight
from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.linear_triton import STRIP, ProductTile, sum_planes

MANY_ROWS = 128  # With more, the whole weight is widened once for cuBLAS, and not again for each tile of rows.
_PROGRAMS_A_MULTIPROCESSOR = 4  # Widening keeps a program busy, so several are needed to keep memory busy too.
_LEAST_PART, _MOST_PARTS = 512, 8


@triton.jit
def _whole_to_float(codes):
    """A small whole number is the last bits of a float, which spares the slow conversion."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _widen_tile(
    codes, scales, zeros, rows, start,
    KIND: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[COLUMNS, DEPTH] float32: these rows of the weight, from input `start` on."""
    if KIND == "int8":
        tile = tl.load(codes + rows[:, None] * INNER + start + tl.arange(0, DEPTH)[None, :])
    else:
        first = tl.multiple_of(start // 2, DEPTH // 2)
        pairs = tl.load(codes + rows[:, None] * (INNER // 2) + first + tl.arange(0, DEPTH // 2)[None, :])
        tile = tl.interleave(pairs & 15, pairs >> 4)
    GROUPS: tl.constexpr = max(DEPTH // GROUP, 1)
    places = rows[:, None] * (INNER // GROUP) + start // GROUP
    places += tl.arange(0, GROUPS)[None, :]
    tile, scale = tl.reshape(tile, (COLUMNS, GROUPS, DEPTH // GROUPS)), tl.load(scales + places)[:, :, None]
    if KIND == "fp4":
        # Its bits, put in a float16's places, stand for the number divided by 2^14.
        bits = tile.to(tl.uint16)
        numbers = (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.float16, bitcast=True).to(tl.float32)
        numbers *= (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 16384.0
    else:
        scale, zero = scale.to(tl.float32), tl.load(zeros + places)[:, :, None]
        if zero.dtype.is_floating():
            numbers = _whole_to_float(tile) * scale - zero.to(tl.float32)
        else:
            numbers = (_whole_to_float(tile) - _whole_to_float(zero)) * scale
    return tl.reshape(numbers, (COLUMNS, DEPTH))


@triton.jit
def _multiply(
    x, x_scales, x_rows, x_stride, live, codes, scales, zeros, rows, first_step, end_step,
    KIND: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[ROWS, COLUMNS] float32: the live rows of x times these rows of the weight, over some steps of DEPTH inputs."""
    total = tl.zeros((COLUMNS, ROWS), tl.float32)  # Transposed, as in linear_triton.py.
    for step in range(first_step, end_step):
        start = step * DEPTH
        inner = start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + x_rows[:, None] * x_stride + inner, mask=live[:, None], other=0.0)
        if KIND == "fp8":
            scale = tl.load(scales + rows * (INNER // GROUP) + start // GROUP).to(tl.float32)
            total += tl.dot(tl.load(codes + rows[:, None] * INNER + inner), tl.trans(a)) * scale[:, None]
        else:
            b = _widen_tile(codes, scales, zeros, rows, start, KIND, INNER, GROUP, COLUMNS, DEPTH)
            total = tl.dot(b.to(a.dtype), tl.trans(a), total, input_precision="ieee")
    if x_scales is not None:
        total *= tl.load(x_scales + x_rows, mask=live, other=0)[None, :]
    return tl.trans(total)


@triton.jit(do_not_specialize=["height"])
def _product_kernel(
    x, x_scales, codes, scales, zeros, bias, out, height, x_stride,
    KIND: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
    PART_STEPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Part `program_id(1)` of the inputs, into that plane of `out`."""
    await_inputs(OVERLAP)
    row_tiles, part = tl.cdiv(height, ROWS), tl.program_id(1)
    rows = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.program_id(0) // row_tiles * COLUMNS + tl.arange(0, COLUMNS)
    inside = tl.minimum(columns, WIDTH - 1)
    total = _multiply(
        x, x_scales, rows, x_stride, rows < height, codes, scales, zeros, inside.to(tl.int64),
        part * PART_STEPS, tl.minimum((part + 1) * PART_STEPS, INNER // DEPTH),
        KIND, INNER, GROUP, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + inside).to(tl.float32)[None, :]
    targets = out + (part * height + rows)[:, None] * WIDTH + columns[None, :]
    tl.store(targets, total, mask=(rows[:, None] < height) & (columns[None, :] < WIDTH))


@triton.jit
def _routed_kernel(
    x, x_scales, codes, scales, zeros, out, chosen, order, counts, x_stride,
    KIND: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    tile, strip = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS)
    expert, pairs, live = find_pairs(tile, chosen, order, counts, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    pairs, columns = pairs.to(tl.int64), strip * COLUMNS + tl.arange(0, COLUMNS)
    total = _multiply(
        x, x_scales, pairs // PAIRS_A_ROW, x_stride, live, codes, scales, zeros,
        expert.to(tl.int64) * WIDTH + tl.minimum(columns, WIDTH - 1), 0, INNER // DEPTH,
        KIND, INNER, GROUP, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    tl.store(out + pairs[:, None] * WIDTH + columns[None, :], total, mask=live[:, None] & (columns[None, :] < WIDTH))


@triton.jit
def _widen_kernel(
    codes, scales, zeros, out, KIND: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    rows, start = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64), tl.program_id(0) * DEPTH
    tile = _widen_tile(codes, scales, zeros, tl.minimum(rows, WIDTH - 1), start, KIND, INNER, GROUP, COLUMNS, DEPTH)
    tl.store(out + rows[:, None] * INNER + start + tl.arange(0, DEPTH)[None, :], tile, mask=rows[:, None] < WIDTH)


def grouped_product(
    x: Tensor,
    weight: GroupedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    x_scales: Tensor | None = None,
    *,
    invariant: bool = False,
) -> Tensor:
    x, gpu, height, (width, inner) = dense_rows(x), gpu_of(x.device), len(x), weight.shape
    many = height > MANY_ROWS and not invariant
    if many and weight.kind != "fp8":
        return F.linear(x, _widen(weight, dtype), bias)
    parts, tile = 1 if many else count_parts(weight, gpu), choose_tile(height, x.element_size(), weight, gpu)
    planes = x.new_empty(parts, height, width, dtype=torch.float32 if parts > 1 else dtype)
    _product_kernel[ceil_div(height, tile.rows) * ceil_div(width, tile.columns), parts](
        x, x_scales, *weight[1:], None if parts > 1 else bias, planes, height, x.stride(0), **_layout(weight, width),
        PART_STEPS=ceil_div(inner // weight.depth, parts), **_launch(tile, gpu),
    )  # fmt: skip
    return sum_planes(planes, bias, dtype) if parts > 1 else planes[0]


def routed_product(
    x: Tensor,  # [T, in], or a row for each pair
    weight: GroupedWeight,  # [experts * out, in]
    routes: Routes,
    dtype: torch.dtype,
    x_scales: Tensor | None = None,
) -> Tensor:
    """Each pair's row of x times its expert's rows of the weight, [pairs, out]."""
    x, gpu, experts, num_pairs = dense_rows(x), gpu_of(x.device), routes.num_experts, routes.chosen.numel()
    width = weight.shape[0] // experts
    out = x.new_empty(num_pairs, width, dtype=dtype)
    # Twice the mean, since experts are not chosen evenly and each further tile widens the weight again.
    tile = choose_tile(2 * num_pairs // experts, x.element_size(), weight, gpu)
    _routed_kernel[(count_tiles(routes, tile) * ceil_div(width, tile.columns),)](
        x, x_scales, *weight[1:], out, *listed_pairs(routes), x.stride(0), **_layout(weight, width),
        PAIRS_A_ROW=num_pairs // len(x), EXPERTS=experts, EXPERT_BLOCK=power_of_two(experts), **_launch(tile, gpu),
    )  # fmt: skip
    return out


def count_parts(weight: GroupedWeight, gpu: Gpu) -> int:
    """Into how many parts the inputs are cut, each for programs of its own."""
    width, inner = weight.shape
    wanted = _PROGRAMS_A_MULTIPROCESSOR * gpu.multiprocessors // ceil_div(width, STRIP)
    return power_of_two(max(min(wanted, inner // _LEAST_PART, _MOST_PARTS), 1) + 1) // 2


def choose_tile(height: int, element_size: int, weight: GroupedWeight, gpu: Gpu) -> ProductTile:
    """Measured on an H200, by `benchmarks/kernels/quantized.py --tiles`."""
    rows = min(power_of_two(height, 16), 16 if element_size > 2 else 128)
    widens_early = weight.kind == "fp4" or (weight.kind == "int4" and weight.group >= 128)
    columns, warps = (2 * STRIP, 8) if rows >= (64 if widens_early else 128) else (STRIP, 4)
    tile = ProductTile(rows, columns, weight.depth, warps, 3, spread=True).fitted(element_size, gpu)
    return tile._replace(stages=max(tile.stages, 1))


def _widen(weight: GroupedWeight, dtype: torch.dtype) -> Tensor:
    out, (width, inner) = weight.codes.new_empty(weight.shape, dtype=dtype), weight.shape
    _widen_kernel[inner // weight.depth, ceil_div(width, STRIP)](
        *weight[1:], out, **_layout(weight, width), COLUMNS=STRIP, **gpu_of(out.device).overlap
    )
    return out


def _layout(weight: GroupedWeight, width: int) -> dict[str, Any]:
    return {"KIND": weight.kind, "WIDTH": width, "INNER": weight.shape[1], "GROUP": weight.group, "DEPTH": weight.depth}


def _launch(tile: ProductTile, gpu: Gpu) -> dict[str, Any]:
    return {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    } | gpu.overlap
