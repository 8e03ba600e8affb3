"""A tile of queries against a range of paged keys: the loop that both attention kernels run."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import power_of_two

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # The running maximum before any key; finite, so that differences are never NaN.


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    max_registers: int | None = None

    @property
    def options(self) -> dict[str, int]:
        """The launch's arguments."""
        cap = {"maxnreg": self.max_registers} if self.max_registers else {}
        return {"ROWS": self.rows, "KEYS": self.keys, "num_warps": self.warps, "num_stages": self.stages, **cap}


class Scoring(NamedTuple):
    """Both kernels' arguments, in their order. What is None is left out when they are compiled."""

    slopes: Tensor | None
    scale: float
    soft_cap: float | None
    window: int | None
    sinks: Tensor | None
    sees_until: Tensor | None


def head_blocks(dim: int, v_dim: int) -> dict[str, int]:
    """A head is read as MAIN + TAIL numbers, both powers of two."""
    main = max(16, power_of_two(dim + 1) // 2)
    tail = power_of_two(dim - main, 16) if dim > main else 0
    return {"DIM": dim, "V_DIM": v_dim, "MAIN": main, "TAIL": tail, "V_BLOCK": power_of_two(v_dim, 16)}


@triton.jit
def load_dims(rows, live, START: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr):
    """`live` says which rows may be read, or is None for all."""
    dims = START + tl.arange(0, BLOCK)[None, :]
    if live is None:
        if START + BLOCK > END:
            values = tl.load(rows[:, None] + dims, mask=dims < END, other=0.0)
        else:
            values = tl.load(rows[:, None] + dims)
    else:
        mask = live[:, None]
        if START + BLOCK > END:
            mask = mask & (dims < END)
        values = tl.load(rows[:, None] + dims, mask=mask, other=0.0)
    return values


@triton.jit
def load_queries(rows, live, k_pool, START: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr):
    """In the type that the products take. 8-bit keys widen to float16 in one instruction, and to bfloat16 in four."""
    values = load_dims(rows, live, START, BLOCK, END)
    if k_pool.dtype.element_ty.is_fp8() and values.dtype == tl.bfloat16:
        values = values.to(tl.float32).to(tl.float16)
    return values


@triton.jit
def merge_weights(top, other_top):
    new_top = tl.maximum(top, other_top)
    return new_top, tl.exp2(top - new_top), tl.exp2(other_top - new_top)


@triton.jit
def add_sink(acc, top, mass, sinks, heads, wanted):
    """Add each row's sink to a running softmax, if this is the one share of the row's keys that is `wanted` for it."""
    sink = tl.where(wanted, tl.load(sinks + heads).to(tl.float32) * LOG2_E, float("-inf"))
    top, old, new = merge_weights(top, sink)
    return acc * old[:, None], top, mass * old + new


@triton.jit
def normalise(acc, mass):
    return acc * tl.math.div_rn(1.0, tl.maximum(mass, 1e-30))


@triton.jit
def attend_keys(
    acc, top, mass, q_main, q_tail, positions, limits, start, end, pages, k_pool, v_pool,
    k_page, k_row, v_page, v_row, scale, soft_cap, slope, window,
    PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    V_BLOCK: tl.constexpr, LATENT: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Add keys start:end to a running softmax, in base 2. LATENT: the values are the keys' MAIN part.

    A row sees the keys below its limit. Without `limits` the range is whole blocks, which every row sees. Without
    `pages` the keys have been gathered: both pools are one tensor descriptor, with key 0 at rows `k_page` and `v_page`.
    """
    for block in range(start, end, KEYS):
        keys = block + tl.arange(0, KEYS)
        if pages is None:
            k = k_pool.load([k_page + block, 0])
        else:
            if limits is None:
                present: tl.constexpr = None
                page = tl.load(pages + keys // PAGE_SIZE).to(tl.int64)
            else:
                present = keys < end
                page = tl.load(pages + keys // PAGE_SIZE, mask=present, other=0).to(tl.int64)
            offset = (keys % PAGE_SIZE).to(tl.int64)
            k_rows = k_pool + page * k_page + offset * k_row
            k = load_dims(k_rows, present, 0, MAIN, DIM).to(q_main.dtype)
        scores = tl.dot(q_main, tl.trans(k), input_precision="ieee")
        if TAIL > 0:
            k_tail = load_dims(k_rows, present, MAIN, TAIL, DIM).to(q_main.dtype)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        if limits is None and soft_cap is None and slope is None:  # Scaling then shares an instruction with the shift.
            new_top = tl.maximum(top, tl.max(scores, 1) * (scale * LOG2_E))
            weights = tl.exp2(scores * (scale * LOG2_E) - new_top[:, None])
        else:
            if soft_cap is None:
                scores *= scale * LOG2_E
            else:
                scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * LOG2_E)
            distance = positions[:, None] - keys[None, :]
            if slope is not None:
                scores -= slope * distance.to(tl.float32)
            if limits is not None:
                visible = keys[None, :] < limits[:, None]
                if window is not None:
                    visible &= distance < window
                scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp2(scores - new_top[:, None])
        fade = tl.exp2(top - new_top)
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
        if LATENT:
            v = k
        elif pages is None:
            v = v_pool.load([v_page + block, 0])
        else:
            v = load_dims(v_pool + page * v_page + offset * v_row, present, 0, V_BLOCK, V_DIM).to(q_main.dtype)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
    return acc, top, mass
