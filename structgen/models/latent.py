"""Multi-head latent attention (DeepSeek's MLA) with the compressed latent in the KV pool.

transformers expands the latent into keys and values for every head. Here the key half of that expansion is
moved onto the query and the value half onto the output, so all heads attend over one shared latent.
"""

from typing import Any

import torch
from torch import Tensor, nn


def is_latent(module: nn.Module) -> bool:
    return hasattr(type(module), "expand_kv") and hasattr(module, "kv_b_proj")


def keep_compressed(decoder: nn.Module) -> None:
    """Make each latent attention module hand its latent to the hook unexpanded."""
    for module in filter(is_latent, decoder.modules()):
        vars(module)["expand_kv"] = _join


def expand_again(decoder: nn.Module) -> None:
    """Undo `keep_compressed`."""
    for module in filter(is_latent, decoder.modules()):
        vars(module).pop("expand_kv", None)


def absorb_query(module: Any, query: Tensor) -> Tensor:
    """[T, heads, nope + rope] -> [T, heads, rank + rope]"""
    width = module.qk_nope_head_dim
    absorbed = torch.bmm(query[..., :width].transpose(0, 1), _expansion(module)[:, :width])
    return torch.cat((absorbed.transpose(0, 1), query[..., width:]), dim=-1)


def expand_output(module: Any, attended: Tensor) -> Tensor:
    """[T, heads, rank] -> [T, heads, v_dim]"""
    weight = _expansion(module)[:, module.qk_nope_head_dim :]
    return torch.bmm(attended.transpose(0, 1), weight.transpose(1, 2)).transpose(0, 1)


def _join(compressed: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    key = torch.cat((compressed, rotary_key), dim=-1)
    return key, key[..., : compressed.shape[-1]]


def _expansion(module: Any) -> Tensor:
    """[heads, nope + v_dim, rank]"""
    return module.kv_b_proj.weight.unflatten(0, (-1, module.qk_nope_head_dim + module.v_head_dim))
