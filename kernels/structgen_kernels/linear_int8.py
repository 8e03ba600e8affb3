"""Matrix products of 8-bit weights and 8-bit activations on an x86 CPU, through oneDNN.

Each token and each row of the weight has a scale of its own. A few outsized features would set that scale and leave
the others a handful of levels, so both sides are first rotated, a block of features at a time, by a Hadamard matrix.
That spreads an outlier over its block and leaves the product as it was.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 64
_ZERO = 128  # oneDNN is fast only on unsigned activations, so this is added to each.
_EXACT = 2**24 // _BLOCK  # float32 sums a block of whole numbers up to this size without rounding, in any order.
_SLAB = 1 << 20  # How many numbers of a weight are in float32 at once.
_TINY = 1e-30  # Stands for the size of a row of zeros.


def has_int8_products() -> bool:
    """Whether torch has fast 8-bit products for this processor."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def block_size(in_features: int) -> int:
    """How many neighbouring features are rotated together."""
    return math.gcd(in_features, _BLOCK)


def round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] of any float type -> the rotated weight as int8 values, [out, in], and float32 scales, [out]."""
    values, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), dtype=torch.float32)
    height, limit = max(1, _SLAB // weight.shape[1]), _weight_limit()
    for slab, own_values, own_scales in zip(*(x.split(height) for x in (weight, values, scales)), strict=True):
        rotated = _rotate(slab.float())
        step = _step(rotated, limit)
        own_values.copy_(rotated.div_(step).round_())
        own_scales.copy_(step[:, 0] / block_size(weight.shape[1]))  # Rotating both sides multiplies by this.
    return values, scales


def widen_weight(values: Tensor, scales: Tensor) -> Tensor:
    """The float32 weight that a result of `round_weight` stands for."""
    return _rotate(values.float()).mul_(scales[:, None])


class Int8Linear:
    """y = x @ weight.T + bias, for float32 x of shape [..., in_features] and a result of `round_weight`.

    The values are copied. With `invariant`, a row's result does not depend on the other rows, bit for bit.
    """

    def __init__(self, values: Tensor, scales: Tensor, bias: Tensor | None = None, *, invariant: bool = False) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(values.contiguous(), None)
        self._scales, self._bias, self._invariant = scales, bias, invariant
        # oneDNN's own zero point doubles the time of a small batch on AVX2, so its share is taken off as a bias.
        offsets = values.sum(1, dtype=torch.int32).float() * -_ZERO
        # One of oneDNN's kernels may fuse scale and bias where another rounds twice. They agree on a scale of 1.
        self._finish = (torch.ones_like(scales), offsets) if invariant else (scales, offsets * scales)

    def __call__(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], len(self._scales))
        if x.numel() == 0:
            return x.new_empty(shape)
        rows = x.reshape(-1, x.shape[-1])
        if self._invariant:
            fine_step = _step(rows, _EXACT)
            y, step = self._multiply(rows.div(fine_step).round_())
            y.mul_(self._scales).mul_(step.mul_(fine_step))
        else:
            y, step = self._multiply(rows)
            y.mul_(step)
        return (y if self._bias is None else y.add_(self._bias)).view(shape)

    def unpack(self) -> Tensor:
        """The float32 weight that this multiplies by."""
        return widen_weight(self._packed.to_dense().T.contiguous(), self._scales)

    def _multiply(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The product of the rounded rows, and each row's step, by which it has yet to be multiplied."""
        rotated = _rotate(rows)
        step = _step(rotated, 127)
        # Adding 2^23 rounds a float and leaves it in the low byte, three times as fast as torch converts to uint8.
        levels = rotated.div_(step).add_(2**23 + _ZERO).view(torch.int32).to(torch.uint8)
        # oneDNN compiles and keeps 0.4 MB for each number of rows, so it is given only eight in each doubling.
        if padding := -len(rows) % (1 << max(0, len(rows).bit_length() - 4)):
            levels = F.pad(levels, (0, 0, 0, padding))
        return _integer_product(levels, self._packed, *self._finish)[: len(rows)], step


def _step(rows: Tensor, limit: int) -> Tensor:
    """[R, 1]: the unit in which each row's largest size is `limit`."""
    largest = torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_())
    return largest.clamp_min_(_TINY).div_(limit)


def _rotate(rows: Tensor) -> Tensor:
    size = block_size(rows.shape[1])
    return torch.mm(rows.reshape(-1, size), _hadamard(size)).view(rows.shape)


@cache
def _hadamard(size: int) -> Tensor:
    """Sylvester's matrix of 1 and -1. It is symmetric, and its square is `size` times the identity."""
    with torch.inference_mode(False):
        signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
        return torch.tensor(signs, dtype=torch.float32)


def _integer_product(levels: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise.default(
        levels, 1.0, 0, packed, scales, _no_zero_point(), bias, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def _no_zero_point() -> Tensor:
    return torch.zeros(1, dtype=torch.int64)


@cache
def _weight_limit() -> int:
    """The largest weight whose products are exact.

    Without VNNI, the processor sums each two products in 16 bits, and saturates. 2 * 255 * 64 still fits.
    """
    packed = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), 127, dtype=torch.int8), None)
    levels = torch.full((64, 64), 255, dtype=torch.uint8)
    sums = [_integer_product(rows, packed, torch.ones(64, dtype=torch.float32), None) for rows in (levels[:1], levels)]
    return 127 if bool((torch.cat(sums) == 64 * 127 * 255).all()) else 64
