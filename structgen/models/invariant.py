"""Batch invariance for transformers' own modules: a row's result is the same, bit for bit, in any batch.

Three kinds of torch function round a row differently when its neighbours change: matrix products, which pick
an algorithm by shape; means on a GPU, which split a row among more threads in a small batch; and activations and
complex products on a CPU, which finish a vector with scalar code. InvariantMode replaces each with one that does not.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from structgen_kernels import PackedLinear


class InvariantMode(TorchFunctionMode):
    """Reusable until a weight changes, since it keeps the weights packed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        self._packed: dict[tuple[Any, ...], PackedLinear] = {}
        self._replacements: dict[Any, Callable[..., Tensor]] = {
            nn.functional.linear: self._linear,
            torch.addmm: self._addmm,
            torch.bmm: self._matmul,
            torch.matmul: self._matmul,
            Tensor.matmul: self._matmul,
            Tensor.mean: _mean,
        }
        if next(model.parameters()).device.type == "cpu":
            self._replacements |= {
                nn.functional.silu: _silu,
                nn.functional.gelu: _gelu,
                torch.sigmoid: sigmoid,
                Tensor.sigmoid: sigmoid,
                Tensor.mul: _multiply,
            }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        key = (weight.data_ptr(), weight.shape, weight.stride())
        linear = self._packed.get(key)
        if linear is None:
            linear = PackedLinear(weight.detach().contiguous(), invariant=True)
            if weight.untyped_storage().data_ptr() in self._weights:  # Not a temporary, whose address recurs.
                self._packed[key] = linear
        y = linear(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], len(weight))
        return y if bias is None else y + bias

    def _addmm(self, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._linear(x, weight.T, bias)

    def _matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim == 2:
            return self._linear(x, weight.T)
        if x.shape[-1] == 1:  # An outer product sums nothing.
            return x * weight
        return torch.stack([self._matmul(rows, matrix) for rows, matrix in zip(x, weight, strict=True)])


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if dim not in (-1, x.ndim - 1) or options:
        return torch.mean(x, dim, keepdim, **options)
    # Layer norm gives each row to one block of threads, whatever the batch, and returns the rows' means.
    means = torch.native_layer_norm(x, x.shape[-1:], None, None, 1.0)[1].to(x.dtype)
    return means if keepdim else means.squeeze(-1)


def _multiply(x: Tensor, y: Any) -> Tensor:
    if not (x.is_complex() and torch.is_tensor(y) and y.is_complex()):
        return torch.mul(x, y)
    return torch.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def sigmoid(x: Tensor) -> Tensor:
    return (1 / (1 + torch.exp(-x.float()))).to(x.dtype)


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    y = x * sigmoid(x)
    return x.copy_(y) if inplace else y


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    wide = x.float()
    if approximate == "tanh":
        gate = torch.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        gate = torch.erf(wide * math.sqrt(0.5))
    return (0.5 * wide * (1 + gate)).to(x.dtype)
