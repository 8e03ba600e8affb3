"""What stands in for the `forward` of a module whose weights Projections has taken over."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen.models.matrices import Matrix, Product


def look_up(embedding: weakref.ref[Any], dtype: torch.dtype, ids: Tensor) -> Tensor:
    module: Any = embedding()
    if hasattr(module, "scalar_embed_scale"):  # Its own method would scale in the table's type.
        return F.embedding(ids, module.weight).to(dtype) * module.embed_scale.to(dtype)
    return type(module).forward(module, ids).to(dtype)


def multiply_unpacked(matrix: Matrix, bias: Tensor | None, x: Tensor) -> Tensor:
    """Slow, and only for the passes at start."""
    return F.linear(x, matrix.dense(x.dtype), bias)


def skip_experts(x: Tensor, *_routes: Tensor) -> Tensor:
    """For the survey at start, which reads only shapes."""
    return torch.zeros_like(x)


def multiply(product: Product, rows: slice, x: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():  # Bypass InvariantMode: our kernels have their own invariant form.
        return product(x)[..., rows].contiguous()
