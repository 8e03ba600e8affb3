# mypy: allow-untyped-defs
"""The gated delta rule for the kept tokens of long sequences, a chunk at a time, in 16-bit matrix products.

The first kernel works out for all chunks at once what does not depend on the state; see `_Terms` in recurrent.py.
The second carries each state through its chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import await_inputs, ceil_div, gpu_of, power_of_two
from structgen_kernels.layouts import StateBatch
from structgen_kernels.recurrent import CHUNK_TOKENS, NORM_EPS
from structgen_kernels.recurrent_plan_triton import CHUNK, LONG_TOKENS, STEP_INDICES, StepPlan

MAX_KEY_DIM = 128  # Wider tiles would not fit in a small GPU's shared memory.
SCAN_COLUMNS = 32  # Of a state, in one program.
SCAN_SEQS = 4  # Programs take further sequences by turns, because a graph would launch the idle ones too.
EPS = tl.constexpr(NORM_EPS)
_DOUBLINGS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)


@triton.jit
def gates(a, b, a_log, dt_bias):
    """The logarithm of the decay, and the share of the error that is written."""
    step = a.to(tl.float32) + dt_bias.to(tl.float32)
    small = tl.exp(-tl.abs(step))
    # 1 + small loses the digits of the slowest decays, which a long sequence would add up.
    log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small * (1 / 3))), tl.log(1 + small))
    return -tl.exp(a_log.to(tl.float32)) * (tl.maximum(step, 0) + log1p), 1 / (1 + tl.exp(-b.to(tl.float32)))


@triton.jit
def _inverse_lengths(x):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + EPS)


@triton.jit
def _invert(overlaps):
    """The inverse of the identity plus the strict lower triangle, from diagonal blocks of twice the size in each turn.

    No entry of it exceeds 1, so float16 serves. The shorter way through powers of the triangle is unstable.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -overlaps, 0.0))
    for level in tl.static_range(1, _DOUBLINGS):
        corners, blocks = tl.where(apart >> level == 1, overlaps, 0.0).to(tl.float16), inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks)
    return inverse


@triton.jit
def _terms_kernel(
    q, k, a, b, a_log, dt_bias, chunks, matrices, factors, q_token, q_head, k_token, k_head, a_token, b_token,
    HEADS: tl.constexpr, SHARERS: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_KEY: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    head, length = tl.program_id(0), tl.load(chunks + 2 * tl.program_id(1) + 1)
    if length == 0:
        return
    rows, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK_KEY)[None, :]
    tokens, live = tl.load(chunks + 2 * tl.program_id(1)).to(tl.int64) + rows, rows < length
    inside = live[:, None] & (dims < KEY_DIM)
    queries = tl.load(q + tokens[:, None] * q_token + head // SHARERS * q_head + dims, mask=inside, other=0)
    keys = tl.load(k + tokens[:, None] * k_token + head // SHARERS * k_head + dims, mask=inside, other=0)
    log_decay, beta = gates(
        tl.load(a + tokens * a_token + head, mask=live, other=0),
        tl.load(b + tokens * b_token + head, mask=live, other=0),
        tl.load(a_log + head),
        tl.load(dt_bias + head),
    )
    elapsed = tl.cumsum(tl.where(live, log_decay, 0.0), 0)
    whole = tl.sum(tl.where(rows == length - 1, elapsed, 0.0))
    q_scale, k_scale = _inverse_lengths(queries) * KEY_DIM**-0.5, _inverse_lengths(keys)
    own = factors + (tokens * HEADS + head) * 4
    tl.store(own, q_scale * tl.exp(elapsed), mask=live)
    tl.store(own + 1, k_scale * tl.exp(elapsed), mask=live)
    tl.store(own + 2, k_scale * tl.exp(whole - elapsed), mask=live)
    tl.store(own + 3, tl.exp(elapsed), mask=live)

    between = tl.exp(tl.where(rows[:, None] >= rows[None, :], elapsed[:, None] - elapsed[None, :], -float("inf")))
    solver = matrices + (tokens[:, None] * HEADS + head) * 2 * CHUNK + rows[None, :]
    scores = tl.dot(queries, tl.trans(keys)) * q_scale[:, None] * k_scale[None, :]
    tl.store(solver + CHUNK, scores * between, mask=live[:, None])
    overlaps = tl.dot(keys, tl.trans(keys)) * (beta * k_scale)[:, None] * k_scale[None, :]
    tl.store(solver, _invert(overlaps) * between * beta[None, :], mask=live[:, None])


@triton.jit(do_not_specialize_on_alignment=STEP_INDICES)
def _scan_kernel(
    q, k, v, states, out, matrices, factors, query_start, sources, targets, kept, long_seqs, counts,
    q_token, q_head, k_token, k_head, v_token, v_head, state_row,
    HEADS: tl.constexpr, SHARERS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    head, rows, dims = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = states + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns
    in_tile = (dims[:, None] < KEY_DIM) & (columns < VALUE_DIM)
    q += head // SHARERS * q_head
    k += head // SHARERS * k_head
    for index in range(tl.program_id(2), tl.load(counts + 1), tl.num_programs(2)):
        seq = tl.load(long_seqs + index)
        start, length = tl.load(query_start + seq).to(tl.int64), tl.load(kept + seq)
        state = tl.load(tile + tl.load(sources + seq).to(tl.int64) * state_row, mask=in_tile, other=0)
        for done in range(0, length, CHUNK):
            tokens, live = (start + done + rows)[:, None], (done + rows < length)[:, None]
            in_keys, in_values = live & (dims[None, :] < KEY_DIM), live & (columns < VALUE_DIM)
            queries = tl.load(q + tokens * q_token + dims[None, :], mask=in_keys, other=0)
            keys = tl.load(k + tokens * k_token + dims[None, :], mask=in_keys, other=0)
            values = tl.load(v + tokens * v_token + head * v_head + columns, mask=in_values, other=0)
            own = tokens * HEADS + head
            solver = tl.load(matrices + own * 2 * CHUNK + rows[None, :], mask=live, other=0)
            scores = tl.load(matrices + (own * 2 + 1) * CHUNK + rows[None, :], mask=live, other=0)
            q_from_start = tl.load(factors + own * 4, mask=live, other=0)
            k_from_start = tl.load(factors + own * 4 + 1, mask=live, other=0)
            k_to_end = tl.load(factors + own * 4 + 2, mask=live, other=0)
            decay = tl.load(factors + ((start + tl.minimum(done + CHUNK, length) - 1) * HEADS + head) * 4 + 3)

            rounded = state.to(keys.dtype)
            errors = values.to(tl.float32) - tl.dot(keys, rounded) * k_from_start
            written = tl.dot(solver, errors.to(keys.dtype)).to(keys.dtype)
            answers = tl.dot(scores, written, tl.dot(queries, rounded) * q_from_start)
            tl.store(out + own * VALUE_DIM + columns, answers, mask=in_values)
            state = tl.dot(tl.trans((keys * k_to_end).to(keys.dtype)), written, state * decay)
        tl.store(tile + tl.load(targets + seq).to(tl.int64) * state_row, state, mask=in_tile)


def can_chunk(k: Tensor) -> bool:
    return len(k) >= LONG_TOKENS and k.element_size() == 2 and k.shape[2] <= MAX_KEY_DIM


def run_chunks(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor,
    out: Tensor, batch: StateBatch, plan: StepPlan,
) -> None:  # fmt: skip
    """Write those tokens' rows of `out`, and their sequences' states."""
    (tokens, heads, value_dim), (key_heads, key_dim), gpu = v.shape, k.shape[1:], gpu_of(v.device)
    matrices = v.new_empty(tokens, heads, 2, CHUNK_TOKENS)  # Each token's row of the solver and of the scores.
    factors = v.new_empty(tokens, heads, 4, dtype=torch.float32)
    strides = (*q.stride()[:2], *k.stride()[:2])
    shape = {"HEADS": heads, "SHARERS": heads // key_heads, "KEY_DIM": key_dim, "BLOCK_KEY": power_of_two(key_dim, 16)}
    _terms_kernel[heads, tokens // LONG_TOKENS](
        q, k, a, b, a_log, dt_bias, plan.chunks, matrices, factors, *strides, a.stride(0), b.stride(0),
        **shape, **gpu.overlap,
    )  # fmt: skip
    _scan_kernel[ceil_div(value_dim, SCAN_COLUMNS), heads, min(tokens // LONG_TOKENS, SCAN_SEQS)](
        q, k, v, states, out, matrices, factors, batch.query_start, batch.sources, batch.targets, batch.kept,
        plan.long_seqs, plan.counts, *strides, *v.stride()[:2], states.stride(0),
        **shape, VALUE_DIM=value_dim, COLUMNS=SCAN_COLUMNS, num_stages=2 if gpu.is_hopper else 1, **gpu.overlap,
    )  # fmt: skip
