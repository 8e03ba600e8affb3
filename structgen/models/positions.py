"""How a model sees positions: its context length, RoPE that varies with length, and ALiBi."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length", "model_max_length")
_DEFAULT_LENGTH = 2048


def trained_length(config: Any) -> int:
    return next((length for key in _LENGTH_KEYS if (length := getattr(config, key, None))), _DEFAULT_LENGTH)


def fix_positions(decoder: Any, wanted: int | None) -> int:
    """Give every position one meaning for good, and return the context length that the model then has.

    Dynamic RoPE and LongRoPE pick their frequencies from the longest sequence in a batch. That would couple
    requests and spoil cached keys, so the choice is made once, for the context length `wanted`.
    """
    length = trained_length(decoder.config)
    for rotary in decoder.modules():
        kinds = getattr(rotary, "rope_type", None)
        if isinstance(kinds, str) and _varies(kinds):
            length = _context_length(rotary.config, rotary.config.rope_parameters, wanted)
            _settle(rotary, length)
            rotary.rope_type = "default"
        elif isinstance(kinds, dict):
            for layer_type in [name for name, kind in kinds.items() if _varies(kind)]:
                length = _context_length(rotary.config, rotary.config.rope_parameters[layer_type], wanted)
                _settle(rotary, length, layer_type)
                kinds[layer_type] = "default"
    if uses_alibi(decoder.config):
        decoder.rotary_emb.inv_freq.zero_()  # No position is rotated.
    return length


def uses_alibi(config: Any) -> bool:
    """Whether a checkpoint converter asked for ALiBi in place of the family's RoPE."""
    return getattr(config, "alibi_replaces_rope", False)


def alibi_slopes(num_heads: int) -> Tensor:
    """A geometric series for the largest power of two of heads, then every other term of the next finer one."""
    coarse = 2 ** math.floor(math.log2(num_heads))
    steps = torch.cat((torch.arange(1, coarse + 1), torch.arange(num_heads - coarse) + 0.5))
    return 2 ** (-8 * steps / coarse)


def _varies(kind: str) -> bool:
    return kind == "longrope" or "dynamic" in kind


def _context_length(config: Any, rope: dict[str, Any], wanted: int | None) -> int:
    if rope["rope_type"] == "longrope":
        short, long = rope["original_max_position_embeddings"], config.max_position_embeddings
    else:
        short, long = config.max_position_embeddings, int(config.max_position_embeddings * rope["factor"])
    if wanted is None and long > short:
        logger.warning(
            "The context is %d tokens. --context-length up to %d switches all requests to the model's long RoPE.",
            short,
            long,
        )
    return max(short, min(wanted or short, long))


def _settle(rotary: Any, length: int, *layer_type: str) -> None:
    """Let transformers choose the frequencies for a sequence of this length."""
    device = next(rotary.buffers()).device
    rotary(torch.zeros(1, device=device), torch.tensor([[length - 1]], device=device), *layer_type)
