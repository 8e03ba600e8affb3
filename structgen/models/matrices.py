"""The formats in which a linear layer's weight is held. A new format is a new Matrix."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from structgen_kernels import PackedLinear, dispatch
from structgen_kernels.experts import Routes, product_by_turns
from structgen_kernels.fp8 import Fp8Rows, round_rows
from structgen_kernels.linear_fp8 import Fp8Linear, has_fp8_products
from structgen_kernels.linear_int8 import Int8Linear, block_size, round_weight, widen_weight


class Product(Protocol):
    """A matrix and its bias, laid out for the device."""

    def __call__(self, x: Tensor) -> Tensor:
        """[..., in] -> [..., out]"""

    def unpack(self) -> Tensor:
        """The dense weight, [out, in], in the type that is computed in."""


class RoutedProduct(Protocol):
    """The matrices of a layer's experts, laid out for the device."""

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        """[T or pairs, in] -> [pairs, out]"""

    def unpack(self) -> Tensor:
        """The dense weights, [experts * out, in]."""


class Matrix(ABC):
    """A weight of [out, in] numbers. No method changes it."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def kind(self) -> str:
        """What its numbers are stored as: "float", or a checkpoint's "int4", "int8", "fp4" or "fp8"."""
        return "float"

    @property
    def has_product(self) -> bool:
        """Whether its device multiplies by it as it is."""
        return True

    def merges_with(self, other: "Matrix") -> bool:
        return type(other) is type(self)

    @abstractmethod
    def merge(self, others: Sequence[Self]) -> Self:
        """These rows, and then those of others that it `merges_with`."""

    @abstractmethod
    def shard(self, rows: slice, columns: slice) -> Self:
        """A part in memory of its own, so that the whole can be freed."""

    @abstractmethod
    def select(self, rows: slice | Tensor) -> Self:
        """Some rows: a view for a slice, a copy for a tensor of indices."""

    @abstractmethod
    def dense(self, dtype: torch.dtype) -> Tensor:
        """The numbers that it stands for, which are a copy unless it holds them in this type."""

    @abstractmethod
    def pack(self, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> Product:
        """The fastest product for inputs of this type."""

    def pack_experts(self, count: int, dtype: torch.dtype, *, invariant: bool) -> RoutedProduct:
        """The same for so many experts, whose rows follow each other."""
        height = self.shape[0] // count
        experts = (self.select(slice(start, start + height)) for start in range(0, self.shape[0], height))
        return _ExpertsByTurns([expert.pack(None, dtype, invariant=invariant) for expert in experts])


@dataclass(frozen=True, eq=False)
class DenseMatrix(Matrix):
    """Floats, which may be narrower than those that are computed in."""

    weight: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def merge(self, others: Sequence[Self]) -> Self:
        return type(self)(torch.cat([part.weight for part in (self, *others)]))

    def shard(self, rows: slice, columns: slice) -> Self:
        return type(self)(own_copy(self.weight[rows, columns]))

    def select(self, rows: slice | Tensor) -> Self:
        return type(self)(
            self.weight[rows] if isinstance(rows, slice) else self.weight.index_select(0, rows.to(self.weight.device))
        )

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)

    def pack(self, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> Product:
        return PackedLinear(self.dense(dtype), bias, invariant=invariant)

    def pack_experts(self, count: int, dtype: torch.dtype, *, invariant: bool) -> RoutedProduct:
        if dispatch.uses_triton(self.weight):
            return _ExpertsAtOnce(DenseMatrix(self.dense(dtype).contiguous()), dtype)
        return super().pack_experts(count, dtype, invariant=invariant)


@dataclass(frozen=True, eq=False)
class _ScaledRows(Matrix):
    """A byte a number and a scale a row."""

    values: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def merge(self, others: Sequence[Self]) -> Self:
        parts = (self, *others)
        return type(self)(torch.cat([part.values for part in parts]), torch.cat([part.scales for part in parts]))

    def select(self, rows: slice | Tensor) -> Self:
        return type(self)(self.values[rows], self.scales[rows])


class Int8Matrix(_ScaledRows):
    """As `structgen_kernels.linear_int8` rounds a weight."""

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        return cls(*round_weight(weight))

    def shard(self, rows: slice, columns: slice) -> Self:
        own, block = self.select(rows), block_size(self.shape[1])
        start, stop, _ = columns.indices(self.shape[1])
        if start % block or block_size(stop - start) != block:  # The part is rotated in other blocks than the whole.
            return self.of(own.dense(torch.float32)[:, columns])
        return type(self)(own_copy(own.values[:, columns]), own_copy(own.scales))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return widen_weight(self.values, self.scales).to(dtype)

    def pack(self, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> Product:
        return Int8Linear(self.values, self.scales, bias, invariant=invariant)


class Fp8Matrix(_ScaledRows):
    """As `structgen_kernels.fp8` rounds a weight."""

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        return cls(*round_rows(weight))

    @property
    def kind(self) -> str:
        return "fp8"

    @property
    def has_product(self) -> bool:
        return dispatch.uses_triton(self.values) and has_fp8_products(self.values.device)

    def shard(self, rows: slice, columns: slice) -> Self:
        return type(self)(own_copy(self.values[rows, columns]), own_copy(self.scales[rows]))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return Fp8Rows(self.values, self.scales).widen(dtype)

    def pack(self, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> Product:
        return Fp8Linear(Fp8Rows(self.values, self.scales), bias, dtype, invariant=invariant)

    def pack_experts(self, count: int, dtype: torch.dtype, *, invariant: bool) -> RoutedProduct:
        if dispatch.uses_triton(self.values):
            return _ExpertsAtOnce(self, dtype)
        return super().pack_experts(count, dtype, invariant=invariant)


@dataclass(frozen=True)
class _ExpertsByTurns:
    products: list[Product]

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return product_by_turns(self.products, x, routes)

    def unpack(self) -> Tensor:
        return torch.cat([product.unpack() for product in self.products])


@dataclass(frozen=True)
class _ExpertsAtOnce:
    """One launch on a GPU, which a CUDA graph can capture."""

    matrix: DenseMatrix | Fp8Matrix
    dtype: torch.dtype

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        from structgen_kernels.experts_triton import routed_product

        if isinstance(self.matrix, DenseMatrix):
            return routed_product(x, self.matrix.weight, routes)
        values, scales = round_rows(x)
        return routed_product(values, self.matrix.values, routes, (scales, self.matrix.scales), self.dtype)

    def unpack(self) -> Tensor:
        return self.matrix.dense(self.dtype)


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """NaN, so that a family which computes with a weight behind its module's back fails the trial at start."""
    return torch.tensor(torch.nan, dtype=dtype, device=device).expand(shape)


def own_copy(part: Tensor) -> Tensor:
    return part.clone(memory_format=torch.contiguous_format)
