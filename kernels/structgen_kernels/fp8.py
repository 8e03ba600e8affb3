"""Rounding to 8-bit floats (e4m3) with a scale for each row, alone and fused into the layer before a product."""

from typing import NamedTuple

import torch
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.layers import gelu_and_mul, rms_norm, silu_and_mul

E4M3_MAX = 448.0
TINY = 1e-30  # Stands for the size of a row of zeros.


class Fp8Rows(NamedTuple):
    """Row i stands for values[i] * scales[i]."""

    values: Tensor  # [R, n] float8_e4m3fn
    scales: Tensor  # [R] float32

    def widen(self, dtype: torch.dtype) -> Tensor:
        return self.values.float().mul_(self.scales[:, None]).to(dtype)


@with_triton_twin
def round_rows(x: Tensor) -> Fp8Rows:
    """[R, n] of any float type. Each row's largest size becomes the largest that e4m3 has."""
    scales = x.abs().amax(1).float().clamp_min_(TINY).div_(E4M3_MAX)
    return Fp8Rows((x / scales[:, None]).to(torch.float8_e4m3fn), scales)


@with_triton_twin
def rms_norm_rounded(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Fp8Rows:
    """`round_rows` of `rms_norm`, for x of [R, hidden]."""
    return round_rows(rms_norm(x, weight, eps, residual))


@with_triton_twin
def gate_rounded(gate_up: Tensor, *, gelu: bool) -> Fp8Rows:
    """`round_rows` of `silu_and_mul` or `gelu_and_mul`, for `gate_up` of [R, 2 * n]."""
    return round_rows((gelu_and_mul if gelu else silu_and_mul)(gate_up))
