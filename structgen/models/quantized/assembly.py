"""Matching a quantised checkpoint's tensors to the parameters of transformers' model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from structgen.models.experts import has_stacked_experts, is_transposed
from structgen.models.lora_files import adaptable_layers
from structgen.models.matrices import Matrix, placeholder
from structgen.models.quantized.composite import join
from structgen.models.quantized.scheme import Layout, Scheme, Stored, Tensors, UnknownFormat

Reader = Callable[[torch.device], Matrix]  # Experts give one matrix, of [experts * out, in].

_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|w1|up_proj|w3|down_proj|w2)\.weight")
_STACKS = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}
_STACKS |= {"w1": _STACKS["gate_proj"], "w3": _STACKS["up_proj"], "w2": _STACKS["down_proj"]}
# We scale activations token by token, and keep the KV cache as --kv-cache-dtype says.
_UNUSED = re.compile(r".*[._](input_(scale|zero_point|scale_ub)|activation_scale|(q|k|v|kv)_(scale|zero_point))")


def holdable(skeleton: Any) -> list[str]:
    """The names of the parameters that Projections can take over, and so keep packed."""
    names = [f"{name}.weight" for name, layer in adaptable_layers(skeleton).items() if _is_plain(layer)]
    in_decoder = set(skeleton.get_decoder().modules())
    experts = [
        name for name, module in skeleton.named_modules() if module in in_decoder and has_stacked_experts(module)
    ]
    return names + [f"{name}.{stack}" for name in experts for stack in ("gate_up_proj", "down_proj")]


def layouts(skeleton: Any, scheme: Scheme) -> dict[str, Layout]:
    """How the config says that each holdable parameter is stored, if it is quantised."""
    found = {}
    for name in holdable(skeleton):
        owner, _, leaf = name.rpartition(".")
        if layout := scheme.layout(owner if leaf == "weight" else f"{owner}.0.{leaf.removeprefix('gate_')}"):
            found[name] = layout
    return found


def claim_readers(skeleton: Any, tensors: Tensors, claimed: dict[str, Stored]) -> dict[str, Reader]:
    """From what a Scheme has read, a reader for each parameter that `tensors` will then lack."""
    rename = _renamer(skeleton)
    for name in list(tensors):
        if _ONE_EXPERT.fullmatch(name) and tensors[name].itemsize > 1:  # Its neighbours may be quantised.
            claimed[name] = Stored({"weight": tensors.pop(name)})
        elif _UNUSED.fullmatch(name):
            del tensors[name]
        elif tensors[name].itemsize == 1 and rename(name):
            raise ValueError(f"{name} is of type {tensors[name].dtype} and has no scales")
    parts: dict[str, dict[tuple[int, int], Stored]] = defaultdict(dict)
    for name, stored in claimed.items():
        if own := rename(name):
            parts[own] = {(index, 0): part for index, part in enumerate(_unstack(skeleton, own, stored))}
        elif (match := _ONE_EXPERT.fullmatch(name)) and (own := rename(f"{match[1]}.{_STACKS[match[3]][0]}")):
            parts[own][int(match[2]), _STACKS[match[3]][1]] = stored
    readers: dict[str, Reader] = {}
    for name, own_parts in parts.items():
        interleaves = (0, 1) in own_parts and not _owner(skeleton, name).is_concatenated
        ordered = [own_parts[place] for place in sorted(own_parts)]
        readers[name] = partial(_read, name, ordered, _shape(skeleton, name), interleaves)
    return readers


def stand_ins(skeleton: Any, readers: dict[str, Reader], kept: Container[str], dtype: torch.dtype) -> Tensors:
    """What transformers loads in their place: a placeholder for each that is kept packed, and the others widened."""
    tensors, cpu = {}, torch.device("cpu")
    for name, read in readers.items():
        if name in kept:
            tensors[name] = placeholder(skeleton.get_parameter(name).shape, dtype, cpu)
        else:
            weight = read(cpu).dense(dtype).view(_shape(skeleton, name))
            tensors[name] = weight.mT.contiguous() if _is_flipped(skeleton, name) else weight
    return tensors


def matrix_shape(skeleton: Any, name: str) -> tuple[int, int]:
    """Of what the parameter's reader gives."""
    return _flat(_shape(skeleton, name))


def _read(name: str, parts: list[Stored], shape: tuple[int, ...], interleaves: bool, device: torch.device) -> Matrix:
    try:
        matrices = [part.read(device) for part in parts]
    except UnknownFormat as error:
        raise ValueError(f"{name} is stored in a form that is not supported: {error}") from None
    except (ValueError, RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"{name} cannot be read: {error}") from error
    found = sum(matrix.shape[0] for matrix in matrices), *{matrix.shape[1] for matrix in matrices}
    if found != _flat(shape):
        raise ValueError(f"{name} is {found} in the files and {_flat(shape)} by the config")
    if interleaves:  # The family has each row of the gate followed by the same row of `up`.
        rows = torch.arange(found[0], device=device).view(shape[0], 2, -1).mT.flatten()
        return matrices[0].merge(matrices[1:]).select(rows)
    return join(matrices)


def _unstack(skeleton: Any, name: str, stored: Stored) -> list[Stored]:
    """Experts that are stored together, one by one. Families differ in which way round they store them."""
    shape = _shape(skeleton, name)
    if len(shape) != 3:
        return [stored]
    tensors, weight = stored.tensors, stored.tensors.get("weight")
    if weight is not None and (weight.shape != shape or _is_flipped(skeleton, name)):
        tensors = {key: tensor.mT if tensor.ndim == 3 else tensor for key, tensor in tensors.items()}
    experts = zip(*(tensor.unbind() for tensor in tensors.values()), strict=True)
    return [Stored(dict(zip(tensors, own, strict=True)), stored.decode) for own in experts]


def _renamer(skeleton: Any) -> Callable[[str], str | None]:
    """From a checkpoint's name to the parameter's, as transformers loads it."""
    renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))

    def rename(name: str) -> str | None:
        renamed = rename_source_key(name, renamings, [], skeleton.base_model_prefix, parameters)[0]
        return next((own for own in (renamed, name) if own in parameters), None)

    return rename


def _is_plain(layer: Any) -> bool:
    return type(layer) in (torch.nn.Linear, Conv1D)


def _owner(skeleton: Any, name: str) -> Any:
    return skeleton.get_submodule(name.rpartition(".")[0])


def _is_flipped(skeleton: Any, name: str) -> bool:
    owner = _owner(skeleton, name)
    return (isinstance(owner, Conv1D) or is_transposed(owner)) and not name.endswith("bias")


def _shape(skeleton: Any, name: str) -> tuple[int, ...]:
    """[..., out, in]"""
    parameter = skeleton.get_parameter(name)
    return tuple((parameter.mT if _is_flipped(skeleton, name) else parameter).shape)


def _flat(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]
