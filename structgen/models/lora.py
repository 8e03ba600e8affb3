"""PEFT LoRA adapters, chosen token by token.

All adapters of a projection are stacked into one pair of matrices, and a mask keeps each token's own columns.
Shapes therefore never depend on which adapters a batch uses, so a CUDA graph can capture the pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from structgen.models.lora_files import Factors
from structgen_kernels import PackedLinear


class LowRank:
    """What all adapters add to one projection."""

    def __init__(self, down: Tensor, up: Tensor, owners: Tensor, invariant: bool) -> None:
        self._down = PackedLinear(down, invariant=invariant)
        self._up = PackedLinear(up, invariant=invariant)
        self._owners = owners  # [total rank] int32, the adapter of each column

    def __call__(self, x: Tensor, adapters: Tensor) -> Tensor:
        """[T, in] and each token's adapter, [T] -> [T, out]"""
        return self._up(self._down(x).masked_fill_(self._owners != adapters[:, None], 0))


class Adapters:
    """The loaded adapters, bound to a model's linear layers."""

    def __init__(self, model: nn.Module, adapters: Sequence[Mapping[str, Factors]], invariant: bool) -> None:
        self._model = model
        self._invariant = invariant
        self._by_name: dict[str, list[tuple[int, Factors]]] = {}
        for index, adapter in enumerate(adapters):
            for name, factors in adapter.items():
                self._by_name.setdefault(name, []).append((index, factors))
        self._targets = {name: model.get_submodule(name) for name in self._by_name}
        self.rebind()

    def rebind(self) -> None:
        """After a user's edit, find each adapted layer again: the same module, or else the one with its name."""
        by_name = dict(self._model.named_modules())
        present = set(by_name.values())
        self._factors = {
            module if module in present else by_name.get(name, module): self._by_name[name]
            for name, module in self._targets.items()
        }
        vars(self).pop("_updates", None)

    def stack(self, linears: Sequence[Any]) -> LowRank | None:
        """One update for the concatenated outputs of layers that share an input; None if none is adapted."""
        found = [self._factors.get(linear, []) for linear in linears]
        if not any(found):
            return None
        ups = [
            torch.cat([factors.up for _, factors in own], dim=1) if own else torch.zeros(linear.out_features, 0)
            for linear, own in zip(linears, found, strict=True)
        ]
        down = torch.cat([factors.down for own in found for _, factors in own])
        owners = [index for own in found for index, factors in own for _ in range(len(factors.down))]
        weight = next(linears[0].parameters())
        owner_ids = torch.tensor(owners, dtype=torch.int32, device=weight.device)
        return LowRank(down.to(weight), torch.block_diag(*ups).to(weight), owner_ids, self._invariant)

    @contextmanager
    def applied(self, adapters: Tensor | None) -> Iterator[None]:
        """Make transformers' own modules add the updates of the tokens' adapters, [T]."""
        with ExitStack() as hooks:
            if adapters is not None:
                for module, update in self._updates.items():
                    # First, because a later hook may sum the outputs of tensor-parallel ranks.
                    hooks.enter_context(module.register_forward_hook(partial(_add, update, adapters), prepend=True))
            yield

    @cached_property
    def _updates(self) -> dict[nn.Module, LowRank]:
        return {module: update for module in self._factors if (update := self.stack([module]))}


def _add(update: LowRank, adapters: Tensor, _module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():  # Bypass InvariantMode: our kernels have their own invariant form.
        return output + update(inputs[0].reshape(len(adapters), -1), adapters).view(output.shape)
