# mypy: allow-untyped-defs
"""The Triton twins of recurrent.py. One program reads a part of a state and writes it, so that may happen in place."""

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import await_inputs, ceil_div, dense_rows, gpu_of, power_of_two
from structgen_kernels.layouts import StateBatch
from structgen_kernels.recurrent_chunks_triton import EPS, MAX_KEY_DIM, can_chunk, gates, run_chunks
from structgen_kernels.recurrent_plan_triton import LONG_TOKENS, STEP_INDICES, plan_step

CONV_TOKENS, CONV_CHANNELS = 8, 512
# A warp takes some columns of a state, so its sums need no barrier. Many move memory better, and few take less time a
# token. Measured on an H200.
FEW_COLUMNS, MANY_COLUMNS = 16, 32
STEP_SEQS = 32  # Programs take further sequences by turns, because a graph would launch the idle ones too.


@triton.jit
def _inputs(x, past, tokens, offsets, live, x_token, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """Those at negative offsets in their sequence come from its state."""
    values = tl.load(x + tokens * x_token, mask=live & (offsets >= 0), other=0)
    if past is not None:
        earlier = tl.load(past + (WIDTH - 1 + offsets) * CHANNELS, mask=live & (offsets < 0), other=0)
        values = tl.where(offsets < 0, earlier, values)
    return values


@triton.jit
def _convolve(
    x, past, weight, bias, channels, tokens, offsets, live, x_token,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    total = tl.zeros(live.shape, tl.float32)
    for back in tl.static_range(WIDTH):
        tap = tl.load(weight + channels * WIDTH + (WIDTH - 1 - back), mask=channels < CHANNELS, other=0)
        values = _inputs(x, past, tokens - back, offsets - back, live, x_token, CHANNELS, WIDTH)
        total = tl.fma(values.to(tl.float32), tl.broadcast_to(tap.to(tl.float32), live.shape), total)
    if bias is not None:
        total += tl.load(bias + channels, mask=channels < CHANNELS, other=0).to(tl.float32)
    return total / (1 + tl.exp(-total)) if SILU else total


@triton.jit(do_not_specialize=["num_seqs", "num_tokens"], do_not_specialize_on_alignment=STEP_INDICES)
def _conv_kernel(
    x, weight, bias, states, out, query_start, sources, targets, kept, offsets,
    num_seqs, num_tokens, x_token, state_row,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr, PAST: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The first programs each take a sequence's state and the tokens that see it. The rest share all other tokens."""
    await_inputs(OVERLAP)
    index, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inputs, inside = x + channels, channels < CHANNELS
    if index < num_seqs:
        start = tl.load(query_start + index).to(tl.int64)
        length = tl.load(query_start + index + 1) - start
        if length > 0:
            rows = tl.arange(0, PAST)[:, None]
            past = states + tl.load(sources + index).to(tl.int64) * state_row + channels
            in_state = inside & (rows < WIDTH - 1)
            early = in_state & (rows < length)
            first = _convolve(
                inputs, past, weight, bias, channels, start + rows, rows, early, x_token, CHANNELS, WIDTH, SILU
            )
            tl.store(out + (start + rows) * CHANNELS + channels, first, mask=early)
            last = tl.load(kept + index) - (WIDTH - 1) + rows
            state = _inputs(inputs, past, start + last, last, in_state, x_token, CHANNELS, WIDTH)
            tl.debug_barrier()  # No thread may overwrite what another has yet to read.
            target = states + tl.load(targets + index).to(tl.int64) * state_row
            tl.store(target + rows * CHANNELS + channels, state, mask=in_state)
    else:
        tokens = (index - num_seqs).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
        places = tl.load(offsets + tokens, mask=tokens < num_tokens, other=0)
        live = inside & (places >= WIDTH - 1)
        total = _convolve(inputs, None, weight, bias, channels, tokens, places, live, x_token, CHANNELS, WIDTH, SILU)
        tl.store(out + tokens * CHANNELS + channels, total, mask=live | (inside & (places < 0)))


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: StateBatch,
    *,
    silu: bool,
    invariant: bool = False,
) -> Tensor:
    """The kernel is invariant at no cost, so it needs no second form."""
    x, out, num_seqs, (channels, width) = dense_rows(x), x.new_empty(x.shape), len(batch.kept), weight.shape
    _conv_kernel[num_seqs + ceil_div(len(x), CONV_TOKENS), ceil_div(channels, CONV_CHANNELS)](
        x, weight.contiguous(), bias, states, out, batch.query_start, batch.sources, batch.targets, batch.kept,
        plan_step(batch, len(x)).offsets, num_seqs, len(x), x.stride(0), states.stride(0),
        CHANNELS=channels, WIDTH=width, SILU=silu, PAST=power_of_two(width - 1), TOKENS=CONV_TOKENS,
        BLOCK=CONV_CHANNELS, **gpu_of(x.device).overlap,
    )  # fmt: skip
    return out


@triton.jit
def _unit(x):
    wide = x.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide) + EPS))[:, None]


@triton.jit(do_not_specialize=["num_seqs", "num_tokens", "long_tokens"], do_not_specialize_on_alignment=STEP_INDICES)
def _step_kernel(
    q, k, v, a, b, a_log, dt_bias, states, out, query_start, sources, targets, kept, counts,
    num_seqs, num_tokens, long_tokens, q_token, q_head, k_token, k_head, v_token, v_head, a_token, b_token, state_row,
    HEADS: tl.constexpr, SHARERS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Token by token, with the state in registers. Of a long sequence only the guesses are left to do."""
    await_inputs(OVERLAP)
    head, dims = tl.program_id(1), tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = dims < KEY_DIM, columns < VALUE_DIM
    tile = states + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    in_tile = in_key[:, None] & in_value[None, :]
    own_q, own_k = q + head // SHARERS * q_head + dims, k + head // SHARERS * k_head + dims
    own_v, own_out = v + head * v_head + columns, out + head * VALUE_DIM + columns
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    num_owned = tl.load(query_start + num_seqs).to(tl.int64)
    for seq in range(tl.program_id(2), tl.load(counts), tl.num_programs(2)):
        start, end = tl.load(query_start + seq).to(tl.int64), tl.load(query_start + seq + 1).to(tl.int64)
        source, target, num_kept = tl.load(sources + seq), tl.load(targets + seq), tl.load(kept + seq)
        is_long = num_kept >= long_tokens
        first = tl.where(is_long, start + num_kept, start)
        if first < end:
            state = tl.load(tile + tl.where(is_long, target, source).to(tl.int64) * state_row, mask=in_tile, other=0)
            for token in range(first, end):
                query = tl.load(own_q + token * q_token, mask=in_key, other=0)
                key = tl.load(own_k + token * k_token, mask=in_key, other=0)
                value = tl.load(own_v + token * v_token, mask=in_value, other=0).to(tl.float32)
                log_decay, beta = gates(
                    tl.load(a + token * a_token + head), tl.load(b + token * b_token + head), rate, bias
                )
                unit_key = _unit(key)
                state *= tl.exp(log_decay)
                state += unit_key * (beta * (value - tl.sum(state * unit_key, 0)))[None, :]
                answer = tl.sum(state * _unit(query), 0) * KEY_DIM**-0.5
                tl.store(own_out + token * HEADS * VALUE_DIM, answer, mask=in_value)
                if token == start + num_kept - 1:
                    tl.store(tile + target.to(tl.int64) * state_row, state, mask=in_tile)
    for padding in range(num_owned + tl.program_id(2), num_tokens, tl.num_programs(2)):
        tl.store(own_out + padding * HEADS * VALUE_DIM, 0.0, mask=in_value)


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    batch: StateBatch,
    *,
    invariant: bool = False,
) -> Tensor:
    q, k, v, a, b, a_log, dt_bias = map(dense_rows, (q, k, v, a, b, a_log, dt_bias))
    (tokens, heads, value_dim), (key_heads, key_dim), num_seqs = v.shape, k.shape[1:], len(batch.kept)
    out, plan, long_tokens = v.new_empty(v.shape), plan_step(batch, tokens), tokens + 1
    if not invariant and can_chunk(k):
        run_chunks(q, k, v, a, b, a_log, dt_bias, states, out, batch, plan)
        long_tokens = LONG_TOKENS
    columns = MANY_COLUMNS if key_dim <= MAX_KEY_DIM and (invariant or num_seqs > STEP_SEQS) else FEW_COLUMNS
    _step_kernel[ceil_div(value_dim, columns), heads, min(num_seqs, STEP_SEQS)](
        q, k, v, a, b, a_log, dt_bias, states, out, batch.query_start, batch.sources, batch.targets, batch.kept,
        plan.counts, num_seqs, tokens, long_tokens,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], a.stride(0), b.stride(0), states.stride(0),
        HEADS=heads, SHARERS=heads // key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK_KEY=power_of_two(key_dim),
        COLUMNS=columns, num_warps=1, **gpu_of(v.device).overlap,
    )  # fmt: skip
    return out
