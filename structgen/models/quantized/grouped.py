"""The Matrix of a weight with a scale for each group of inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from structgen.models.errors import ModelError
from structgen.models.matrices import Matrix, Product, RoutedProduct, own_copy
from structgen_kernels import dispatch
from structgen_kernels.experts import Routes
from structgen_kernels.fp8 import round_rows
from structgen_kernels.grouped import BITS, GroupedWeight, widen
from structgen_kernels.linear_fp8 import has_fp8_products
from structgen_kernels.linear_grouped import BlockFp8Linear, GroupedLinear
from structgen_kernels.linear_int4 import Int4Linear, has_int4_product


def has_products(kind: str, device: torch.device) -> bool:
    """Whether the device multiplies by weights of this kind as they are stored, if their shapes suit it."""
    if not dispatch.uses_triton(torch.empty(0, device=device)):
        return kind == "int4" and device.type == "cpu"
    return kind in BITS and (kind != "fp8" or has_fp8_products(device))


@dataclass(frozen=True, eq=False)
class GroupedMatrix(Matrix):
    weight: GroupedWeight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def kind(self) -> str:
        return self.weight.kind

    @property
    def has_product(self) -> bool:
        suits = self.weight.depth > 0 if dispatch.uses_triton(self.weight.codes) else has_int4_product(self.weight)
        return suits and has_products(self.kind, self.weight.codes.device)

    def merges_with(self, other: Matrix) -> bool:
        return isinstance(other, GroupedMatrix) and self._format() == other._format()

    def merge(self, others: Sequence[Self]) -> Self:
        columns = zip(*(part.weight[1:] for part in (self, *others)), strict=True)
        codes, scales, *zeros = (torch.cat(tensors) for tensors in columns if tensors[0] is not None)
        return type(self)(GroupedWeight(self.weight.kind, codes, scales, *zeros))

    def shard(self, rows: slice, columns: slice) -> Self:
        start, stop, _ = columns.indices(self.shape[1])
        per_byte, own = 8 // BITS[self.weight.kind], self.weight.rows(rows)
        if start % per_byte or stop % per_byte:
            raise ModelError(f"--tp-size cuts a 4-bit layer of {self.shape[1]} inputs inside a byte. Lower it.")
        if start // own.group == (stop - 1) // own.group:
            groups = slice(start // own.group, start // own.group + 1)
        else:
            own = own.regrouped(math.gcd(own.group, start, stop))
            groups = slice(start // own.group, stop // own.group)
        codes = own_copy(own.codes[:, start // per_byte : stop // per_byte])
        zeros = None if own.zeros is None else own_copy(own.zeros[:, groups])
        return type(self)(GroupedWeight(own.kind, codes, own_copy(own.scales[:, groups]), zeros))

    def select(self, rows: slice | Tensor) -> Self:
        return type(self)(self.weight.rows(rows))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return widen(self.weight, dtype)

    def pack(self, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> Product:
        if self.kind == "fp8":
            return BlockFp8Linear(self.weight, bias, dtype, invariant=invariant)
        if dispatch.uses_triton(self.weight.codes):
            return GroupedLinear(self.weight, bias, dtype, invariant=invariant)
        return Int4Linear(self.weight, bias, dtype)

    def pack_experts(self, count: int, dtype: torch.dtype, *, invariant: bool) -> RoutedProduct:
        if dispatch.uses_triton(self.weight.codes):
            return _GroupedExperts(self.weight, dtype)
        return super().pack_experts(count, dtype, invariant=invariant)

    def _format(self) -> tuple[object, ...]:
        kind, _, scales, zeros = self.weight
        return kind, self.weight.group, scales.dtype, None if zeros is None else zeros.dtype


@dataclass(frozen=True)
class _GroupedExperts:
    """One launch on a GPU, which a CUDA graph can capture."""

    weight: GroupedWeight
    dtype: torch.dtype

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        from structgen_kernels.grouped_triton import routed_product

        values, scales = round_rows(x) if self.weight.kind == "fp8" else (x, None)
        return routed_product(values, self.weight, routes, self.dtype, scales)

    def unpack(self) -> Tensor:
        return widen(self.weight, self.dtype)
