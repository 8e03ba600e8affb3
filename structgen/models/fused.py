"""Fused layers for the Llama-style families: nine kernel launches a layer.

transformers' modules keep their places, and still compute the same as these layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from structgen.models.attention import PagedStep
from structgen.models.lora import Adapters
from structgen.models.projections import Projections
from structgen_kernels import paged_attention, rms_norm, rope_and_store, silu_and_mul

_DENSE_FAMILIES = frozenset({"llama", "mistral", "phi3", "qwen2", "qwen3"})
_EXPERT_FAMILIES = frozenset({"mixtral", "qwen2_moe", "qwen3_moe"})

Reduce = Callable[[Tensor], Tensor]


def can_fuse(decoder: Any, *, plain_modules: bool) -> bool:
    """Whether FusedDecoder computes what this decoder does.

    Experts stay transformers' modules, so they qualify only with `plain_modules`: no adapters, no invariance.
    """
    config = decoder.config
    families = _DENSE_FAMILIES | _EXPERT_FAMILIES if plain_modules else _DENSE_FAMILIES
    return (
        config.model_type in families
        and type(decoder).__module__.startswith("transformers.models.")
        and config.hidden_act == "silu"
    )


class FusedDecoder:
    """The layers and final norm of a decoder that `can_fuse`."""

    def __init__(
        self,
        decoder: Any,
        settings: dict[int, dict[str, Any]],
        num_positions: int,
        projections: Projections,
        adapters: Adapters,
        invariant: bool,
        reduce: Reduce | None,
    ) -> None:
        def project(linears: Sequence[nn.Linear], partial_sum: bool = False) -> _Projection:
            return _Projection(linears, projections, adapters, reduce if partial_sum else None)

        self._layers = [
            _Layer(layer, settings[layer.self_attn.layer_idx], project, invariant) for layer in decoder.layers
        ]
        self._norm = _norm_arguments(decoder.norm)
        weight = decoder.norm.weight
        positions = torch.arange(num_positions, device=weight.device)[None]
        self._rotations = torch.cat(decoder.rotary_emb(weight, positions))  # [2, positions, head_dim]: cos, sin

    def __call__(self, embeddings: Tensor, step: PagedStep) -> Tensor:
        """[T, hidden] -> [T, hidden]. The embeddings become the residual stream and are overwritten."""
        cos, sin = self._rotations.index_select(1, step.batch.positions).unbind()
        adapters, wanted = step.batch.adapters, step.batch.wanted_rows
        *earlier, last = self._layers
        residual, update = embeddings, None
        for layer in earlier:
            update = layer.finish(layer.attend(update, residual, cos, sin, step), residual, adapters)
        attended = last.attend(update, residual, cos, sin, step)
        if wanted is not None:  # All keys and values are stored, so only the wanted rows need finishing.
            attended, residual = attended[wanted], residual[wanted]
            adapters = None if adapters is None else adapters[wanted]
        hidden = rms_norm(last.finish(attended, residual, adapters), *self._norm, residual)
        return hidden if wanted is None else embeddings.index_copy_(0, wanted, hidden)


class _Projection:
    """Linear layers that share an input, as one matrix product."""

    def __init__(
        self, linears: Sequence[Any], projections: Projections, adapters: Adapters, reduce: Reduce | None
    ) -> None:
        self._linear = projections.pack(linears)
        self._low_rank = adapters.stack(linears)
        self._reduce = reduce

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        y = self._linear(x)
        if adapters is not None and self._low_rank is not None:
            y += self._low_rank(x, adapters)
        return y if self._reduce is None else self._reduce(y)


class _Layer:
    def __init__(
        self, layer: Any, settings: dict[str, Any], project: Callable[..., _Projection], invariant: bool
    ) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._index = attention.layer_idx
        self._settings = settings
        self._invariant = invariant
        self._attention_norm = _norm_arguments(layer.input_layernorm)
        self._mlp_norm = _norm_arguments(layer.post_attention_layernorm)
        self._head_norms = [_norm_arguments(norm) for norm in _children(attention, "q_norm", "k_norm")]

        qkv = _children(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        self._head_dim = attention.head_dim
        query_heads = Projections.shape(attention.o_proj)[1] // self._head_dim
        kv_heads = (sum(Projections.shape(linear)[0] for linear in qkv) // self._head_dim - query_heads) // 2
        self._heads = (query_heads, kv_heads, kv_heads)
        self._qkv = project(qkv)
        self._output = project([attention.o_proj], partial_sum=True)

        self._experts = mlp if hasattr(mlp, "experts") else None
        if self._experts is None:
            self._gate_up = project(_children(mlp, "gate_up_proj", "gate_proj", "up_proj"))
            self._down = project([mlp.down_proj], partial_sum=True)

    def attend(self, update: Tensor | None, residual: Tensor, cos: Tensor, sin: Tensor, step: PagedStep) -> Tensor:
        """Add the previous layer's update to the residual, in place, and return the attention's result."""
        batch, adapters = step.batch, step.batch.adapters
        if update is None:
            x = rms_norm(residual, *self._attention_norm)
        else:
            x = rms_norm(update, *self._attention_norm, residual)

        rows = x.shape[0]
        q, k, v = self._qkv(x, adapters).view(rows, -1, self._head_dim).split_with_sizes(self._heads, 1)
        if self._head_norms:
            q = rms_norm(q.reshape(-1, self._head_dim), *self._head_norms[0]).view(q.shape)
            k = rms_norm(k.reshape(-1, self._head_dim), *self._head_norms[1]).view(k.shape)
        keys, values = step.pool.layers[self._index]
        rope_and_store(q, k, v, cos, sin, keys, values, batch.kv_rows)
        attended = paged_attention(q, keys, values, batch.attention, **self._settings, **step.kernel_options)
        return attended.reshape(rows, -1)

    def finish(self, attended: Tensor, residual: Tensor, adapters: Tensor | None) -> Tensor:
        """Add the attention's output to the residual, in place, and return the MLP's update. Works row by row."""
        x = rms_norm(self._output(attended, adapters), *self._mlp_norm, residual)
        if self._experts is not None:
            return self._experts(x[None])[0]
        return self._down(silu_and_mul(self._gate_up(x, adapters), invariant=self._invariant), adapters)


def _children(module: nn.Module, *names: str) -> list[Any]:
    return [getattr(module, name) for name in names if hasattr(module, name)]


def _norm_arguments(norm: Any) -> tuple[Tensor, float]:
    return norm.weight.detach(), norm.variance_epsilon
