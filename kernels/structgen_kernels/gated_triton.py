# mypy: allow-untyped-defs
"""An MLP's first product with its activation in one launch, so that the gate and `up` never go through memory.

For Hopper. With many rows the products take about as long as cuBLAS's, and the activation comes free.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from structgen_kernels.launch_triton import Gpu, ceil_div, gpu_of
from structgen_kernels.layers_triton import activated
from structgen_kernels.linear_gpu import FEW_ROWS
from structgen_kernels.linear_triton import choose_tile, count_parts, tiled_product

_SIDE = 128  # Of a tile of the result.
_BAND = 16  # Tiles of rows that stay in the cache while the weight passes.
_DEPTH_BYTES = 128
_MANY_ROWS = 2048
_LEAST_USE = 0.93  # Of the multiprocessors' turns. With fewer rows and less use than these, cuBLAS's tiles fit better.


@triton.jit(do_not_specialize=["height"])
def _gated_kernel(
    x, weight, out, x_scales, weight_scales, height,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
    GELU: tl.constexpr,
):  # fmt: skip
    """A program takes tiles by turns, and fetches the next one's operands while it finishes the last."""
    row_tiles = tl.cdiv(height, SIDE)
    for tile in tl.range(tl.program_id(0), row_tiles * (WIDTH // SIDE), tl.num_programs(0), flatten=True):
        band, in_band = tile // (BAND * WIDTH // SIDE), tile % (BAND * WIDTH // SIDE)
        band_height = tl.minimum(row_tiles - band * BAND, BAND)
        row, column = (band * BAND + in_band % band_height) * SIDE, in_band // band_height * SIDE
        total = tl.zeros((SIDE, 2 * SIDE), tl.float32)
        for start in range(0, INNER, DEPTH):
            total = tl.dot(x.load([row, start]), weight.load([0, column, start]).reshape(2 * SIDE, DEPTH).T, total)
        gate, up = total.reshape(SIDE, 2, SIDE).permute(0, 2, 1).split()
        if x_scales is not None:
            scales = tl.load(x_scales + tl.minimum(row + tl.arange(0, SIDE), height - 1))[:, None]
            gate *= scales * tl.load(weight_scales + column + tl.arange(0, SIDE))[None, :]
            up *= scales * tl.load(weight_scales + WIDTH + column + tl.arange(0, SIDE))[None, :]
        out.store([row, column], (activated(gate, GELU) * up).to(out.dtype))


def gated_product(
    x: Tensor,  # [R, in]
    weight: Tensor,  # [2 * n, in], with the gate's rows first
    gelu: bool,
    scales: tuple[Tensor, Tensor] | None = None,  # as in `tiled_product`
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    """[R, n], or None where a product and then the activation would be as fast."""
    gpu, height, (width, inner) = gpu_of(x.device), len(x), weight.shape
    is_aligned = all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in (x, weight))
    if not (gpu.is_hopper and is_aligned and height and width % (2 * _SIDE) == inner % 128 == 0):
        return None
    if (dtype or x.dtype).itemsize != 2 or x.dtype != weight.dtype:
        return None
    if height <= FEW_ROWS and scales is None and count_parts(weight, gpu) == 1:
        return tiled_product(x, weight, None, 1, choose_tile(height, weight, gpu), gelu=gelu)
    if not _fills(gpu, height, width // 2):
        return None
    depth = _DEPTH_BYTES // x.element_size()
    out, describe = x.new_empty(height, width // 2, dtype=dtype), TensorDescriptor.from_tensor
    _gated_kernel[(gpu.multiprocessors,)](
        describe(x, [_SIDE, depth]), describe(weight.view(2, -1, inner), [2, _SIDE, depth]),
        describe(out, [_SIDE, _SIDE]), *(scales or (None, None)), height,
        WIDTH=width // 2, INNER=inner, SIDE=_SIDE, DEPTH=depth, BAND=_BAND, GELU=gelu, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


def _fills(gpu: Gpu, height: int, width: int) -> bool:
    turns = ceil_div(ceil_div(height, _SIDE) * width // _SIDE, gpu.multiprocessors)
    return height >= _MANY_ROWS or height * width >= _LEAST_USE * turns * gpu.multiprocessors * _SIDE**2
