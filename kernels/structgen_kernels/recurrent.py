"""Recurrent layers over a flat batch: a short causal convolution, and the gated delta rule.

Both read and write pools of states, whose rows must each be contiguous, as StateBatch says. Tokens that belong to no
sequence come out finite. With `invariant`, a sequence's outputs and state are the same, bit for bit, in any batch and
however it is cut into steps.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin
from structgen_kernels.layouts import StateBatch
from structgen_kernels.recurrent_plan import plan_chunks, plan_windows

CHUNK_TOKENS = 64
NORM_EPS = 1e-6
_NEGLIGIBLE_DECAY = -40.0  # Smaller factors become zero, because their products would be denormal and so slow.


@with_triton_twin
def causal_conv(
    x: Tensor,  # [T, channels]
    weight: Tensor,  # [channels, width]; the last column is for the token itself
    bias: Tensor | None,  # [channels]
    states: Tensor,  # [rows, width - 1, channels], each sequence's last inputs, oldest first
    batch: StateBatch,
    *,
    silu: bool,
    invariant: bool = False,
) -> Tensor:
    """Convolve each channel along its sequence, in float32."""
    windows = plan_windows(batch, len(x), weight.shape[1])
    inputs = torch.cat((x, states.index_select(0, windows.sources).flatten(0, 1)))
    states[windows.targets] = inputs[windows.remembered]
    total = torch.zeros(x.shape, device=x.device)
    for rows, tap in zip(windows.taps, weight.T.float().contiguous(), strict=True):
        total += inputs.index_select(0, rows).float().mul_(tap)
    if bias is not None:
        total += bias
    if silu:
        total = total.div_(total.neg().exp_().add_(1)) if invariant else F.silu(total, inplace=True)
    return total.to(x.dtype)


@with_triton_twin
def gated_delta(
    q: Tensor,  # [T, key_heads, key_dim]
    k: Tensor,  # [T, key_heads, key_dim]
    v: Tensor,  # [T, heads, value_dim]; consecutive heads share a key head
    a: Tensor,  # [T, heads]
    b: Tensor,  # [T, heads]
    a_log: Tensor,  # [heads]
    dt_bias: Tensor,  # [heads]
    states: Tensor,  # [rows, heads, key_dim, value_dim] float32
    batch: StateBatch,
    *,
    invariant: bool = False,
) -> Tensor:
    """Return [T, heads, value_dim]. With q and k brought to unit length, each token does this to a head's state S:

    S *= exp(-exp(a_log) * softplus(a + dt_bias))
    S += outer(k, sigmoid(b) * (v - k @ S))
    out = q @ S / sqrt(key_dim)
    """
    plan = plan_chunks(batch, 1 if invariant else CHUNK_TOKENS)
    # torch's softplus and sigmoid round the tail of a vectorised loop differently from its body.
    step = a.float() + dt_bias
    log_decay = step.abs().neg_().exp_().log1p_().add_(step.clamp(min=0)).mul_(-a_log.float().exp())
    beta = b.float().neg().exp_().add_(1).reciprocal_()
    inputs = (_unit(q).mul_(q.shape[-1] ** -0.5), _unit(k), v.float(), log_decay, beta)
    terms = {length: _chunk_terms(*(x[rows].transpose(1, 2) for x in inputs)) for length, rows in plan.rows.items()}

    out = v.new_zeros(v.shape)
    by_head = out.transpose(0, 1)
    for source, target, chunks in plan.sequences:
        state = states[source]
        for chunk in chunks:
            own = terms[chunk.length][chunk.place]
            recalled, answered = own.probes.bmm(state).chunk(2, 1)
            written = own.solver.bmm(own.values - recalled)
            by_head[:, chunk.start : chunk.start + chunk.length] = answered.baddbmm(own.scores, written)
            if chunk.is_kept or chunk is not chunks[-1]:
                state = torch.mul(state, own.decay, out=states[target] if chunk.is_kept else None)
                state.baddbmm_(own.keys, written)
    return out


class _Terms(NamedTuple):
    """All that a chunk of n tokens can work out before it knows the state. Each has the heads first."""

    probes: Tensor  # [2 * n, key_dim] keys, then queries, decayed from the chunk's start
    values: Tensor  # [n, value_dim]
    solver: Tensor  # [n, n] turns the old state's errors into what each token writes
    scores: Tensor  # [n, n] how much each query reads of those writes
    keys: Tensor  # [key_dim, n] decayed to the chunk's end
    decay: Tensor  # [1, 1] over the whole chunk


def _chunk_terms(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> list[_Terms]:
    """The arguments are [chunks, heads or key heads, n, ...]."""
    length, sharers = q.shape[2], v.shape[1] // k.shape[1]
    q, k = q.repeat_interleave(sharers, 1), k.repeat_interleave(sharers, 1)
    elapsed = log_decay.cumsum(-1).unsqueeze(-1)
    since_start, solver = _factor(elapsed), beta.unsqueeze(-2)
    if length == 1:
        scores, keys = (q * k).sum(-1, keepdim=True), k
    else:
        between = _factor((elapsed - elapsed.mT).clamp_(max=0)).tril_()
        overlaps, identity = (k @ k.mT).mul_(beta.unsqueeze(-1)), torch.eye(length, device=k.device)
        # Decay scales the system's rows and columns by inverse factors, so it can wait until after the solving.
        solver = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * between * solver
        scores, keys = (q @ k.mT).mul_(between), k * between[..., -1:, :].mT
    probes = torch.cat((k * since_start, q * since_start), 2)
    return list(map(_Terms, probes, v, solver, scores, keys.mT, since_start[..., -1:, :]))


def _factor(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay, _NEGLIGIBLE_DECAY, -torch.inf).exp_()


def _unit(x: Tensor) -> Tensor:
    x = x.float()
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x * length.mul_(length).add_(NORM_EPS).rsqrt_()
