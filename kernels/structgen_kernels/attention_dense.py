"""Attention over dense float32 blocks, for the torch path.

q is [G, kv_heads, R, dim], k and v are [G, kv_heads, K, dim or v_dim], and the bias broadcasts to the scores'
[G, kv_heads, R, K]. Each function returns the result and the log of each row's softmax denominator.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_SCORES = 1 << 24  # The most attention scores that `_unfused` holds at once.


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *, scale: float, soft_cap: float | None, dim_step: int = 1
) -> tuple[Tensor, Tensor]:
    v_dim = v.shape[-1]
    dim = -(-max(q.shape[-1], v_dim) // dim_step) * dim_step
    if not q.shape[-1] == v_dim == dim:
        q, k, v = (x if x.shape[-1] == dim else F.pad(x, (0, dim - x.shape[-1])) for x in (q, k, v))
    if soft_cap or not q.is_cpu:
        out, log_mass = _unfused(q, k, v, bias, scale, soft_cap)
    else:  # The one entry point of torch's CPU flash attention that also returns the denominators.
        out, log_mass = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
    return out if v_dim == dim else out[..., :v_dim], log_mass


def invariant_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *, scale: float, soft_cap: float | None
) -> tuple[Tensor, Tensor]:
    """As `dense_attention`, but each of the G results is the same, bit for bit, whatever G is.

    A BLAS's rounding depends on its operands' alignment and its number of threads. Padding rows to multiples of 8 and
    dimensions to multiples of 16 aligns every operand, and each thread's scratch space, to 64 bytes. torch keeps the
    BLAS to one thread only when G * kv_heads is at least 2, so a single one is padded to two.
    """
    count, kv_heads, height, _ = q.shape
    padding = (0, 0, 0, -height % 8, 0, 0, 0, int(count * kv_heads == 1))
    if count * kv_heads == 1:
        k, v = (x.expand(2, -1, -1, -1) for x in (k, v))
    bias = None if bias is None else F.pad(bias, padding)
    q = F.pad(q, padding).contiguous()
    out, log_mass = dense_attention(q, k, v, bias, scale=scale, soft_cap=soft_cap, dim_step=16)
    return out[:count, :, :height], log_mass[:count, :, :height]


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, soft_cap: float | None
) -> tuple[Tensor, Tensor]:
    """One of the G at a time, since a batched product's rounding may depend on the size of the batch."""
    out, log_mass = q.new_empty(q.shape), q.new_empty(q.shape[:3])
    step = max(1, MAX_SCORES // (k.shape[1] * k.shape[2]))
    for index in range(len(q)):
        for start in range(0, q.shape[2], step):
            rows = (index, slice(None), slice(start, start + step))
            scores = torch.bmm(q[rows], k[index].mT).mul_(scale)
            if soft_cap:
                scores.div_(soft_cap).tanh_().mul_(soft_cap)
            if bias is not None:
                scores += bias[rows]
            out[rows], log_mass[rows] = torch.bmm(scores.softmax(-1), v[index]), scores.logsumexp(-1)
    return out, log_mass
