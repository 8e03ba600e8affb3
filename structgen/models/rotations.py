"""RoPE's angles for fused layers, tabulated once by the family's own rotary module."""

from typing import Any

import torch
from torch import Tensor

from structgen.models.batch import ForwardBatch
from structgen.models.sublayers import child

Angles = tuple[Tensor, Tensor]  # cos and sin, each [T, rotary_dim]


class Rotations:
    def __init__(self, decoder: Any, num_positions: int, like: Tensor) -> None:
        """`like` has the type and the device that are computed in."""
        rotary = child(decoder, "rotary_emb", "pos_emb")  # The second is LFM2-MoE's name in older transformers.
        # Gemma 3 has a RoPE for each type of layer. The type is then a further argument of the rotary module.
        kinds = [(kind,) for kind in decoder.config.layer_types] if hasattr(rotary, "layer_types") else []
        kinds = kinds or [()] * len(decoder.layers)
        ropes = list(dict.fromkeys(kinds))
        self._layers_ropes = [ropes.index(kind) for kind in kinds]
        positions = torch.arange(num_positions, device=like.device)[None]
        if hasattr(rotary, "mrope_section"):  # Qwen's: each frequency follows a token's time, height or width.
            positions = positions.expand(3, 1, -1)
            _, sines = rotary(like.float(), torch.eye(3, dtype=torch.long, device=like.device)[:, None])
            self._axes = sines[0].abs().argmax(0)
        # [ropes, 2, positions, rotary_dim]
        self._table = torch.stack([torch.cat(rotary(like, positions, *kind)) for kind in ropes])

    def __call__(self, batch: ForwardBatch) -> list[Angles]:
        """For each layer."""
        if batch.rope_positions is None:
            chosen = self._table.index_select(2, batch.positions)
        else:
            positions = batch.rope_positions.T.long().index_select(1, self._axes)
            chosen = self._table.gather(2, positions.expand(*self._table.shape[:2], -1, -1))
        angles = [(cos, sin) for cos, sin in chosen]
        return [angles[rope] for rope in self._layers_ropes]
