"""Fused row-wise layers. A row's result never depends on the other rows, bit for bit, unless `invariant` is False."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin

# GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@with_triton_twin
def rms_norm(
    x: Tensor,  # [..., hidden]
    weight: Tensor,  # [hidden]
    eps: float,
    residual: Tensor | None = None,  # like x; becomes residual + x in place, and that sum is what is normed
) -> Tensor:
    """Llama's RMS norm: normalise in float32, round to x's type, then multiply by the weight."""
    if residual is not None:
        x = residual.add_(x)
    wide = x.float()
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    inverse_rms = length.mul_(length).div_(x.shape[-1]).add_(eps).rsqrt_()
    return (wide * inverse_rms).to(x.dtype).mul_(weight)


@with_triton_twin
def silu_and_mul(gate_up: Tensor, *, invariant: bool = True) -> Tensor:
    """silu(gate) * up, where `gate_up` is [..., 2 * n] with the gate first."""
    gate, up = gate_up.chunk(2, dim=-1)
    if not invariant:
        return F.silu(gate).mul_(up)
    gate = gate.float()
    # torch's own silu rounds the tail of a vectorised loop differently from its body; exp does not.
    denominator = gate.neg().exp_().add_(1)
    return torch.div(gate, denominator, out=denominator).to(up.dtype).mul_(up)


@with_triton_twin
def gelu_and_mul(gate_up: Tensor, *, invariant: bool = True) -> Tensor:
    """As `silu_and_mul`, with the tanh form of GELU."""
    gate, up = gate_up.chunk(2, dim=-1)
    if not invariant:
        return F.gelu(gate, approximate="tanh").mul_(up)
    gate = gate.float()
    denominator = (gate * gate).mul_(GELU_CUBIC).add_(GELU_LINEAR).mul_(gate).neg_().exp_().add_(1)
    return torch.div(gate, denominator, out=denominator).to(up.dtype).mul_(up)


@with_triton_twin
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`rms_norm` of each head times silu(gate). Both are [T, heads, dim]."""
    gate = gate.float()
    return (gate / gate.neg().exp_().add_(1)).mul_(rms_norm(x, weight, eps)).to(x.dtype)


@with_triton_twin
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), for x of [T, heads, dim] and a gate that broadcasts to that."""
    return (x / gate.float().neg().exp_().add_(1)).to(x.dtype)
