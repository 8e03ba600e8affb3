"""A mixture of experts: choosing them, and multiplying each token by those that it chose.

A token with its K experts makes K *pairs*: pair p is token p // K with expert chosen.flatten()[p].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin


@dataclass(frozen=True)
class Routes:
    """Where one step's tokens go in one layer."""

    chosen: Tensor  # [T, K] whole numbers
    num_experts: int

    @cached_property
    def by_expert(self) -> tuple[Tensor, Tensor]:
        return group_pairs(self.chosen.flatten(), self.num_experts)


@with_triton_twin
def choose_experts(logits: Tensor, count: int, *, renormalise: bool) -> tuple[Tensor, Tensor]:
    """[T, experts] -> each token's likeliest experts, [T, count] int32, and their probabilities in float32.

    Of equal ones the first is taken. With `renormalise`, the probabilities of a token's experts add up to 1.
    """
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
    weights = (
        logits.gather(1, chosen).float().softmax(1) if renormalise else logits.float().softmax(1).gather(1, chosen)
    )
    return chosen.int(), weights


@with_triton_twin
def group_pairs(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """[pairs] -> the pairs in order of their experts, and how many each expert has; both int32."""
    return chosen.argsort(stable=True).int(), chosen.bincount(minlength=num_experts).int()


@with_triton_twin
def sum_pairs(outputs: Tensor, weights: Tensor) -> Tensor:
    """The pairs' outputs, [T * K, n], and their weights, [T, K] -> each token's weighted sum, [T, n]."""
    terms = outputs.view(*weights.shape, -1) * weights.float()[:, :, None]
    return sum(terms.unbind(1)[1:], terms[:, 0]).to(outputs.dtype)


def product_by_turns(products: Sequence[Callable[[Tensor], Tensor]], x: Tensor, routes: Routes) -> Tensor:
    """Each pair's row of x through its expert's product, [pairs, out]. x has a row for each token, or for each pair.

    This is the reference of `routed_product` in experts_triton.py. It reads the routes on the host.
    """
    order, counts = routes.by_expert
    inputs = x[order // (len(order) // len(x))].split(counts.tolist())
    outputs = torch.cat([product(rows) for product, rows in zip(products, inputs, strict=True) if len(rows)])
    return torch.empty_like(outputs).index_copy_(0, order.long(), outputs)
