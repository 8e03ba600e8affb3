"""A layer's routed experts, computed with our products in place of transformers' module."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from structgen.models.matrices import RoutedProduct
from structgen_kernels import silu_and_mul
from structgen_kernels.experts import Routes, sum_pairs


def has_stacked_experts(module: Any) -> bool:
    """Whether the module holds all experts in two plain tensors: `gate_up_proj` and `down_proj`, [experts, out, in]."""
    stacked = isinstance(getattr(module, "gate_up_proj", None), nn.Parameter)
    layout = (getattr(module, name, False) for name in ("has_bias", "is_transposed", "has_post_expert_norm"))
    return stacked and getattr(module, "is_concatenated", False) and not any(layout)


def has_plain_experts(module: Any) -> bool:
    """Whether `Experts` computes what this module does."""
    return (
        has_stacked_experts(module)
        and isinstance(getattr(module, "act_fn", None), nn.SiLU | type(ACT2FN["silu"]))
        and type(module)._apply_gate.__module__ == "transformers.integrations.moe"  # Or the family has its own.
    )


@dataclass(frozen=True)
class Experts:
    gate_up: RoutedProduct
    down: RoutedProduct
    count: int
    invariant: bool

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """[T, hidden], and each token's experts and their weights, [T, K] -> [T, hidden]"""
        routes = Routes(chosen, self.count)
        with torch._C.DisableTorchFunction():  # Bypass InvariantMode: our kernels have their own invariant form.
            inner = silu_and_mul(self.gate_up(x, routes), invariant=self.invariant)
            return sum_pairs(self.down(inner, routes), weights)
