"""What every way of storing quantised weights must say, and what their readers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from structgen.models.hub import read_tensors
from structgen.models.matrices import DenseMatrix, Fp8Matrix, Matrix
from structgen.models.quantized.composite import ReorderedMatrix
from structgen.models.quantized.grouped import GroupedMatrix
from structgen_kernels.grouped import BITS, GroupedWeight

Json = dict[str, Any]
Tensors = dict[str, Tensor]


class UnknownFormat(ValueError):
    """The message names what is not supported, as in "3-bit GPTQ"."""


@dataclass(frozen=True)
class Layout:
    """How a config says that a layer is stored."""

    kind: str  # A key of BITS, or the name of a type that is always widened.
    group: int | None = None  # Inputs that share a scale; None for a whole row.

    @property
    def bytes_a_number(self) -> float:
        terms = {"fp4": 1, "fp8": 4}.get(self.kind, 3)
        return BITS[self.kind] / 8 + (terms / self.group if self.group else 0)


@dataclass(frozen=True)
class Stored:
    """One weight's tensors, still in their files, and the function that takes them as keywords."""

    tensors: Tensors
    decode: Callable[..., Matrix] = DenseMatrix

    def read(self, device: torch.device) -> Matrix:
        return self.decode(**{name: tensor.to(device, copy=True) for name, tensor in self.tensors.items()})


class Scheme(ABC):
    """A checkpoint's format. The constructor takes `quantization_config`, and raises UnknownFormat."""

    name: str
    reorders = False  # Whether a group's inputs may lie anywhere in a row.

    @abstractmethod
    def layout(self, layer: str) -> Layout | None:
        """By the config, for sizes and dummy weights. Real weights are read by what the files hold."""

    @abstractmethod
    def read(self, path: str, revision: str | None, skeleton: Any) -> tuple[Tensors, dict[str, Stored]]:
        """The plain tensors, and the quantised weights under the names that they would have unquantised."""


class TensorScheme(Scheme):
    """A format that adds tensors to an ordinary checkpoint's files."""

    def read(self, path: str, revision: str | None, skeleton: Any) -> tuple[Tensors, dict[str, Stored]]:
        tensors = read_tensors(path, revision)
        return tensors, self.claim(tensors)

    @abstractmethod
    def claim(self, tensors: Tensors) -> dict[str, Stored]:
        """Move the quantised weights out of `tensors`."""


def take(tensors: Tensors, prefix: str, required: Iterable[str], optional: Iterable[str] = ()) -> Tensors:
    """Remove and return the tensors with this prefix, by the rest of their names."""
    for name in required:
        if prefix + name not in tensors:
            raise ValueError(f"the tensor {prefix}{name} is missing")
    return {name: tensors.pop(prefix + name) for name in (*required, *optional) if prefix + name in tensors}


def prefixes(tensors: Tensors, ending: str) -> list[str]:
    return [name.removesuffix(ending) for name in tensors if name.endswith(ending)]


def is_listed(layer: str, names: Iterable[str] | None) -> bool:
    """Whether `modules_to_not_convert` names the layer or a module around it. A star is any layer's number."""
    return any(all(part in layer for part in name.split("*")) and _is_whole(layer, name) for name in names or ())


def _is_whole(layer: str, name: str) -> bool:
    """So that "mlp.gate" does not name "mlp.gate_proj"."""
    return f"{name.rpartition('*')[2].rstrip('.')}." in f"{layer}."


def spread(terms: Tensor, shape: tuple[int, int], blocks: Iterable[tuple[int, int]]) -> Tensor:
    """From a number for each block of a weight to [out, groups], in groups that divide its width.

    A block is a row, the whole, or one of `blocks`. The last in each direction may be cut short.
    """
    height, width = shape
    found = tuple(terms.shape) if terms.ndim == 2 else (terms.numel(), 1)
    for rows, columns in ((1, width), shape, *blocks):
        if found == (-(-height // rows), -(-width // columns)):
            group = math.gcd(width, columns)
            terms = terms.reshape(found).repeat_interleave(rows, 0).repeat_interleave(columns // group, 1)
            return terms[:height, : width // group].contiguous()
    raise ValueError(f"scales of shape {found} do not fit a weight of {shape} in the groups that the config names")


def fp8_matrix(values: Tensor, scales: Tensor) -> Matrix:
    """For scales as `spread` gives them."""
    if values.dtype != torch.float8_e4m3fn or not scales.is_floating_point():
        raise UnknownFormat(f"{values.dtype} weights with {scales.dtype} scales")
    if scales.shape[1] == 1:
        return Fp8Matrix(values.contiguous(), scales[:, 0].float())
    return GroupedMatrix(GroupedWeight("fp8", values.contiguous(), scales.float()))


def in_order(matrix: Matrix, order: Tensor | None) -> Matrix:
    return matrix if order is None else ReorderedMatrix(matrix, order)
