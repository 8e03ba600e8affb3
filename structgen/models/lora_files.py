"""Reading a PEFT LoRA adapter, and checking it against the model."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from structgen.models.hub import explained, find_file, read_json, read_tensor_file
from structgen.tuning import Tuning

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_OTHER_METHODS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")
_REWRITE_BASE_WEIGHTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class Factors:
    """One adapter's update to one linear layer, `x @ down.T @ up.T`, in float32 on the CPU."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank], with the adapter's scale


def read_adapter(name: str, path: str, model: Any, max_rank: int | None) -> dict[str, Factors]:
    """Return the adapter's factors by module name."""
    with explained(f"the LoRA adapter {name!r}", path):
        config = read_json(path, "adapter_config.json")
        if config is None:
            raise ValueError("it has no adapter_config.json")
        _check_method(config)
        tensors = _read_tensors(path)
        adapter, layers = {}, adaptable_layers(model)
        for target in dict.fromkeys(map(_target, tensors)):
            down, up = (_factor(tensors, target, side) for side in "AB")
            if max_rank is not None and len(down) > max_rank:
                raise ValueError(f"{target} has rank {len(down)}, above --max-lora-rank {max_rank}")
            _check_target(model, layers, target, down, up)
            adapter[target] = Factors(down, up * _scale(config, target, len(down)))
        if not adapter:
            raise ValueError("it has no weights")
        return adapter


def is_base_of(tuning: Tuning, model: Any, read: Callable[[Any], Tensor]) -> bool:
    """Whether the model is the one that was tuned, in any number type. `read` gives a layer's weight, [out, in]."""
    for name, sample in tuning.base_sample.items():
        layer = model.get_submodule(name)
        weight = read(layer).T if isinstance(layer, Conv1D) else read(layer)
        if not torch.allclose(weight.flatten()[: len(sample)].cpu(), torch.tensor(sample), rtol=2**-7, atol=1e-5):
            return False
    return True


def weight_sample(model: Any, layer: str) -> list[float]:
    """Return the first weights of a layer."""
    return model.get_submodule(layer).weight.flatten()[:_SAMPLE_SIZE].tolist()


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Return the layers that an adapter may change, by name."""
    in_decoder = set(model.get_decoder().modules())
    return {
        name: module
        for name, module in model.named_modules()
        # Latent attention folds kv_b_proj into queries and outputs, and never calls it.
        if module in in_decoder and isinstance(module, nn.Linear | Conv1D) and not name.endswith("kv_b_proj")
    }


def _check_method(config: dict[str, Any]) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise ValueError(f"it is a {config['peft_type']} adapter, and only LORA is supported")
    for option in _OTHER_METHODS:
        if config.get(option):
            raise ValueError(f"{option} is not supported; merge the adapter into the model instead")
    if str(config.get("init_lora_weights")).lower().startswith(_REWRITE_BASE_WEIGHTS):
        raise ValueError(f"{config['init_lora_weights']} changes the base weights; convert it to a plain LoRA in PEFT")


def _read_tensors(path: str) -> dict[str, Tensor]:
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if file := find_file(path, name):
            return read_tensor_file(file)
    raise ValueError("it has no adapter_model.safetensors")


def _target(key: str) -> str:
    if match := _KEY.fullmatch(key):
        return match[1]
    raise ValueError(f"{key} is not a low-rank update of a linear layer; merge the adapter into the model instead")


def _factor(tensors: dict[str, Tensor], target: str, side: str) -> Tensor:
    key = f"{target}.lora_{side}.weight"
    found = tensors.get(f"base_model.model.{key}", tensors.get(key))
    if found is None:
        raise ValueError(f"{key} is missing")
    factor = found.float()
    if not factor.isfinite().all():  # Adapters share one product, so a NaN would spoil every request.
        raise ValueError(f"{key} holds NaN or infinity")
    return factor


def _check_target(model: Any, layers: dict[str, Any], target: str, down: Tensor, up: Tensor) -> None:
    try:
        module = model.get_submodule(target)
    except AttributeError:
        raise ValueError(f"the model has no {target}; the adapter was made for another model") from None
    if target not in layers:
        raise ValueError(f"{target} cannot be adapted for each request; merge the adapter into the model instead")
    shape = tuple(module.weight.shape if isinstance(module, nn.Linear) else module.weight.T.shape)
    if (len(up), down.shape[1]) != shape or up.shape[1] != len(down):
        raise ValueError(f"{target} is {shape} in the model and {(len(up), down.shape[1])} in the adapter")


def _scale(config: dict[str, Any], target: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", target))
    return next(matching, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
