"""The Triton twins of fp8.py. A program holds a whole row, since its scale depends on all of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.fp8 import E4M3_MAX, TINY, Fp8Rows
from structgen_kernels.launch_triton import HAS_PTX, await_inputs, dense_rows, gpu_of, power_of_two
from structgen_kernels.layers_triton import gated, normed_row, warps_for_row

_MAX, _TINY = tl.constexpr(E4M3_MAX), tl.constexpr(TINY)


@triton.jit
def to_e4m3(values):
    """To the nearest, saturating. NVIDIA's instruction does both, and Triton's interpreter neither."""
    if not HAS_PTX:
        values = tl.clamp(values, -_MAX, _MAX)
        # Adding a number whose last place is e4m3's rounds to that place.
        power = (tl.maximum(tl.abs(values), 2**-6).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        values = (values + power * (1.5 * 2**20)) - power * (1.5 * 2**20)
    return values.to(tl.float8e4nv)


@triton.jit
def _store_rounded(row, values, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scale = tl.maximum(tl.max(tl.abs(row)), _TINY) / _MAX
    tl.store(scales + index, scale)
    tl.store(values + index * WIDTH + columns, to_e4m3(row * (1 / scale)), mask=columns < WIDTH)


@triton.jit
def _round_kernel(x, values, scales, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0).to(tl.int64) * stride + columns, mask=columns < WIDTH, other=0)
    _store_rounded(row.to(tl.float32), values, scales, WIDTH, BLOCK)


@triton.jit
def _norm_kernel(
    x, values, scales, stride, weight, eps, residual, residual_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index = tl.program_id(0).to(tl.int64)
    if residual is not None:
        residual += index * residual_stride
    _store_rounded(normed_row(x + index * stride, weight, residual, eps, WIDTH, BLOCK), values, scales, WIDTH, BLOCK)


@triton.jit
def _gate_kernel(
    x, values, scales, stride, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    row = gated(x + tl.program_id(0).to(tl.int64) * stride, tl.arange(0, BLOCK), WIDTH, GELU)
    _store_rounded(row, values, scales, WIDTH, BLOCK)


def _launch(kernel: triton.JITFunction, x: Tensor, width: int, *arguments: object) -> Fp8Rows:
    x, block = dense_rows(x), power_of_two(width)
    out = Fp8Rows(x.new_empty(len(x), width, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32))
    kernel[(len(x),)](
        x, *out, x.stride(0), *arguments,
        WIDTH=width, BLOCK=block, num_warps=warps_for_row(block), **gpu_of(x.device).overlap,
    )  # fmt: skip
    return out


def round_rows(x: Tensor) -> Fp8Rows:
    return _launch(_round_kernel, x, x.shape[1])


def rms_norm_rounded(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Fp8Rows:
    if residual is not None and residual.stride(1) != 1:
        return rms_norm_rounded(residual.add_(x), weight, eps)
    residual_stride = 0 if residual is None else residual.stride(0)
    return _launch(_norm_kernel, x, x.shape[1], dense_rows(weight), eps, residual, residual_stride)


def gate_rounded(gate_up: Tensor, *, gelu: bool) -> Fp8Rows:
    return _launch(_gate_kernel, gate_up, gate_up.shape[1] // 2, gelu)
