"""A layer's routed experts, computed with our products in place of transformers' module."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from structgen.models.matrices import RoutedProduct
from structgen_kernels import silu_and_mul
from structgen_kernels.experts import Routes, sum_pairs


def has_stacked_experts(module: Any) -> bool:
    """Whether `Experts` computes what this module does: it holds all experts in `gate_up_proj` and `down_proj`."""
    stacked = isinstance(getattr(module, "gate_up_proj", None), nn.Parameter) and hasattr(module, "is_concatenated")
    return stacked and not getattr(module, "has_post_expert_norm", False)


def is_transposed(module: Any) -> bool:
    """Whether its stacks are [experts, in, out], as gpt-oss's are, and not [experts, out, in]."""
    return getattr(module, "is_transposed", False)


def stacks(module: Any) -> tuple[Tensor, Tensor]:
    return module.gate_up_proj, module.down_proj


def stack_shape(module: Any, stack: Tensor) -> torch.Size:
    """[experts, out, in]"""
    return (stack.mT if is_transposed(module) else stack).shape


def stack_rows(module: Any, stack: Tensor) -> Tensor:
    """[experts * out, in], which is a copy if the module is transposed."""
    return (stack.detach().mT if is_transposed(module) else stack.detach()).flatten(0, 1)


def set_stack(module: Any, stack: Tensor, rows: Tensor) -> None:
    """Make the stack a view of [experts * out, in]."""
    weights = rows.unflatten(0, (len(stack), -1))
    stack.data = weights.mT if is_transposed(module) else weights


@dataclass(frozen=True)
class Experts:
    gate_up: RoutedProduct
    down: RoutedProduct
    count: int
    invariant: bool
    own_gate: Callable[[Tensor], Tensor] | None = None  # The family's, where it is not `silu_and_mul`.
    biases: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)  # [experts, out], for each product

    @classmethod
    def of(cls, module: Any, gate_up: RoutedProduct, down: RoutedProduct, invariant: bool) -> Self:
        apply_gate = type(module)._apply_gate
        is_silu = isinstance(getattr(module, "act_fn", None), nn.SiLU | type(ACT2FN["silu"]))
        is_plain = is_silu and apply_gate.__module__ == "transformers.integrations.moe"
        # The reference is weak, since a cycle would outlive `close`.
        own_gate = None if is_plain else partial(apply_gate, weakref.proxy(module))
        biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
        return cls(gate_up, down, len(module.down_proj), invariant, own_gate, biases)

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """[T, hidden], and each token's experts and their weights, [T, K] -> [T, hidden]"""
        routes = Routes(chosen, self.count)
        with torch._C.DisableTorchFunction():  # Bypass InvariantMode: our kernels have their own invariant form.
            inner = _add_bias(self.gate_up(x, routes), self.biases[0], chosen)
            inner = inner if self.own_gate else silu_and_mul(inner, invariant=self.invariant)
        inner = self.own_gate(inner) if self.own_gate else inner
        with torch._C.DisableTorchFunction():
            return sum_pairs(_add_bias(self.down(inner, routes), self.biases[1], chosen), weights)


def _add_bias(outputs: Tensor, biases: Tensor | None, chosen: Tensor) -> Tensor:
    return outputs if biases is None else outputs.add_(biases.index_select(0, chosen.flatten()))
