"""From a prompt's token states to one vector, as the model's sentence-transformers files say."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from structgen.models.hub import read_json, read_tensors

logger = logging.getLogger(__name__)


def _weighted_by_position(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1).to(states)
    return weights @ states / weights.sum()


# Each takes one prompt's [length, hidden] states. The order is that in which several are joined.
_MODES: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_by_position,
    "lasttoken": lambda states: states[-1],
}
_OLD_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}


class Pooling:
    """Without those files: the last token of a causal model or the mean of an encoder, at unit length."""

    def __init__(self, path: str, revision: str | None, device: torch.device, *, causal: bool) -> None:
        self._modes = ["lasttoken" if causal else "mean"]
        modules = read_json(path, "modules.json", revision)
        if not modules:
            logger.warning("%s has no modules.json, so its pooling is taken to be %s.", path, self._modes[0])
        self._stages: list[Callable[[Tensor], Tensor]] = [] if modules else [nn.functional.normalize]
        for module in modules or ():
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                self._modes = _read_modes(read_json(path, f"{folder}/config.json", revision))
            elif kind == "Dense":
                config = read_json(path, f"{folder}/config.json", revision)
                self._stages.append(_dense(config, read_tensors(path, revision, folder=f"{folder}/")).to(device))
            elif kind == "Normalize":
                self._stages.append(nn.functional.normalize)
            elif kind != "Transformer":
                raise ValueError(f"its sentence-transformers module {module['type']} is not supported")

    def __call__(self, prompts: list[Tensor]) -> Tensor:
        """Each prompt's [length, hidden] states -> [B, dim] float32"""
        vectors = torch.stack([torch.cat([_MODES[mode](states.float()) for mode in self._modes]) for states in prompts])
        for stage in self._stages:
            vectors = stage(vectors)
        return vectors


def _read_modes(config: dict[str, Any]) -> list[str]:
    flagged = [mode for mode in _MODES if config.get(f"pooling_mode_{_OLD_FLAGS.get(mode, mode)}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    if unknown := set(modes) - _MODES.keys():
        raise ValueError(f"its pooling mode {unknown.pop()} is not supported")
    return modes


def _dense(config: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    activation = config.get("activation_function") or "torch.nn.Identity"
    if not activation.startswith("torch.nn.") or config.get("use_residual"):
        raise ValueError(f"its dense layer is not supported: {config}")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True), device="meta")
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in tensors.items()}, assign=True)
    return nn.Sequential(linear, getattr(nn, activation.rpartition(".")[2])()).float().requires_grad_(False)
