"""How a model sees positions: its context length, RoPE that varies with length, and ALiBi."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from structgen.models.support import refusal

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length", "model_max_length")
_DEFAULT_LENGTH = 2048


def trained_length(config: Any) -> int:
    return next((length for key in _LENGTH_KEYS if (length := getattr(config, key, None))), _DEFAULT_LENGTH)


class SwitchedRope:
    """Stands in for the `forward` of a dynamic or LongRoPE rotary module.

    transformers picks their frequencies from the longest sequence in the batch, which would couple requests.
    Here there are two fixed sets, and each position says which it wants: see `PagedModel.rope_switch`.
    """

    def __init__(self, rotary: Any) -> None:
        self.rotary = rotary
        rope, trained = rotary.config.rope_parameters, rotary.config.max_position_embeddings
        if rotary.rope_type == "longrope":
            self.switch, self.context_length = rope["original_max_position_embeddings"], trained
        else:
            self.switch, self.context_length = trained, int(trained * rope["factor"])
        self._short = _frozen_at(rotary, self.switch)
        self._long = _frozen_at(rotary, self.context_length)

    def __call__(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        is_short = (position_ids < self.switch)[..., None]
        both = zip(self._short(x, position_ids), self._long(x, position_ids - self.switch), strict=True)
        return tuple(torch.where(is_short, short, long) for short, long in both)


def find_switched_rope(decoder: Any) -> SwitchedRope | None:
    """Return a stand-in for the decoder's rotary module if its frequencies depend on a sequence's length."""
    varying = [module for module in decoder.modules() if _varies(str(getattr(module, "rope_type", "")))]
    if len(varying) > 1 or (varying and not isinstance(varying[0].rope_type, str)):
        raise refusal(decoder.config, "its layers have separate RoPEs that vary with a sequence's length")
    return SwitchedRope(varying[0]) if varying else None


def uses_alibi(config: Any) -> bool:
    """Whether a checkpoint converter asked for ALiBi in place of the family's RoPE."""
    return getattr(config, "alibi_replaces_rope", False)


def alibi_slopes(num_heads: int) -> Tensor:
    """A geometric series for the largest power of two of heads, then every other term of the next finer one."""
    coarse = 2 ** math.floor(math.log2(num_heads))
    steps = torch.cat((torch.arange(1, coarse + 1), torch.arange(num_heads - coarse) + 0.5))
    return 2 ** (-8 * steps / coarse)


def _varies(rope_type: str) -> bool:
    return "longrope" in rope_type or "dynamic" in rope_type


def _frozen_at(rotary: Any, length: int) -> Any:
    """Return a copy that keeps the frequencies which transformers chooses for a sequence of this length."""
    frozen = copy.deepcopy(rotary)
    device = frozen.inv_freq.device
    frozen(torch.zeros(1, device=device), torch.tensor([[length - 1]], device=device))
    frozen.rope_type = "default"
    return frozen
