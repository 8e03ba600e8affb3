"""The products of a GroupedWeight as layers, for the devices that have a kernel."""

import torch
from torch import Tensor

from structgen_kernels import dispatch
from structgen_kernels.fp8 import Fp8Rows
from structgen_kernels.grouped import GroupedWeight, grouped_product, widen
from structgen_kernels.linear import PackedLinear
from structgen_kernels.linear_fp8 import Fp8Linear


class GroupedLinear:
    """y = x @ weight.T + bias, for x of shape [..., in_features] and of type `dtype`."""

    def __init__(self, weight: GroupedWeight, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> None:
        self._weight, self._bias, self._dtype, self._invariant = weight, bias, dtype, invariant

    def __call__(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], len(self._weight.codes))
        if x.numel() == 0:
            return x.new_empty(shape)
        rows = x.reshape(-1, x.shape[-1])
        return grouped_product(rows, self._weight, self._bias, self._dtype, invariant=self._invariant).view(shape)

    def unpack(self) -> Tensor:
        return widen(self._weight, self._dtype)


class BlockFp8Linear(Fp8Linear):
    """As Fp8Linear, for a weight with a scale for each block of inputs. Activations still have one for each token."""

    def __init__(self, weight: GroupedWeight, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> None:
        self._width, self._bias, self._dtype, self._invariant = len(weight.codes), bias, dtype, invariant
        self._weight: GroupedWeight | PackedLinear = weight
        if not dispatch.uses_triton(weight.codes):
            wide_bias = None if bias is None else bias.float()
            self._weight = PackedLinear(widen(weight, torch.float32), wide_bias, invariant=invariant)

    def unpack(self) -> Tensor:
        if isinstance(self._weight, PackedLinear):
            return self._weight.unpack().to(self._dtype)
        return widen(self._weight, self._dtype)

    def gated(self, x: Tensor | Fp8Rows, gelu: bool) -> None:
        """No kernel has both the blocks and the gate."""

    def _multiply(self, x: Fp8Rows) -> Tensor:
        if isinstance(self._weight, PackedLinear):
            return self._weight(x.widen(torch.float32)).to(self._dtype)
        return grouped_product(x.values, self._weight, self._bias, self._dtype, x.scales, invariant=self._invariant)
