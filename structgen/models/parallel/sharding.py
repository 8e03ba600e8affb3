"""Cutting a model's linear layers as its family's `tp_plan` in transformers says.

Each rank keeps plain tensors, and forward hooks do the collectives, so fused layers and adapters work as on one
device. Embeddings, the head and any vision encoder stay whole, which lets rank 0 run them alone.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig

from structgen.models.errors import ModelError
from structgen.models.experts import has_stacked_experts, stack_shape
from structgen.models.lora_files import Factors
from structgen.models.parallel.group import RankGroup
from structgen.models.projections import Projections

_BY_OUTPUT = ("colwise", "colwise_gather_output")
_BY_INPUT = ("rowwise", "rowwise_split_input")


class Shard:
    """Which part of each layer one rank holds."""

    def __init__(self, skeleton: Any, group: RankGroup) -> None:
        self.group = group
        decoder = skeleton.get_decoder()
        self._config = decoder.config
        self._styles = _read_plan(skeleton, decoder)
        if not self._styles:
            raise ModelError(f"--tp-size must be 1: transformers has no sharding plan for {self._config.model_type}.")
        self._require_divisible(self._config.num_attention_heads, "attention heads")
        self._slices = {name: self._slice(name, skeleton) for name in self._styles}
        self.summed: set[nn.Module] = set()  # Those whose output is the sum of the ranks'.
        self.keeps_activations_local = set(self._styles.values()) <= {"colwise", "rowwise"}

    def split_model(self, model: nn.Module, projections: Projections) -> None:
        """Drop the other ranks' parts, in place."""
        for name, style in self._styles.items():
            split = self._split_outputs if style in _BY_OUTPUT else self._split_inputs
            split(projections, model.get_submodule(name), self._slices[name], style)
            if style == "colwise" and name.endswith(("q_proj", "k_proj")):
                _split_head_norm(model, name.removesuffix("proj") + "norm", self._slices[name])
        for module in model.modules():
            if has_stacked_experts(module):  # Some versions' `tp_plan` leaves those out.
                self._split_experts(projections, module)
            if isinstance(sinks := getattr(module, "sinks", None), nn.Parameter):  # One for each head.
                _keep(sinks, sinks.chunk(self.group.size)[self.group.rank])

    def split_adapter(self, adapter: dict[str, Factors]) -> dict[str, Factors]:
        split = dict(adapter)
        for name in adapter.keys() & self._styles.keys():
            down, up, own = adapter[name].down, adapter[name].up, self._slices[name]
            split[name] = Factors(down, up[own]) if self._styles[name] in _BY_OUTPUT else Factors(down[:, own], up)
        return split

    def _slice(self, name: str, skeleton: Any) -> slice:
        linear, attention = skeleton.get_submodule(name), skeleton.get_submodule(name.rpartition(".")[0])
        style, rank, parts = self._styles[name], self.group.rank, self.group.size
        width = linear.out_features if style in _BY_OUTPUT else linear.in_features
        if style == "colwise" and name.endswith(("k_proj", "v_proj")):
            if hasattr(attention, "head_dim"):  # Gemma 4's layers differ, so its config has no one number.
                kv_heads = width // attention.head_dim
            else:
                kv_heads = getattr(self._config, "num_key_value_heads", None) or self._config.num_attention_heads
            if parts % kv_heads == 0:  # Ranks whose query heads share a KV head each hold a copy of it.
                rank, parts = rank * kv_heads // parts, kv_heads
            else:
                self._require_divisible(kv_heads, "KV heads")
        else:
            self._require_divisible(width, f"features of {name}")
        return slice(rank * width // parts, (rank + 1) * width // parts)

    def _require_divisible(self, count: int, what: str) -> None:
        if count % self.group.size:
            raise ModelError(f"--tp-size {self.group.size} does not divide the model's {count} {what}.")

    def _split_outputs(self, projections: Projections, linear: Any, own: slice, style: str) -> None:
        projections.shard(linear, rows=own)
        if linear.bias is not None:
            _keep(linear.bias, linear.bias[own])
        if style == "colwise_gather_output":
            linear.register_forward_hook(lambda _module, _inputs, output: self.group.join(output))

    def _split_inputs(self, projections: Projections, linear: Any, own: slice, style: str) -> None:
        projections.shard(linear, columns=own)
        if linear.bias is not None and self.group.rank > 0:
            _keep(linear.bias, torch.zeros_like(linear.bias))
        if style == "rowwise_split_input":
            linear.register_forward_pre_hook(lambda _module, inputs: inputs[0][..., own])
        self._sum_over_ranks(linear)

    def _split_experts(self, projections: Projections, experts: Any) -> None:
        """Every rank keeps a slice of every expert's inner width."""
        rank, size = self.group.rank, self.group.size
        width = stack_shape(experts, experts.down_proj)[2]
        self._require_divisible(width, "features of each expert")
        # The gate's rows and those of `up` are two halves, or else take turns.
        rows = torch.arange(2 * width).view(2 if experts.is_concatenated else 1, size, -1)[:, rank].flatten()
        own = slice(rank * width // size, (rank + 1) * width // size)
        projections.shard_experts(experts, experts.gate_up_proj, rows=rows)
        projections.shard_experts(experts, experts.down_proj, columns=own)
        if experts.has_bias:
            _keep(experts.gate_up_proj_bias, experts.gate_up_proj_bias[:, rows])
            _keep(experts.down_proj_bias, experts.down_proj_bias * (rank == 0))
        self._sum_over_ranks(experts)

    def _sum_over_ranks(self, module: nn.Module) -> None:
        self.summed.add(module)
        module.register_forward_hook(lambda _module, _inputs, output: self.group.sum(output))


def _read_plan(model: nn.Module, decoder: Any) -> dict[str, str]:
    """Return the style of each of the decoder's linear layers that the plan splits, by its name in the model."""
    plan = decoder.config.base_model_tp_plan or {}
    if decoder.config.model_type == "gpt_oss":  # transformers only spreads its experts.
        plan = LlamaConfig.base_model_tp_plan
    full_names = {module: name for name, module in model.named_modules()}
    styles = {}
    for name, module in decoder.named_modules():
        style = plan.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", name))
        if isinstance(module, nn.Linear) and style in _BY_OUTPUT + _BY_INPUT:
            styles[full_names[module]] = style
    return styles


def _split_head_norm(model: nn.Module, name: str, features: slice) -> None:
    """Command R+ has a row of norm weights for each head, which its plan leaves out."""
    parent, _, child = name.rpartition(".")
    weight = getattr(getattr(model.get_submodule(parent), child, None), "weight", None)
    if weight is not None and weight.ndim == 2:
        _keep(weight, weight.flatten()[features].view(-1, weight.shape[1]))


def _keep(parameter: Tensor, part: Tensor) -> None:
    parameter.data = part.clone(memory_format=torch.contiguous_format)
