"""Noticing that a user's function changed what a model's modules do."""

from functools import partial
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_PLAIN = (bool, int, float, str)


class StandIn(partial[Any]):
    """A `forward` that we set on a module, and so no edit of the user's."""


class Inventory:
    """A module tree's structure, hooks, methods and settings. Edited weights need no record: they are repacked."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self._attributes = {name for module in root.modules() for name in vars(module) if not name.startswith("_")}
        self._state = self._read()

    def changed(self) -> bool:
        now = self._read()
        return len(now) != len(self._state) or not all(map(_same, now, self._state))

    def _read(self) -> list[Any]:
        state: list[Any] = [*torch_module._global_forward_hooks, *torch_module._global_forward_pre_hooks]
        if config := getattr(self.root, "config", None):
            state.append(repr(config.to_dict()))
        for module in self.root.modules():
            kind = type(module)
            state += [module, kind, kind.forward, *module._forward_hooks, *module._forward_pre_hooks]
            state += [method for method in vars(kind).values() if isinstance(method, FunctionType)]
            # A new attribute changes nothing unless it hides a method.
            state += [value for name, value in vars(module).items() if name in self._attributes or hasattr(kind, name)]
        return [value for value in state if not isinstance(value, StandIn)]


def intercepts_calls(module: nn.Module) -> bool:
    """Whether this module itself has a forward hook or a `forward` of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(now, _PLAIN) and isinstance(before, _PLAIN) and now == before)
