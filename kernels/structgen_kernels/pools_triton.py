"""The Triton twins of pools.py."""

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.fp8_triton import to_e4m3
from structgen_kernels.launch_triton import await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.pools import HeadNorms

HEADS_PER_PROGRAM = 8
_E5M2_MAX = tl.constexpr(57344.0)


@triton.jit
def _write(pointers, values, mask):
    if pointers.dtype.element_ty == tl.float8e5:
        values = tl.clamp(values.to(tl.float32), -_E5M2_MAX, _E5M2_MAX)
    if pointers.dtype.element_ty == tl.float8e4nv:
        values = to_e4m3(values.to(tl.float32))
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def _read(source, dims, mask, gain, inverse_rms):
    """`source` is [heads, 1] pointers. With a gain, the numbers are rounded as `rms_norm` rounds them."""
    values = tl.load(source + dims, mask=mask, other=0)
    if gain is not None:
        normed = (values.to(tl.float32) * inverse_rms).to(values.dtype).to(tl.float32)
        values = (normed * tl.load(gain + dims, mask=mask, other=0).to(tl.float32)).to(values.dtype)
    return values


@triton.jit
def _place(
    source, target, live, cos, sin, gain, eps,
    DIM: tl.constexpr, HALF: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """Norm and rotate some heads on their way to `target`, which may be `source`."""
    dims, inverse_rms = tl.arange(0, BLOCK_DIM)[None, :], 1.0
    if gain is not None:
        whole = tl.load(source + dims, mask=live & (dims < DIM), other=0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(whole * whole, 1, keep_dims=True) / DIM + eps)
        tl.debug_barrier()  # No thread may overwrite what another has yet to sum.
    if HALF > 0:
        pairs = tl.arange(0, BLOCK_HALF)[None, :]
        mask = live & (pairs < HALF)
        low = _read(source, pairs, mask, gain, inverse_rms).to(tl.float32)
        high = _read(source, HALF + pairs, mask, gain, inverse_rms).to(tl.float32)
        cos_low = tl.load(cos + pairs, mask=mask, other=0).to(tl.float32)
        sin_low = tl.load(sin + pairs, mask=mask, other=0).to(tl.float32)
        cos_high = tl.load(cos + HALF + pairs, mask=mask, other=0).to(tl.float32)
        sin_high = tl.load(sin + HALF + pairs, mask=mask, other=0).to(tl.float32)
        _write(target + pairs, tl.fma(low, cos_low, -high * sin_low), mask)
        _write(target + HALF + pairs, tl.fma(high, cos_high, low * sin_high), mask)
    if 2 * HALF < DIM:
        rest = live & (2 * HALF + dims < DIM)
        _write(target + 2 * HALF + dims, _read(source, 2 * HALF + dims, rest, gain, inverse_rms), rest)


@triton.jit(do_not_specialize_on_alignment=["kv_rows"])
def _store_kernel(
    q, k, v, cos, sin, k_pool, v_pool, kv_rows, q_gain, k_gain, eps, heads, kv_heads,
    q_token, q_head, k_token, k_head, v_token, v_head, cos_token, sin_token,
    k_pool_page, k_pool_row, k_pool_head, v_pool_page, v_pool_row, v_pool_head,
    PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_HALF: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The second grid axis runs over blocks of heads: the keys', then the values', then the queries'."""
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    kv_blocks = tl.cdiv(kv_heads, HEADS)
    part = tl.minimum(tl.program_id(1) // kv_blocks, 2)
    head = ((tl.program_id(1) - part * kv_blocks) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    row = tl.load(kv_rows + token).to(tl.int64)
    page, offset = row // PAGE_SIZE, row % PAGE_SIZE
    cos += token * cos_token
    sin += token * sin_token
    if part == 0:
        key_row = k_pool + page * k_pool_page + offset * k_pool_row + head * k_pool_head
        key = k + token * k_token + head * k_head
        _place(key, key_row, head < kv_heads, cos, sin, k_gain, eps, DIM, HALF, BLOCK_DIM, BLOCK_HALF)
    elif part == 1:
        value_row = v_pool + page * v_pool_page + offset * v_pool_row + head * v_pool_head
        value = v + token * v_token + head * v_head
        _place(value, value_row, head < kv_heads, cos, sin, None, eps, V_DIM, 0, BLOCK_DIM, BLOCK_HALF)
    else:
        query = q + token * q_token + head * q_head
        _place(query, query, head < heads, cos, sin, q_gain, eps, DIM, HALF, BLOCK_DIM, BLOCK_HALF)


def rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    kv_rows: Tensor,
    norms: HeadNorms | None = None,
) -> None:
    rotated = dense_rows(q)
    k, v, cos, sin = map(dense_rows, (k, v, cos, sin))
    (tokens, kv_heads, dim), heads, half = k.shape, q.shape[1], cos.shape[1] // 2
    blocks = 2 * ceil_div(kv_heads, HEADS_PER_PROGRAM) + ceil_div(heads, HEADS_PER_PROGRAM)
    _store_kernel[tokens, blocks](
        rotated, k, v, cos, sin, k_pool, v_pool, kv_rows.contiguous(), *(norms or (None, None, 0.0)), heads, kv_heads,
        *rotated.stride()[:2], *k.stride()[:2], *v.stride()[:2], cos.stride(0), sin.stride(0),
        *k_pool.stride()[:3], *v_pool.stride()[:3],
        PAGE_SIZE=k_pool.shape[1], DIM=dim, V_DIM=v.shape[2], HALF=half, BLOCK_DIM=power_of_two(max(dim, v.shape[2])),
        BLOCK_HALF=power_of_two(half), HEADS=HEADS_PER_PROGRAM, num_warps=2, **gpu_of(k.device).overlap,
    )  # fmt: skip
    if rotated is not q:
        q.copy_(rotated)


def store_kv(k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor, kv_rows: Tensor) -> None:
    no_queries, no_angles = k[:, :0], k[:, 0, :0]
    rope_and_store(no_queries, k, v, no_angles, no_angles, k_pool, v_pool, kv_rows)
