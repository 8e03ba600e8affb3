"""The Triton twins of layers.py."""

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.layers import GELU_CUBIC, GELU_LINEAR

GATE_BLOCK = 1024
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


@triton.jit
def normed_row(x, weight, residual, eps, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    """The norm of the row at `x`, in float32, after adding it to the one at `residual`."""
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    gain = tl.load(weight + columns, mask=inside, other=0).to(tl.float32)
    values = tl.load(x + columns, mask=inside, other=0).to(tl.float32)
    if residual is not None:
        total = values + tl.load(residual + columns, mask=inside, other=0).to(tl.float32)
        total = total.to(residual.dtype.element_ty)
        tl.store(residual + columns, total, mask=inside)
        values = total.to(tl.float32)
    normed = (values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps)).to(x.dtype.element_ty)
    return normed.to(tl.float32) * gain


@triton.jit(do_not_specialize=["inner"])
def _rms_norm_kernel(
    x, weight, residual, out, eps, inner, x_outer, x_inner, residual_outer, residual_inner,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    i, j = (row // inner).to(tl.int64), (row % inner).to(tl.int64)
    if residual is not None:
        residual += i * residual_outer + j * residual_inner
    normed = normed_row(x + i * x_outer + j * x_inner, weight, residual, eps, HIDDEN, BLOCK)
    tl.store(out + row.to(tl.int64) * HIDDEN + columns, normed, mask=columns < HIDDEN)


def warps_for_row(block: int) -> int:
    return min(max(block // 512, 1), 16)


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
        HIDDEN=hidden, BLOCK=block, num_warps=warps_for_row(block), **gpu_of(x.device).overlap,
    )  # fmt: skip
    return out


@triton.jit
def activated(gate, GELU: tl.constexpr):
    """SiLU, or GELU's tanh form, in float32."""
    logit = (gate * gate * _GELU_CUBIC + _GELU_LINEAR) * gate if GELU else gate
    return gate / (1 + tl.exp(-logit))


@triton.jit
def gated(row, columns, width, GELU: tl.constexpr):
    """activation(gate) * up, in float32, at some columns of a row that holds the gate and then `up`."""
    gate = tl.load(row + columns, mask=columns < width, other=0).to(tl.float32)
    up = tl.load(row + width + columns, mask=columns < width, other=0).to(tl.float32)
    return activated(gate, GELU).to(row.dtype.element_ty).to(tl.float32) * up


@triton.jit
def _gate_kernel(gate_up, out, row_stride, width, GELU: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + row * width + columns, gated(gate_up + row * row_stride, columns, width, GELU), mask=columns < width)


def _gate(gate_up: Tensor, gelu: bool) -> Tensor:
    """The kernel is invariant at no cost, so it needs no second form."""
    width = gate_up.shape[-1] // 2
    rows = dense_rows(gate_up.reshape(-1, 2 * width))
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    _gate_kernel[len(rows), ceil_div(width, GATE_BLOCK)](
        rows, out, rows.stride(0), width, GELU=gelu, BLOCK=GATE_BLOCK, **gpu_of(out.device).overlap
    )
    return out


def silu_and_mul(gate_up: Tensor, *, invariant: bool = True) -> Tensor:
    return _gate(gate_up, gelu=False)


def gelu_and_mul(gate_up: Tensor, *, invariant: bool = True) -> Tensor:
    return _gate(gate_up, gelu=True)


@triton.jit
def _head_gate_kernel(
    x, gate, weight, out, eps, x_token, x_head, gate_token, gate_head, gate_dim,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With a weight this is `gated_rms_norm`, and without one `sigmoid_gate`."""
    await_inputs(OVERLAP)
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    inside = (heads < HEADS) & (dims < DIM)
    values = tl.load(x + token * x_token + heads * x_head + dims, mask=inside, other=0).to(tl.float32)
    gates = gate + token * gate_token + heads * gate_head + dims * gate_dim
    logits = tl.load(gates, mask=inside, other=0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
        values *= tl.load(weight + dims, mask=dims < DIM, other=0).to(tl.float32) * logits
    tl.store(out + (token * HEADS + heads) * DIM + dims, values / (1 + tl.exp(-logits)), mask=inside)


def _gate_heads(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x, out, (tokens, heads, dim) = dense_rows(x), x.new_empty(x.shape), x.shape
    block_heads = ceil_div(GATE_BLOCK, power_of_two(dim))
    _head_gate_kernel[tokens, ceil_div(heads, block_heads)](
        x, gate, weight, out, eps, *x.stride()[:2], *gate.expand(x.shape).stride(),
        HEADS=heads, DIM=dim, BLOCK_HEADS=block_heads, BLOCK_DIM=power_of_two(dim), **gpu_of(x.device).overlap,
    )  # fmt: skip
    return out


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _gate_heads(x, gate, dense_rows(weight), eps)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _gate_heads(x, gate, None, 0.0)
