"""The Triton twins of experts.py. Every sum has a fixed order, so a token's result is the same in any batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.experts import Routes
from structgen_kernels.launch_triton import Gpu, await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.linear_triton import STRIP, ProductTile

_PAIRS_AT_ONCE = 1024
_SUM_BLOCK = 512


@triton.jit
def _choose_kernel(
    logits, chosen, weights, stride, EXPERTS: tl.constexpr, COUNT: tl.constexpr, RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr, COUNT_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token, experts, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, COUNT_BLOCK)
    values = tl.load(logits + token * stride + experts, mask=experts < EXPERTS, other=float("-inf")).to(tl.float32)
    top = tl.max(values)
    mass = tl.sum(tl.exp(values - top))
    ids, odds = tl.zeros((COUNT_BLOCK,), tl.int32), tl.zeros((COUNT_BLOCK,), tl.float32)
    for rank in tl.static_range(COUNT):
        best = tl.max(values)
        expert = tl.min(tl.where(values == best, experts, EXPERTS - 1))  # A row of NaN still names an expert.
        ids, odds = tl.where(ranks == rank, expert, ids), tl.where(ranks == rank, tl.exp(best - top), odds)
        values = tl.where(experts == expert, float("-inf"), values)
    if RENORMALISE:
        mass = tl.sum(odds)
    tl.store(chosen + token * COUNT + ranks, ids, mask=ranks < COUNT)
    tl.store(weights + token * COUNT + ranks, odds / mass, mask=ranks < COUNT)


def choose_experts(logits: Tensor, count: int, *, renormalise: bool) -> tuple[Tensor, Tensor]:
    logits = dense_rows(logits)
    tokens, experts = logits.shape
    chosen, weights = (logits.new_empty(tokens, count, dtype=dtype) for dtype in (torch.int32, torch.float32))
    _choose_kernel[(tokens,)](
        logits, chosen, weights, logits.stride(0), EXPERTS=experts, COUNT=count, RENORMALISE=renormalise,
        BLOCK=power_of_two(experts), COUNT_BLOCK=power_of_two(count), num_warps=1, **gpu_of(logits.device).overlap,
    )  # fmt: skip
    return chosen, weights


@triton.jit(do_not_specialize=["num_pairs"])
def _group_kernel(chosen, order, counts, num_pairs, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """One expert lists its own pairs, behind those of the experts before it."""
    await_inputs(OVERLAP)
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_pairs, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + pairs, mask=pairs < num_pairs, other=expert) < expert).to(tl.int32)
    order += tl.sum(earlier)
    count = 0
    for first in range(0, num_pairs, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        own = (tl.load(chosen + pairs, mask=pairs < num_pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + count + tl.cumsum(own, 0) - 1, pairs, mask=own > 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


def group_pairs(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    order, counts = (chosen.new_empty(size, dtype=torch.int32) for size in (len(chosen), num_experts))
    _group_kernel[(num_experts,)](
        dense_rows(chosen), order, counts, len(chosen), BLOCK=_PAIRS_AT_ONCE, **gpu_of(chosen.device).overlap
    )
    return order, counts


@triton.jit
def _sum_kernel(outputs, weights, out, width, COUNT: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(COUNT):
        row = tl.load(outputs + (token * COUNT + rank) * width + columns, mask=columns < width, other=0)
        total += row.to(tl.float32) * tl.load(weights + token * COUNT + rank).to(tl.float32)
    tl.store(out + token * width + columns, total, mask=columns < width)


def sum_pairs(outputs: Tensor, weights: Tensor) -> Tensor:
    (tokens, count), width = weights.shape, outputs.shape[1]
    out = outputs.new_empty(tokens, width)
    _sum_kernel[tokens, ceil_div(width, _SUM_BLOCK)](
        outputs.contiguous(), weights.contiguous(), out, width,
        COUNT=count, BLOCK=_SUM_BLOCK, **gpu_of(out.device).overlap,
    )  # fmt: skip
    return out


@triton.jit
def find_pairs(tile, chosen, order, counts, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, which is EXPERTS or more for a spare tile; its pairs; and which of those it really has."""
    rows = tl.arange(0, ROWS)
    if order is None:
        expert, pairs, live = tl.load(chosen + tile), tile + rows, rows == 0
    else:
        experts = tl.arange(0, EXPERT_BLOCK)
        sizes = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
        tile_ends = tl.cumsum(tl.cdiv(sizes, ROWS), 0)
        earlier = tile_ends <= tile
        expert = tl.sum(earlier.to(tl.int32))
        ranks = (tile - tl.max(tl.where(earlier, tile_ends, 0))) * ROWS + rows
        live = ranks < tl.load(counts + expert, mask=expert < EXPERTS, other=0)
        pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + ranks, mask=live, other=0)
    return expert, pairs, live


def listed_pairs(routes: Routes) -> tuple[Tensor | None, ...]:
    """`chosen`, `order` and `counts` for `find_pairs`. A lone token's experts all differ, so they need no grouping."""
    return (routes.chosen.contiguous(), None, None) if len(routes.chosen) == 1 else (None, *routes.by_expert)


def count_tiles(routes: Routes, tile: ProductTile) -> int:
    """The most that any choice of experts needs."""
    return min(routes.chosen.numel(), routes.chosen.numel() // tile.rows + routes.num_experts)


@triton.jit
def _product_kernel(
    x, weight, x_scales, weight_scales, out, chosen, order, counts, x_stride,
    PAIRS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, WIDTH: tl.constexpr,
    INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Some pairs of one expert against a strip of its weight. Without `order`, each pair has a tile to itself."""
    await_inputs(OVERLAP)
    tile, strip = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS)
    expert, pairs, live = find_pairs(tile, chosen, order, counts, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    x_rows, weight_rows = (
        pairs.to(tl.int64) // PAIRS_A_ROW,
        expert.to(tl.int64) * WIDTH + tl.minimum(columns, WIDTH - 1),
    )

    total = tl.zeros((COLUMNS, ROWS), tl.float32)  # Transposed, as in linear_triton.py.
    for start in range(0, INNER, DEPTH):
        inner = start + tl.arange(0, DEPTH)[None, :]
        if INNER % DEPTH == 0:
            a = tl.load(x + x_rows[:, None] * x_stride + inner, mask=live[:, None], other=0.0)
            b = tl.load(weight + weight_rows[:, None] * INNER + inner)
        else:
            a = tl.load(x + x_rows[:, None] * x_stride + inner, mask=live[:, None] & (inner < INNER), other=0.0)
            b = tl.load(weight + weight_rows[:, None] * INNER + inner, mask=inner < INNER, other=0.0)
        total = tl.dot(b, tl.trans(a), total, input_precision="ieee")
    if x_scales is not None:
        total *= tl.load(weight_scales + weight_rows)[:, None]
        total *= tl.load(x_scales + x_rows, mask=live, other=0)[None, :]
    targets = out + pairs.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(targets, tl.trans(total), mask=live[:, None] & (columns[None, :] < WIDTH))


def choose_tile(pairs_an_expert: int, element_size: int, gpu: Gpu) -> ProductTile:
    """Measured on an H100."""
    if element_size > 2:
        return ProductTile(16, STRIP, 32, 4, 3, spread=False)
    if pairs_an_expert <= 8:
        tile = ProductTile(16, STRIP, 256 // element_size, 4, 4, spread=False)
    elif pairs_an_expert <= 64:
        tile = ProductTile(64, 128, 128 // element_size, 4, 4, spread=False)
    else:
        tile = ProductTile(128, 128, 128 // element_size, 8, 3, spread=False)
    return tile.fitted(element_size, gpu)


def routed_product(
    x: Tensor,  # [T, in], or a row for each pair
    weight: Tensor,  # [experts * out, in], contiguous
    routes: Routes,
    scales: tuple[Tensor, Tensor] | None = None,  # as in `tiled_product`
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each pair's row of x times its expert's rows of the weight, [pairs, out]."""
    x, gpu, experts, num_pairs = dense_rows(x), gpu_of(x.device), routes.num_experts, routes.chosen.numel()
    width = len(weight) // experts
    out = x.new_empty(num_pairs, width, dtype=dtype or x.dtype)
    tile = choose_tile(num_pairs // experts, weight.element_size(), gpu)
    _product_kernel[(count_tiles(routes, tile) * ceil_div(width, tile.columns),)](
        x, weight, *(scales or (None, None)), out, *listed_pairs(routes), x.stride(0),
        PAIRS_A_ROW=num_pairs // len(x), EXPERTS=experts, EXPERT_BLOCK=power_of_two(experts), WIDTH=width,
        INNER=weight.shape[1], ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
    )  # fmt: skip
    return out
