"""The part of a fused layer through which tokens see each other: attention, or a recurrent layer in its place.

Each takes the normed [T, hidden] and returns the input of its `output` projection.
"""

from typing import Any

import torch
from torch import Tensor

from structgen.models.attention import PagedStep
from structgen.models.projections import Projections
from structgen.models.rotations import Angles
from structgen.models.sublayers import Parts, Projection, child, children
from structgen_kernels import causal_conv, gated_delta, paged_attention, rope_and_store
from structgen_kernels.fp8 import Fp8Rows
from structgen_kernels.layers import gated_rms_norm, sigmoid_gate
from structgen_kernels.pools import HeadNorms


class Attention:
    def __init__(self, module: Any, settings: dict[str, Any], parts: Parts) -> None:
        self._index, self._head_dim, self._settings = module.layer_idx, module.head_dim, settings
        self._head_norms = None
        if norms := [parts.norm(norm) for norm in children(module, "q_norm", "k_norm", "q_layernorm", "k_layernorm")]:
            self._head_norms = HeadNorms(norms[0].weight, *norms[1])

        qkv, output = children(module, "qkv_proj", "q_proj", "k_proj", "v_proj"), child(module, "o_proj", "out_proj")
        self._is_gated = parts.is_hybrid_qwen  # Each head's query is then followed by a gate for its result.
        query_heads = Projections.shape(output)[1] // self._head_dim * (2 if self._is_gated else 1)
        kv_heads = (sum(Projections.shape(linear)[0] for linear in qkv) // self._head_dim - query_heads) // 2
        self._heads = (query_heads, kv_heads, kv_heads)
        self.input, self.output = Projection(qkv, parts), Projection([output], parts)

    def __call__(self, x: Tensor | Fp8Rows, angles: Angles, step: PagedStep) -> Tensor:
        batch, (keys, values) = step.batch, step.pool.layers[self._index]
        merged = self.input(x, batch.adapters)
        q, k, v = merged.view(len(merged), -1, self._head_dim).split_with_sizes(self._heads, 1)
        q, gate = (q[:, ::2], q[:, 1::2]) if self._is_gated else (q, None)
        rope_and_store(q, k, v, *angles, keys, values, batch.kv_rows, self._head_norms)
        attended = paged_attention(q, keys, values, batch.attention, **self._settings, **step.kernel_options)
        return (attended if gate is None else sigmoid_gate(attended, gate)).flatten(1)


class DeltaNet:
    """Qwen's: a short convolution, the gated delta rule, and a gated norm of each head."""

    def __init__(self, module: Any, parts: Parts) -> None:
        self._index, self._invariant = module.layer_idx, parts.invariant
        self._key_heads, self._heads = module.num_k_heads, module.num_v_heads
        self._widths = (module.conv_dim, module.value_dim, self._heads, self._heads)
        self._conv = module.conv1d.weight.detach()[:, 0], module.conv1d.bias
        self._decay = module.A_log.detach(), module.dt_bias.detach()
        self._norm = module.norm.weight.detach(), module.norm.variance_epsilon
        self._order = _sorted_columns(module) if hasattr(module, "in_proj_qkvz") else None
        linears = children(module, *(f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")))
        self.input, self.output = Projection(linears, parts), Projection([module.out_proj], parts)

    def __call__(self, x: Tensor | Fp8Rows, angles: Angles, step: PagedStep) -> Tensor:
        batch, (inputs, states) = step.batch.states, step.states.layers[self._index]
        assert batch is not None
        merged = self.input(x, step.batch.adapters)
        if self._order is not None:
            merged = merged.index_select(1, self._order)
        qkv, gate, b, a = merged.split_with_sizes(self._widths, 1)
        qkv = causal_conv(qkv, *self._conv, inputs, batch, silu=True, invariant=self._invariant)
        qk, v = qkv.tensor_split([-gate.shape[1]], 1)
        q, k = qk.view(len(qk), 2, self._key_heads, -1).unbind(1)
        v = v.view(len(v), self._heads, -1)
        mixed = gated_delta(q, k, v, a, b, *self._decay, states, batch, invariant=self._invariant)
        return gated_rms_norm(mixed, gate.view(v.shape), *self._norm).flatten(1)


class ShortConv:
    """LFM2's: a convolution between two gates."""

    def __init__(self, module: Any, parts: Parts) -> None:
        self._index, self._invariant = module.layer_idx, parts.invariant
        self._conv = module.conv.weight.detach()[:, 0], module.conv.bias
        self.input, self.output = Projection([module.in_proj], parts), Projection([module.out_proj], parts)

    def __call__(self, x: Tensor | Fp8Rows, angles: Angles, step: PagedStep) -> Tensor:
        batch, (inputs,) = step.batch.states, step.states.layers[self._index]
        assert batch is not None
        before, after, values = self.input(x, step.batch.adapters).chunk(3, 1)
        mixed = causal_conv(before * values, *self._conv, inputs, batch, silu=False, invariant=self._invariant)
        return mixed.mul_(after)


def mixer_of(layer: Any, settings: dict[int, dict[str, Any]], parts: Parts) -> Attention | DeltaNet | ShortConv:
    if hasattr(layer, "self_attn"):
        return Attention(layer.self_attn, settings[layer.self_attn.layer_idx], parts)
    return DeltaNet(layer.linear_attn, parts) if hasattr(layer, "linear_attn") else ShortConv(layer.conv, parts)


def _sorted_columns(module: Any) -> Tensor:
    """Qwen3-Next interleaves its projections' outputs by head. These columns put them in Qwen3.5's order."""
    widths = [Projections.shape(linear)[0] for linear in (module.in_proj_qkvz, module.in_proj_ba)]
    columns = torch.arange(sum(widths), device=module.A_log.device)[None, None].split(widths, 2)
    return torch.cat([part.flatten() for part in module.fix_query_key_value_ordering(*columns)])
