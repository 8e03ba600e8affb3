"""From logits to one token a row: penalties, mask, bias, temperature, truncation and a seeded Gumbel draw.

Tokens rank by logit, and equal logits by lower id. Top-k, top-p and min-p each keep the top of that ranking.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.layouts import (
    FREQUENCY,
    HAS_BIAS,
    MIN_P,
    PRESENCE,
    REPETITION,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SamplerTables,
)
from structgen_kernels.noise import NOISE_SPAN, gumbel_noise

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]

NO_TOKEN = -1
LARGEST_LOGIT = 1e38  # An infinite logit counts as this, so that differences of logits are never NaN.
TEMPERATURE_RANGE = (1e-6, 1e30)  # Beyond these, float32 would turn some scaled logits into NaN.


def check_table_width(logits: Tensor, tables: SamplerTables) -> None:
    width = min(tables.counts.shape[1], tables.bias.shape[1])
    if logits.shape[1] > width:
        raise ValueError(f"logits: {logits.shape[1]} columns, but the sampler's tables have only {width}")


@with_triton_twin
def adjust_logits(
    logits: Tensor,  # [R, vocab] float, unchanged
    tables: SamplerTables,
    slots: Tensor,  # [R] int32, each row's row of the tables
    mask_rows: Tensor,  # [R] int32, each row's row of tables.masks, or -1
) -> Tensor:
    """A float32 copy of the logits after penalties, mask and bias, before temperature."""
    check_table_width(logits, tables)
    tokens = np.arange(logits.shape[1])
    adjusted = np.full(logits.shape, -np.inf, dtype=np.float32)
    for target, row, slot, mask_row in zip(
        adjusted, _on_host(logits.float()), slots.tolist(), mask_rows.tolist(), strict=True
    ):
        values, allowed = _keep_allowed(row, tokens, tables, mask_row)
        target[allowed] = _penalise_and_bias(values, allowed, tables, slot)
    return torch.from_numpy(adjusted).to(logits.device)


@with_triton_twin
def sample_tokens(
    logits: Tensor,  # [R, vocab] float, unchanged
    tables: SamplerTables,
    slots: Tensor,  # [R] int32, each row's row of the tables
    mask_rows: Tensor,  # [R] int32, each row's row of tables.masks, or -1
    positions: Tensor,  # [R] int32, which with the slot's seed keys the noise
    *,
    truncate: bool = True,  # False promises that each row is greedy or has no top-k, top-p or min-p
    adjusted: bool = False,  # True: penalties and bias are in the logits already; the mask still applies
    token_ids: Tensor | None = None,  # [C] int64, the tokens that the logits' columns stand for; not on a GPU
) -> Tensor:
    """Draw [R] int32 tokens; -1 for a row with nothing to draw or with a NaN among its allowed tokens."""
    check_table_width(logits, tables)
    if token_ids is None:
        tokens = np.arange(logits.shape[1])
    else:
        token_ids, order = token_ids.sort()
        tokens, logits = _on_host(token_ids), logits[:, order]
    drawn = []
    for row, slot, mask_row, position in zip(
        _on_host(logits.float()), slots.tolist(), mask_rows.tolist(), positions.tolist(), strict=True
    ):
        values, allowed = _keep_allowed(row, tokens, tables, mask_row)
        if not adjusted:
            values = _penalise_and_bias(values, allowed, tables, slot)
        drawn.append(_draw(values, allowed, tables.params[slot].tolist(), int(tables.seeds[slot]), position))
    return torch.tensor(drawn, dtype=torch.int32, device=logits.device)


def _on_host(tensor: Tensor) -> NDArray:
    return tensor.numpy(force=True)


def _keep_allowed(values: Floats, tokens: Ids, tables: SamplerTables, mask_row: int) -> tuple[Floats, Ids]:
    """The values and ids of those of `tokens`, which ascend, that the mask allows."""
    if mask_row < 0 or len(tokens) == 0:
        return values, tokens
    octets = _on_host(tables.masks[mask_row].contiguous()).view(np.uint8)
    allowed = np.unpackbits(octets, count=tokens[-1] + 1, bitorder="little").view(np.bool_)
    if len(allowed) != len(tokens):
        allowed = allowed[tokens]
    return values[allowed], tokens[allowed]


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _penalise_and_bias(values: Floats, tokens: Ids, tables: SamplerTables, slot: int) -> Floats:
    params = _on_host(tables.params[slot])
    if params[FREQUENCY] != 0 or params[PRESENCE] != 0 or params[REPETITION] != 1:
        counts = _on_host(tables.counts[slot])[tokens]
        seen = np.flatnonzero(counts > 0)
        lowered = values[seen] - (params[FREQUENCY] * counts[seen].astype(np.float32) + params[PRESENCE])
        values = values.copy()
        values[seen] = np.where(lowered < 0, lowered * params[REPETITION], lowered / params[REPETITION])
    if params[HAS_BIAS]:
        values = values + _on_host(tables.bias[slot])[tokens]
    return values


@np.errstate(over="ignore", invalid="ignore")
def _draw(values: Floats, tokens: Ids, params: list[float], seed: int, position: int) -> int:
    if len(values) == 0 or not values.max() > -np.inf:  # The maximum is NaN if any value is.
        return NO_TOKEN
    top_k, top_p = params[TOP_K] if params[TOP_K] > 0 else math.inf, params[TOP_P]
    if top_k == 1:
        return int(tokens[values.argmax()])
    values = np.minimum(values, LARGEST_LOGIT)
    gaps = (values - values.max()) / np.float32(np.clip(params[TEMPERATURE], *TEMPERATURE_RANGE))
    mass_limit = top_p * float(np.exp(gaps).sum(dtype=np.float64)) if top_p < 1 else math.inf
    near = np.flatnonzero(gaps >= _lowest_useful_gap(gaps, top_k, top_p, params[MIN_P]))
    values, gaps, tokens = values[near], gaps[near], tokens[near]
    scores = gaps + gumbel_noise(seed, position, tokens)
    # Try the best score. If truncation drops that token it drops all that rank lower too, so go on among the rest.
    while True:
        best = scores.argmax()
        above = values > values[best]
        above[:best] |= values[:best] == values[best]
        if np.count_nonzero(above) < top_k and (top_p >= 1 or np.exp(gaps[above]).sum(dtype=np.float64) <= mass_limit):
            return int(tokens[best])
        values, gaps, tokens, scores = values[above], gaps[above], tokens[above], scores[above]


def _lowest_useful_gap(gaps: Floats, top_k: float, top_p: float, min_p: float) -> float:
    """A log-probability, relative to the best token's, below which no token can be drawn. Exact for min-p."""
    floors = [-NOISE_SPAN]
    if min_p > 0:
        floors.append(math.log(min_p))
    if top_p < 1:
        floors.append(math.log((1 - top_p) / len(gaps)))  # Tokens below this hold under 1 - top_p between them.
    if top_k < len(gaps):
        floors.append(float(np.partition(gaps, -int(top_k))[-int(top_k)]))
    return max(floors)
