"""Fused layers for the Llama-style families, for Gemma and for experts.

transformers' modules keep their places, and still compute the same as these layers.
"""

from typing import Any

import torch
from torch import Tensor

from structgen.models.attention import PagedStep
from structgen.models.lora import Adapters
from structgen.models.parallel.sharding import Shard
from structgen.models.projections import Projections
from structgen.models.sublayers import GatedMlp, MixtureMlp, Parts, Projection, children
from structgen_kernels import paged_attention, rope_and_store
from structgen_kernels.pools import HeadNorms

_SILU_FAMILIES = frozenset({"llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"})
_GEMMA_FAMILIES = frozenset({"gemma2", "gemma3_text"})


def can_fuse(decoder: Any) -> bool:
    """Whether FusedDecoder computes what this decoder does."""
    config = decoder.config
    if not type(decoder).__module__.startswith("transformers.models."):
        return False
    if config.model_type in _GEMMA_FAMILIES:
        return config.hidden_activation == "gelu_pytorch_tanh"
    return config.model_type in _SILU_FAMILIES and config.hidden_act == "silu"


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
        shard: Shard | None,
    ) -> None:
        parts = Parts(projections, adapters, shard, invariant, decoder.config.model_type in _GEMMA_FAMILIES)
        # Gemma 3 has a RoPE for each type of layer. The type is then a further argument of the rotary module.
        kinds = [(kind,) for kind in decoder.config.layer_types] if hasattr(decoder.rotary_emb, "layer_types") else []
        kinds = kinds or [()] * len(decoder.layers)
        ropes = list(dict.fromkeys(kinds))
        self._layers = [
            _Layer(layer, settings[layer.self_attn.layer_idx], ropes.index(kind), parts)
            for layer, kind in zip(decoder.layers, kinds, strict=False)
        ]
        self._norm = parts.norm(decoder.norm)
        weight = decoder.norm.weight
        positions = torch.arange(num_positions, device=weight.device)[None]
        # [ropes, 2, positions, head_dim]: cos, sin
        self._rotations = torch.stack([torch.cat(decoder.rotary_emb(weight, positions, *kind)) for kind in ropes])

    def __call__(self, embeddings: Tensor, step: PagedStep) -> Tensor:
        """[T, hidden] -> [T, hidden]. The embeddings become the residual stream and are overwritten."""
        angles = [rope.unbind() for rope in self._rotations.index_select(2, step.batch.positions)]
        adapters, wanted = step.batch.adapters, step.batch.wanted_rows
        *earlier, last = self._layers
        residual, update = embeddings, None
        for layer in earlier:
            update = layer.finish(layer.attend(update, residual, angles, step), residual, adapters)
        attended = last.attend(update, residual, angles, step)
        if wanted is not None:  # All keys and values are stored, so only the wanted rows need finishing.
            attended, residual = attended[wanted], residual[wanted]
            adapters = None if adapters is None else adapters[wanted]
        hidden = self._norm(last.finish(attended, residual, adapters), residual)
        return hidden if wanted is None else embeddings.index_copy_(0, wanted, hidden)


class _Layer:
    def __init__(self, layer: Any, settings: dict[str, Any], rope: int, parts: Parts) -> None:
        attention = layer.self_attn
        self._index = attention.layer_idx
        self._settings = settings
        self._rope = rope
        self._attention_norm = parts.norm(layer.input_layernorm)
        # Gemma also norms what each sublayer gives, and calls the first of those norms as others do the MLP's.
        self._mlp_norm = parts.norm(
            layer.pre_feedforward_layernorm if parts.is_gemma else layer.post_attention_layernorm
        )
        self._after_attention = parts.norm(layer.post_attention_layernorm) if parts.is_gemma else None
        self._after_mlp = parts.norm(layer.post_feedforward_layernorm) if parts.is_gemma else None
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            self._head_norms = HeadNorms(parts.norm(attention.q_norm).weight, *parts.norm(attention.k_norm))

        qkv = children(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        self._head_dim = attention.head_dim
        query_heads = Projections.shape(attention.o_proj)[1] // self._head_dim
        kv_heads = (sum(Projections.shape(linear)[0] for linear in qkv) // self._head_dim - query_heads) // 2
        self._heads = (query_heads, kv_heads, kv_heads)
        self._qkv = Projection(qkv, parts)
        self._output = Projection([attention.o_proj], parts)
        self._mlp = (MixtureMlp if hasattr(layer.mlp, "experts") else GatedMlp)(layer.mlp, parts)

    def attend(
        self, update: Tensor | None, residual: Tensor, angles: list[tuple[Tensor, ...]], step: PagedStep
    ) -> Tensor:
        """Add the previous layer's update to the residual, in place, and return the attention's result."""
        batch, rows, rounded = step.batch, residual.shape[0], self._qkv.takes_rounded
        if update is None:
            x = self._attention_norm(residual, None, rounded)
        else:
            x = self._attention_norm(update, residual, rounded)
        q, k, v = self._qkv(x, batch.adapters).view(rows, -1, self._head_dim).split_with_sizes(self._heads, 1)
        (cos, sin), (keys, values) = angles[self._rope], step.pool.layers[self._index]
        rope_and_store(q, k, v, cos, sin, keys, values, batch.kv_rows, self._head_norms)
        attended = paged_attention(q, keys, values, batch.attention, **self._settings, **step.kernel_options)
        return attended.reshape(rows, -1)

    def finish(self, attended: Tensor, residual: Tensor, adapters: Tensor | None) -> Tensor:
        """Add the attention's output to the residual, in place, and return the MLP's update. Works row by row."""
        update = self._output(attended, adapters)
        if self._after_attention:
            update = self._after_attention(update)
        update = self._mlp(self._mlp_norm(update, residual, self._mlp.takes_rounded), adapters)
        return self._after_mlp(update) if self._after_mlp else update
