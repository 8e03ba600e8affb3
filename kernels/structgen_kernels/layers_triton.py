"""The Triton twins of layers.py."""

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import await_inputs, ceil_div, dense_rows, gpu_of, power_of_two

SILU_BLOCK = 1024


@triton.jit(do_not_specialize=["inner"])
def _rms_norm_kernel(
    x, weight, residual, out, eps, inner, x_outer, x_inner, residual_outer, residual_inner,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0)
    i, j = (row // inner).to(tl.int64), (row % inner).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    gain = tl.load(weight + columns, mask=inside).to(tl.float32)
    values = tl.load(x + i * x_outer + j * x_inner + columns, mask=inside, other=0).to(tl.float32)
    if residual is not None:
        pointers = residual + i * residual_outer + j * residual_inner + columns
        total = (values + tl.load(pointers, mask=inside, other=0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(pointers, total, mask=inside)
        values = total.to(tl.float32)
    normed = (values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps)).to(out.dtype.element_ty)
    tl.store(out + row.to(tl.int64) * HIDDEN + columns, normed.to(tl.float32) * gain, mask=inside)


def _as_3d(x: Tensor) -> Tensor:
    """Two strides reach every row of a [T, heads, dim] slice of a merged projection."""
    return x.flatten(0, -3) if x.ndim > 2 else x.view(-1, 1, x.shape[-1])


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    if residual is not None and (residual.stride(-1) != 1 or residual.ndim > 3):
        return rms_norm(residual.add_(x), weight, eps)
    out = x.new_empty(x.shape)
    rows = _as_3d(dense_rows(x))
    outer, inner, hidden = rows.shape
    block = power_of_two(hidden)
    _rms_norm_kernel[(outer * inner,)](
        rows, dense_rows(weight), residual, out, eps, inner, *rows.stride()[:2],
        *(rows if residual is None else _as_3d(residual)).stride()[:2],
        HIDDEN=hidden, BLOCK=block, num_warps=min(max(block // 512, 1), 16), **gpu_of(x.device).overlap,
    )  # fmt: skip
    return out


@triton.jit
def _silu_and_mul_kernel(gate_up, out, row_stride, width, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_up + row * row_stride + columns, mask=inside, other=0).to(tl.float32)
    up = tl.load(gate_up + row * row_stride + width + columns, mask=inside, other=0).to(tl.float32)
    activated = (gate / (1 + tl.exp(-gate))).to(out.dtype.element_ty)
    tl.store(out + row * width + columns, activated.to(tl.float32) * up, mask=inside)


def silu_and_mul(gate_up: Tensor, *, invariant: bool = True) -> Tensor:
    """The kernel is invariant at no cost, so it needs no second form."""
    width = gate_up.shape[-1] // 2
    rows = dense_rows(gate_up.reshape(-1, 2 * width))
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    _silu_and_mul_kernel[len(rows), ceil_div(width, SILU_BLOCK)](
        rows, out, rows.stride(0), width, BLOCK=SILU_BLOCK, **gpu_of(out.device).overlap
    )
    return out
