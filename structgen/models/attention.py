"""Paged attention, plugged into transformers' modules through its AttentionInterface."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from structgen.models import latent
from structgen.models.batch import ForwardBatch
from structgen.models.errors import ModelError
from structgen.models.kv_pool import KVPool, KVShape
from structgen.models.positions import SwitchedRope
from structgen.models.state_pool import StatePool
from structgen.models.vision import attends_both_ways
from structgen_kernels import paged_attention, store_kv

# No mask function is registered under this name, so transformers builds no attention mask.
_IMPLEMENTATION = "structgen"


@dataclass(frozen=True)
class PagedStep:
    """One batch with the pools that its layers read and write."""

    batch: ForwardBatch
    pool: KVPool
    states: StatePool
    kernel_options: dict[str, Any]  # The arguments of `paged_attention` that all layers share.

    @property
    def is_invariant(self) -> bool:
        return self.kernel_options["invariant"]

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, settings: dict[str, Any]) -> Tensor:
        """Take [T, heads, dim] tensors and the layer's own arguments of the kernel; return [T, heads, v_dim]."""
        keys, values = self.pool.layers[index]
        with torch._C.DisableTorchFunction():  # Bypass InvariantMode: our kernels have their own invariant form.
            if index not in self.pool.borrowed:
                store_kv(key, value, keys, values, self.batch.kv_rows)
            return paged_attention(query, keys, values, self.batch.attention, **settings, **self.kernel_options)


@dataclass
class SurveyStep:
    """For a trial pass at start: records each layer's KV shape and attention settings, and returns zeros."""

    shapes: dict[int, KVShape] = field(default_factory=dict)
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    borrowed: dict[int, int] = field(default_factory=dict)  # The layer whose keys and values each of these reads.
    keys: dict[int, Tensor] = field(default_factory=dict)  # Kept, so that no other gets the address of one.
    query_heads: int = 0

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, settings: dict[str, Any]) -> Tensor:
        if index in self.settings:
            raise ModelError("it attends more than once in a layer")
        if owners := [other for other, keys in self.keys.items() if keys.data_ptr() == key.data_ptr()]:
            self.borrowed[index] = owners[0]
        else:
            is_latent = value.data_ptr() == key.data_ptr()
            self.shapes[index], self.keys[index] = KVShape(key.shape[1], key.shape[2], value.shape[2], is_latent), key
        self.settings[index] = settings
        self.query_heads = query.shape[1]
        return query.new_zeros(*query.shape[:2], value.shape[2])


# Does each layer's attention. The model hands it on to its layers as the keyword argument `paged_step`.
Step = PagedStep | SurveyStep


class AttentionHook:
    """Switches a decoder between paged attention and the attention that it came with."""

    def __init__(self, decoder: Any, rope: SwitchedRope | None) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
        self._decoder = decoder
        self._rope = rope
        self._original = decoder.config._attn_implementation

    def install(self) -> None:
        self._decoder.config._attn_implementation = _IMPLEMENTATION
        latent.keep_compressed(self._decoder)
        if self._rope:
            vars(self._rope.rotary).setdefault("forward", self._rope)

    def remove(self) -> None:
        self._decoder.config._attn_implementation = self._original
        latent.expand_again(self._decoder)
        if self._rope and self._rope.rotary.forward is self._rope:
            del self._rope.rotary.forward


def _attention_forward(
    module: Any,
    query: Tensor,  # [1, heads, T, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    paged_step: Step | None = None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if paged_step is None:
        raise ModelError("its layers do not pass keyword arguments on to their attention")
    if attention_mask is not None:
        raise ModelError("it builds an attention mask of its own")
    if kwargs.get("position_bias") is not None:
        raise ModelError("it uses a learned position bias")
    settings = {
        "scale": query.shape[-1] ** -0.5 if scaling is None else scaling,
        "window": kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module),
        "soft_cap": kwargs.get("softcap"),
        "sinks": kwargs.get("s_aux"),
        "both_ways": attends_both_ways(getattr(module, "config", None), module.layer_idx),
    }
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if latent.is_latent(module):
        attended = paged_step.attend(module.layer_idx, latent.absorb_query(module, query), key, value, settings)
        return latent.expand_output(module, attended)[None], None
    return paged_step.attend(module.layer_idx, query, key, value, settings)[None], None


def _configured_window(module: nn.Module) -> int | None:
    """Some families state their window only in the mask, which is not built here."""
    config: Any = getattr(module, "config", None)
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if not kinds or kinds[module.layer_idx] == "sliding_attention" else None
