"""Chooses between our matrix product and cuBLAS's, which is faster with many rows.

Most of cuBLAS's kernels sum the inner dimension in order, as ours does. Which one runs depends on the operands' shapes
and alignment and not on their values. So the batch-invariant product may use cuBLAS at any shape where one trial shows
that it equals our kernel bit for bit.
"""

from collections.abc import Callable, Hashable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels.launch_triton import dense_rows, gpu_of
from structgen_kernels.linear_triton import PART_ALIGNMENT, choose_tile, count_parts, sum_planes, tiled_product

FEW_ROWS = 64  # Up to this many rows our product beats cuBLAS on Hopper, so it is used even without invariance.
_SOME_ROWS = 320  # Up to this many, cuBLAS is faster on a narrow weight if the inner dimension is cut in two.
_ALIGNMENT = 256  # Bytes. cuBLAS picks its kernel by the operands' alignment, up to this.
_TELLING_DIFFERENCES = 32  # A trial counts only if a wrong order of summation changes this many of its outputs.
_REORDERED_ROWS = 128

_verdicts: dict[Hashable, bool] = {}


def choose_product(weight: Tensor, bias: Tensor | None, invariant: bool) -> Callable[[Tensor], Tensor]:
    gpu = gpu_of(weight.device)
    is_tuned_for = gpu.is_hopper and weight.element_size() == 2 and weight.is_contiguous()
    if not invariant and not (is_tuned_for and weight.shape[1] % 128 == 0):
        return partial(F.linear, weight=weight, bias=bias)
    weight, parts = dense_rows(weight), count_parts(weight, gpu)
    splits_evenly = parts == 1 or weight.shape[1] % (parts * PART_ALIGNMENT) == 0
    may_try_library = is_tuned_for and splits_evenly and _is_plain(weight) and (bias is None or _is_plain(bias))

    def product(x: Tensor) -> Tensor:
        if x.shape[1] != weight.shape[1] or x.dtype != weight.dtype:
            raise ValueError(f"x: expected {weight.shape[1]} columns of {weight.dtype}, got {x.shape[1]} of {x.dtype}")
        if len(x) > FEW_ROWS and not invariant:
            in_halves = may_try_library and parts == 2 and len(x) <= _SOME_ROWS and x.is_contiguous()
            return library_product(x, weight, bias, 2 if in_halves else 1)
        if len(x) > FEW_ROWS and may_try_library and _is_plain(x) and library_agrees(len(x), weight, bias, parts):
            return library_product(x, weight, bias, parts)
        return _own_product(x, weight, bias, parts)

    return product


def library_product(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
    """The same parts of the inner dimension as in `tiled_product`, each by cuBLAS."""
    if parts == 1:
        return F.linear(x, weight, bias)
    left, right = x.view(len(x), parts, -1).transpose(0, 1), weight.view(len(weight), parts, -1).permute(1, 2, 0)
    return sum_planes(torch.bmm(left, right, out_dtype=torch.float32), bias, x.dtype)


def library_agrees(rows: int, weight: Tensor, bias: Tensor | None, parts: int) -> bool:
    """Whether cuBLAS equals our kernel bit for bit at this shape, by one trial.

    The trial waits for the device, which a graph capture forbids, so during one an untried shape gives False.
    """
    key = (rows, weight.shape, weight.dtype, weight.device, bias is None, parts)
    if key not in _verdicts:
        if torch.cuda.is_current_stream_capturing():
            return False
        x = weight.new_empty(rows, weight.shape[1]).normal_(generator=torch.Generator(weight.device))
        expected = _own_product(x, weight, bias, parts)
        reordered = _own_product(x[:_REORDERED_ROWS], weight, bias, 2 * parts)
        differences = torch.count_nonzero(reordered != expected[:_REORDERED_ROWS])
        agrees = torch.equal(library_product(x, weight, bias, parts), expected)
        _verdicts[key] = agrees and int(differences) >= _TELLING_DIFFERENCES
    return _verdicts[key]


def _own_product(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
    return tiled_product(x, weight, bias, parts, choose_tile(len(x), weight, gpu_of(weight.device)))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
