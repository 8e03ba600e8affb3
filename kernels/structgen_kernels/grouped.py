"""Weights of 4 or 8 bits with a scale for each group of neighbouring inputs, and products that leave them packed."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.fp8 import Fp8Rows

BITS = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
E8M0_BIAS = 127
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # e2m1. The fourth bit is the sign.
_SLAB = 1 << 22  # How many numbers of a weight are in float32 at once.
_LEAST_DEPTH, _MOST_DEPTH = 32, 128


class GroupedWeight(NamedTuple):
    """[out, in] numbers. A whole number stands for (code - zero) * scale, or code * scale - zero if that is a float."""

    kind: str  # A key of BITS.
    codes: Tensor  # [out, in] uint8 or float8_e4m3fn; or [out, in / 2] uint8, with the earlier code in the low bits
    scales: Tensor  # [out, groups] floats; for fp4, uint8 exponents of two
    zeros: Tensor | None = None  # [out, groups], for whole numbers only

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // BITS[self.kind]

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def depth(self) -> int:
        """How many inputs the Triton kernel takes at a time, which are whole groups or lie in one; 0 if it cannot."""
        whole_groups = self.kind != "fp8" and _MOST_DEPTH % self.group == 0
        depth = math.gcd(self.shape[1] if whole_groups else self.group, _MOST_DEPTH)
        return depth if depth >= _LEAST_DEPTH else 0

    def rows(self, rows: slice | Tensor) -> "GroupedWeight":
        zeros = None if self.zeros is None else self.zeros[rows]
        return GroupedWeight(self.kind, self.codes[rows], self.scales[rows], zeros)

    def regrouped(self, group: int) -> "GroupedWeight":
        """The same numbers in smaller groups, whose size divides the present one."""
        times = self.group // group
        if times == 1:
            return self
        zeros = None if self.zeros is None else self.zeros.repeat_interleave(times, 1)
        return self._replace(scales=self.scales.repeat_interleave(times, 1), zeros=zeros)


def split_nibbles(pairs: Tensor) -> Tensor:
    """[..., n] uint8 -> [..., 2 * n], the low four bits of each before its high ones."""
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `split_nibbles`."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def widen(weight: GroupedWeight, dtype: torch.dtype) -> Tensor:
    """The numbers that it stands for, worked out in float32."""
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    height = max(1, _SLAB // weight.shape[1])
    for start in range(0, len(out), height):
        rows = slice(start, start + height)
        out[rows] = _numbers(weight.rows(rows)).flatten(1)
    return out


@with_triton_twin
def grouped_product(
    x: Tensor,  # [R, in]. An fp8 weight takes float8_e4m3fn, with a scale for each row in `x_scales`.
    weight: GroupedWeight,  # contiguous, and with a `depth`
    bias: Tensor | None,
    dtype: torch.dtype,
    x_scales: Tensor | None = None,
    *,
    invariant: bool = False,
) -> Tensor:
    """x @ weight.T + bias. With `invariant`, the Triton kernel gives a row the same bits in any batch."""
    if x_scales is None:
        return F.linear(x, widen(weight, dtype), bias)
    y = F.linear(Fp8Rows(x, x_scales).widen(torch.float32), widen(weight, torch.float32))
    return (y if bias is None else y + bias).to(dtype)


def _numbers(weight: GroupedWeight) -> Tensor:
    """[out, groups, group] float32"""
    codes = split_nibbles(weight.codes) if BITS[weight.kind] == 4 else weight.codes
    codes, scales = codes.unflatten(1, (-1, weight.group)), weight.scales[..., None].float()
    if weight.kind == "fp4":
        table = scales.new_tensor([*_FP4_SIZES, *(-size for size in _FP4_SIZES)])
        return table[codes.int()].mul_(torch.exp2(scales - E8M0_BIAS))
    if weight.zeros is None:
        return codes.float().mul_(scales)
    if weight.zeros.is_floating_point():
        return codes.float().mul_(scales).sub_(weight.zeros[..., None])
    return codes.float().sub_(weight.zeros[..., None]).mul_(scales)
