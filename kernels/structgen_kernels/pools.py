"""Writing and reading paged key and value pools, [pages, page_size, kv_heads, dim].

Row r of a pool is offset r % page_size of page r // page_size. A pool may be a strided view whose last dimension is
dense, and may be float8_e4m3fn or float8_e5m2, or on a CPU float16.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.layers import rms_norm


class HeadNorms(NamedTuple):
    """The arguments of `rms_norm` for each head of the queries and of the keys."""

    q_weight: Tensor  # [dim]
    k_weight: Tensor
    eps: float


def _as_rows(pool: Tensor) -> Tensor | None:
    """The pool as [rows, kv_heads, dim], where its strides allow that without a copy."""
    return pool.flatten(0, 1) if pool.stride(0) == pool.shape[1] * pool.stride(1) else None


def read_rows(pool: Tensor, rows: Tensor | slice) -> Tensor:
    """[rows, kv_heads, dim]; a view where `rows` is a slice and the pool's pages adjoin."""
    flat = _as_rows(pool)
    if flat is not None:
        return flat[rows] if isinstance(rows, slice) else flat.index_select(0, rows)
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=pool.device)
    return pool[rows // pool.shape[1], rows % pool.shape[1]]


def _write_rows(pool: Tensor, rows: Tensor, values: Tensor) -> None:
    if pool.dtype != values.dtype and pool.dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16):
        limit = torch.finfo(pool.dtype).max  # An outlier must saturate: an infinite key would poison its sequence.
        values = values.clamp(-limit, limit)
    flat = _as_rows(pool)
    if flat is not None:
        flat.index_put_((rows,), values.to(pool.dtype))
    else:
        pool[rows // pool.shape[1], rows % pool.shape[1]] = values.to(pool.dtype)


@with_triton_twin
def store_kv(
    k: Tensor,  # [T, kv_heads, dim]
    v: Tensor,  # [T, kv_heads, v_dim]
    k_pool: Tensor,
    v_pool: Tensor,
    kv_rows: Tensor,  # [T] int32
) -> None:
    """Write each token's key and value to its row of the pools."""
    _write_rows(k_pool, kv_rows, k)
    _write_rows(v_pool, kv_rows, v)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    half = cos.shape[-1] // 2
    if x.shape[-1] > 2 * half:
        x = x[..., : 2 * half]
    first, second = x.split_with_sizes((half, half), -1)
    turned = torch.cat((-second, first), dim=-1).mul_(sin.unsqueeze(1))
    x.mul_(cos.unsqueeze(1)).add_(turned)


@with_triton_twin
def rope_and_store(
    q: Tensor,  # [T, heads, dim], rotated in place
    k: Tensor,  # [T, kv_heads, dim], unchanged
    v: Tensor,  # [T, kv_heads, v_dim]
    cos: Tensor,  # [T, rotary_dim]; dimensions from rotary_dim on are not rotated
    sin: Tensor,  # [T, rotary_dim]
    k_pool: Tensor,
    v_pool: Tensor,
    kv_rows: Tensor,  # [T] int32
    norms: HeadNorms | None = None,  # applied before the rotation
) -> None:
    """Apply half-split rotary embeddings to q and k, and store the rotated k and v."""
    if norms is None:
        both = torch.cat((q, k), dim=1)
    else:
        both = torch.cat((rms_norm(q, norms.q_weight, norms.eps), rms_norm(k, norms.k_weight, norms.eps)), dim=1)
    _rotate(both, cos, sin)
    rotated, k = both.split_with_sizes((q.shape[1], k.shape[1]), 1)
    q.copy_(rotated)
    _write_rows(k_pool, kv_rows, k)
    _write_rows(v_pool, kv_rows, v)
