"""Matrices made of others: one whose inputs are reordered, and rows of several formats."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from structgen.models.devices import in_words
from structgen.models.errors import ModelError
from structgen.models.matrices import DenseMatrix, Matrix, Product, RoutedProduct
from structgen_kernels import dispatch
from structgen_kernels.experts import Routes

logger = logging.getLogger(__name__)

UNSHARDABLE = "--tp-size must be 1: this checkpoint reorders its layers' inputs, as GPTQ's act-order does."


def join(parts: Sequence[Matrix]) -> Matrix:
    """The parts' rows in turn. Neighbours of one format become one matrix."""
    runs: list[list[Matrix]] = []
    for part in (piece for whole in parts for piece in pieces(whole)):
        if runs and runs[-1][0].merges_with(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    merged = [first.merge(others) if others else first for first, *others in runs]
    return merged[0] if len(merged) == 1 else JoinedMatrix(merged)


def pieces(matrix: Matrix) -> Sequence[Matrix]:
    """Its runs of rows that have one format each."""
    return matrix.parts if isinstance(matrix, JoinedMatrix) else [matrix]


@dataclass(frozen=True, eq=False)
class ReorderedMatrix(Matrix):
    """Column i of `inner` belongs to input order[i]. GPTQ's act-order needs this to make its groups neighbours."""

    inner: Matrix
    order: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def kind(self) -> str:
        return self.inner.kind

    @property
    def has_product(self) -> bool:
        return self.inner.has_product

    def merges_with(self, other: Matrix) -> bool:
        same_order = isinstance(other, ReorderedMatrix) and torch.equal(self.order, other.order)
        return same_order and self.inner.merges_with(_inner(other))

    def merge(self, others: Sequence[Self]) -> Self:
        return replace(self, inner=self.inner.merge([other.inner for other in others]))

    def shard(self, rows: slice, columns: slice) -> Self:
        if columns != slice(None):
            raise ModelError(UNSHARDABLE)
        return replace(self, inner=self.inner.shard(rows, columns))

    def select(self, rows: slice | Tensor) -> Self:
        return replace(self, inner=self.inner.select(rows))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.inner.dense(dtype)[:, self.order.argsort()]

    def pack(self, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> Product:
        return _Reordered(self.inner.pack(bias, dtype, invariant=invariant), self.order)

    def pack_experts(self, count: int, dtype: torch.dtype, *, invariant: bool) -> RoutedProduct:
        orders = self.order.expand(count, -1)
        return _ReorderedExperts(self.inner.pack_experts(count, dtype, invariant=invariant), orders)


@dataclass(frozen=True, eq=False)
class JoinedMatrix(Matrix):
    """Made by `join`, of parts that cannot be merged: a checkpoint may give each layer a format of its own."""

    parts: Sequence[Matrix]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self._heights()), self.parts[0].shape[1]

    def merge(self, others: Sequence[Self]) -> Self:
        return type(self)([part for whole in (self, *others) for part in whole.parts])

    def shard(self, rows: slice, columns: slice) -> Self:
        return type(self)([part.shard(slice(None), columns) for part in self.select(rows).parts])

    def select(self, rows: slice | Tensor) -> Self:
        """Indices must be in rising order."""
        rows = torch.arange(self.shape[0])[rows] if isinstance(rows, slice) else rows
        cuts = torch.searchsorted(rows, rows.new_tensor(list(accumulate(self._heights()))[:-1]))
        owned = zip(self.parts, rows.tensor_split(cuts), accumulate(self._heights(), initial=0), strict=False)
        return type(self)([part.select(own - start) for part, own, start in owned if len(own)])

    def dense(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([part.dense(dtype) for part in self.parts])

    def pack(self, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool) -> Product:
        biases = [None] * len(self.parts) if bias is None else bias.split(self._heights())
        packed = [part.pack(own, dtype, invariant=invariant) for part, own in zip(self.parts, biases, strict=True)]
        return packed[0] if len(packed) == 1 else _SideBySide(packed)

    def pack_experts(self, count: int, dtype: torch.dtype, *, invariant: bool) -> RoutedProduct:
        sample = self.parts[0].select(slice(0, 1)).dense(dtype)
        if not dispatch.uses_triton(sample):
            return super().pack_experts(count, dtype, invariant=invariant)
        height, inner = self.shape[0] // count, join([_inner(part) for part in self.parts])
        if isinstance(inner, JoinedMatrix) or any(own % height for own in self._heights()):
            size = in_words(self.shape[0] * self.shape[1] * dtype.itemsize)
            logger.warning("A layer's experts differ in format, so they are widened and take %s.", size)
            return DenseMatrix(self.dense(dtype)).pack_experts(count, dtype, invariant=invariant)
        unchanged = torch.arange(self.shape[1], device=sample.device)
        orders = [getattr(part, "order", unchanged).expand(part.shape[0] // height, -1) for part in self.parts]
        return _ReorderedExperts(inner.pack_experts(count, dtype, invariant=invariant), torch.cat(orders))

    def _heights(self) -> list[int]:
        return [part.shape[0] for part in self.parts]


def _inner(matrix: Matrix) -> Matrix:
    return matrix.inner if isinstance(matrix, ReorderedMatrix) else matrix


@dataclass(frozen=True)
class _Reordered:
    product: Product
    order: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x.index_select(-1, self.order))

    def unpack(self) -> Tensor:
        return self.product.unpack()[:, self.order.argsort()]


@dataclass(frozen=True)
class _ReorderedExperts:
    product: RoutedProduct
    orders: Tensor  # [experts, in]

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        orders = self.orders.index_select(0, routes.chosen.flatten())
        return self.product(x.gather(1, orders.view(len(x), -1)).view(orders.shape), routes)

    def unpack(self) -> Tensor:
        weights = self.product.unpack().unflatten(0, (len(self.orders), -1))
        return weights.gather(2, self.orders.argsort()[:, None].expand_as(weights)).flatten(0, 1)


@dataclass(frozen=True)
class _SideBySide:
    products: list[Product]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([product(x) for product in self.products], -1)

    def unpack(self) -> Tensor:
        return torch.cat([product.unpack() for product in self.products])
