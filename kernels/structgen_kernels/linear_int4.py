"""Matrix products of 4-bit weights on a CPU, through torch's own kernel.

That kernel is vectorised only for bfloat16, so the inputs, the scales and the result are rounded to it.
"""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels.grouped import GroupedWeight, join_nibbles, split_nibbles, widen

_LEAST_GROUP, _MOST_GROUP = 32, 256
_ROW_MULTIPLE = 16
_MIDDLE = 8  # torch's weight is (code - 8) * scale + offset.
_BAND = 64  # torch lays out each band of this many rows by itself.


def has_int4_product(weight: GroupedWeight) -> bool:
    return weight.kind == "int4" and weight.group % _LEAST_GROUP == 0


class Int4Linear:
    """y = x @ weight.T + bias in `dtype`. The weight is copied. A row's result does not depend on the other rows."""

    def __init__(self, weight: GroupedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        assert weight.zeros is not None
        self._scales, self._zeros = weight.scales.clone(), weight.zeros.clone()  # Unrounded, for `unpack`.
        self._bias, self._dtype, self._group = bias, dtype, math.gcd(weight.group, _MOST_GROUP)
        padding = (0, 0, 0, -len(weight.codes) % _ROW_MULTIPLE)
        self._packed = _lay_out(F.pad(split_nibbles(weight.codes), padding))
        scales, zeros = weight.scales.float(), weight.zeros.float()
        offsets = _MIDDLE * scales - (zeros if weight.zeros.is_floating_point() else zeros * scales)
        terms = torch.stack([F.pad(term, padding).T for term in (scales, offsets)], -1)
        self._terms = terms.repeat_interleave(weight.group // self._group, 0).bfloat16().contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        rows, width = x.reshape(-1, x.shape[-1]).bfloat16().contiguous(), len(self._scales)
        y = torch._weight_int4pack_mm_for_cpu(rows, self._packed, self._group, self._terms)
        y = y[:, :width].to(self._dtype).contiguous()
        return (y if self._bias is None else y.add_(self._bias)).view(*x.shape[:-1], width)

    def unpack(self) -> Tensor:
        """The weight that this was made from."""
        bands = split_nibbles(self._packed).split(_BAND)
        codes = torch.cat([band.flatten()[_places(*band.shape)] for band in bands])[: len(self._scales)]
        return widen(GroupedWeight("int4", join_nibbles(codes), self._scales, self._zeros), self._dtype)


def _lay_out(codes: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)


@lru_cache(maxsize=2)
def _places(height: int, width: int) -> Tensor:
    """Where torch puts each code of a band, which depends on the processor: found by laying out their indices."""
    numbers = torch.arange(height * width).view(height, width)
    moved = torch.zeros_like(numbers)
    for shift in range(0, numbers.numel().bit_length(), 4):
        moved |= split_nibbles(_lay_out(numbers >> shift & 15)).long() << shift
    return moved.flatten().argsort().view(height, width)
