"""Fused layers for the Llama-style families, for Gemma, for experts and for recurrent layers beside attention.

transformers' modules keep their places, and still compute the same as these layers.
"""

from typing import Any

from torch import Tensor

from structgen.models.attention import PagedStep
from structgen.models.lora import Adapters
from structgen.models.mixers import mixer_of
from structgen.models.parallel.sharding import Shard
from structgen.models.projections import Projections
from structgen.models.rotations import Angles, Rotations
from structgen.models.sublayers import GatedMlp, MixtureMlp, Parts, child

_LLAMA_FAMILIES = frozenset({"llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"})
_QWEN_VL_FAMILIES = frozenset({"qwen2_5_vl_text", "qwen2_vl_text", "qwen3_vl_moe_text", "qwen3_vl_text"})
_HYBRID_QWEN_FAMILIES = frozenset({"qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"})
_SILU_FAMILIES = _LLAMA_FAMILIES | _QWEN_VL_FAMILIES | _HYBRID_QWEN_FAMILIES
_GEMMA_FAMILIES = frozenset({"gemma2", "gemma3_text"})
_LFM_FAMILIES = frozenset({"lfm2", "lfm2_moe"})  # Their activation is not a setting.


def can_fuse(decoder: Any) -> bool:
    """Whether FusedDecoder computes what this decoder does."""
    config = decoder.config
    if not type(decoder).__module__.startswith("transformers.models."):
        return False
    if config.model_type in _GEMMA_FAMILIES:
        return config.hidden_activation == "gelu_pytorch_tanh"
    return config.model_type in _LFM_FAMILIES or (config.model_type in _SILU_FAMILIES and config.hidden_act == "silu")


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
        family, norm = decoder.config.model_type, child(decoder, "norm", "embedding_norm")
        parts = Parts(
            projections, adapters, shard, invariant, family in _GEMMA_FAMILIES, family in _HYBRID_QWEN_FAMILIES
        )
        self._layers = [_Layer(layer, settings, parts) for layer in decoder.layers]
        self._norm = parts.norm(norm)
        self._rotations = Rotations(decoder, num_positions, norm.weight.to(projections.dtype))

    def __call__(self, embeddings: Tensor, step: PagedStep) -> Tensor:
        """[T, hidden] -> [T, hidden]. The embeddings become the residual stream and are overwritten."""
        batch = step.batch
        additions = () if batch.image_layers is None else batch.image_layers.to(embeddings.dtype).unbind()
        wanted = batch.wanted_rows if len(additions) < len(self._layers) else None
        residual, adapters, update = embeddings, batch.adapters, None
        for index, (layer, angles) in enumerate(zip(self._layers, self._rotations(batch), strict=True)):
            mixed = layer.mix(update, residual, angles, step)
            if wanted is not None and layer is self._layers[-1]:
                # All keys, values and states are stored, so only the wanted rows need finishing.
                mixed, residual = mixed[wanted], residual[wanted]
                adapters = None if adapters is None else adapters[wanted]
            update = layer.finish(mixed, residual, adapters)
            if index < len(additions):
                assert batch.image_rows is not None
                residual.index_add_(0, batch.image_rows, additions[index])
        assert update is not None
        hidden = self._norm(update, residual)
        return hidden if wanted is None else embeddings.index_copy_(0, wanted, hidden)


class _Layer:
    def __init__(self, layer: Any, settings: dict[int, dict[str, Any]], parts: Parts) -> None:
        self._mixer_norm = parts.norm(child(layer, "input_layernorm", "operator_norm"))
        # Gemma also norms what each sublayer gives, and calls the first of those norms as others do the MLP's.
        self._mlp_norm = parts.norm(child(layer, "pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm"))
        self._after_mixer = parts.norm(layer.post_attention_layernorm) if parts.is_gemma else None
        self._after_mlp = parts.norm(layer.post_feedforward_layernorm) if parts.is_gemma else None
        self._mixer = mixer_of(layer, settings, parts)
        mlp = child(layer, "mlp", "feed_forward")
        self._mlp = (MixtureMlp if hasattr(mlp, "experts") else GatedMlp)(mlp, parts)

    def mix(self, update: Tensor | None, residual: Tensor, angles: Angles, step: PagedStep) -> Tensor:
        """Add the previous layer's update to the residual, in place, and return the mixer's result."""
        rounded = self._mixer.input.takes_rounded
        if update is None:
            return self._mixer(self._mixer_norm(residual, None, rounded), angles, step)
        return self._mixer(self._mixer_norm(update, residual, rounded), angles, step)

    def finish(self, mixed: Tensor, residual: Tensor, adapters: Tensor | None) -> Tensor:
        """Add the mixer's output to the residual, in place, and return the MLP's update. Works row by row."""
        update = self._mixer.output(mixed, adapters)
        if self._after_mixer:
            update = self._after_mixer(update)
        update = self._mlp(self._mlp_norm(update, residual, self._mlp.takes_rounded), adapters)
        return self._after_mlp(update) if self._after_mlp else update
