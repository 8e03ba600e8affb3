"""The custom logit processors that an operator registers by name."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from structgen.engine.core.sample import CoreSample
from structgen.engine.ipc.messages import Finish
from structgen.models.errors import ModelError


class LogitProcessors:
    """Calls `function(logits, output_ids, custom_params)`, which takes and returns one row."""

    def __init__(self, targets: Mapping[str, str | Callable[..., Any]]) -> None:
        self._functions = {name: _resolve(name, target) for name, target in targets.items()}

    def apply(self, sample: CoreSample, row: Tensor) -> Finish | None:
        """Rewrite `row` in place with the sample's processor. Returns the sample's ending if that misbehaves."""
        name = sample.sampling.processor
        if name is None:
            return None
        try:
            output_ids = sample.tokens[sample.num_prompt :]
            result = self._functions[name](row.clone(), output_ids, sample.sampling.custom_params or {})
            if not isinstance(result, Tensor) or result.shape != row.shape:
                raise TypeError(f"it must return a tensor of shape {tuple(row.shape)}")
            row.copy_(result).clamp_(max=torch.finfo(torch.float32).max)
        except BaseException as error:
            message = f"the logit processor {name!r} failed: {type(error).__name__}: {error}"
            return Finish("error", message, 500, "custom_logit_processor")
        return None


def _resolve(name: str, target: str | Callable[..., Any]) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(target) if isinstance(target, str) else target
    except Exception as error:
        raise ModelError(f"logit processor {name!r}: cannot load {target!r} (module:function): {error}") from error
    if not callable(function):
        raise ModelError(f"logit processor {name!r}: {target!r} is not a function")
    return function
