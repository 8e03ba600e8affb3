"""A GGUF file's tensors under transformers' names, with the changes of llama.cpp's converter undone."""

import math
import re
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from structgen.models.gguf.blocks import layout_of, read_blocks, widen_blocks
from structgen.models.gguf.description import TABLE
from structgen.models.gguf.files import files_of
from structgen.models.hub import read_json
from structgen.models.matrices import Matrix
from structgen.models.quantized.scheme import Json, Layout, Scheme, Stored, Tensors, UnknownFormat, in_order

Found = dict[str, tuple[str, Tensor]]  # By name: the type, and the bytes as [..., bytes of a row].

_NORMS_PLUS_ONE = ("gemma3", "qwen35", "qwen35moe")
# The end of a parameter's name, for those that the gguf package's table lacks -> that of the tensor's.
_SPECIAL = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
}
_SHARED_KV = re.compile(r"blk\.\d+\.attn_(k|v|k_norm)\.weight")  # Gemma 4 stores them for layers that use another's.


class Gguf(Scheme):
    name = "GGUF"

    def __init__(self, config: Json) -> None:
        if "types" not in config:
            raise UnknownFormat("GGUF's types in safetensors files")
        self._architecture, self._layers, self._types = config["architecture"], config["layers"], config["types"]
        known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(known[self._architecture], self._layers)
        self.reorders = self._architecture.startswith("qwen35")

    def layout(self, layer: str) -> Layout | None:
        layer = layer.replace("experts.0.up_proj", "experts.gate_up_proj").replace("experts.0.", "experts.")
        name = self._tensor_name(layer if ".experts." in layer else f"{layer}.weight")
        return layout_of(self._types.get(name) or self._types.get(name.replace("gate_up", "up"), "F32"))

    def read(self, path: str, revision: str | None, skeleton: Any) -> tuple[Tensors, dict[str, Stored]]:
        found, tensors, stored = _map_files(path, revision), Tensors(), dict[str, Stored]()
        parameters = dict(skeleton.named_parameters())
        buffers = {name: own for name, own in skeleton.named_buffers() if name in skeleton.state_dict()}
        for name, parameter in (parameters | buffers).items():
            own = self._tensor_name(name)
            if own not in found and "gate_up_exps" in own:
                halves = [found.pop(own.replace("gate_up", half)) for half in ("gate", "up")]
                if name.endswith("bias"):  # Only gpt-oss has them, and its rows take turns.
                    tensors[name] = torch.stack([widen_blocks(*half) for half in halves], -1).flatten(1)
                else:
                    stored |= _one_by_one(name.removesuffix("gate_up_proj"), halves)
            elif own in found:
                kind, data = found.pop(own)
                rows, columns = self._orders(name, skeleton.config)
                if parameter.ndim == data.ndim > 1 and not name.endswith("bias"):
                    stored[name] = Stored({"data": data}, partial(_read_matrix, kind, rows, columns))
                else:
                    values = self._as_trained(name, widen_blocks(kind, data))
                    tensors[name] = (values if rows is None else values[rows]).view(parameter.shape)
        if unused := [name for name in found if not self._is_spare(name)]:
            raise ValueError(f"it has tensors that {skeleton.config.model_type} has no place for, such as {unused[0]}")
        return tensors, stored

    def _tensor_name(self, name: str) -> str:
        for ending, own in _SPECIAL.items():
            if name.endswith(ending):
                return f"blk.{name.split('.')[2]}.{own}"
        own = self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        return own if own.endswith((".weight", ".bias", ".ssm_a")) else f"{own}.weight"

    def _is_spare(self, name: str) -> bool:
        predicts_ahead = name.startswith("blk.") and int(name.split(".")[1]) >= self._layers
        shared = self._architecture == "gemma4" and _SHARED_KV.fullmatch(name) is not None
        return name.startswith("rope_") or predicts_ahead or shared

    def _as_trained(self, name: str, values: Tensor) -> Tensor:
        if name.endswith("A_log"):
            return values.neg().log()
        shifted = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        return values - 1 if shifted and self._architecture in _NORMS_PLUS_ONE else values

    def _orders(self, name: str, config: Any) -> tuple[Tensor | None, Tensor | None]:
        """Where each row is in the file, and which input each of its columns is for; None for no change."""
        part = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
        if self._architecture == "llama" and part in ("q_proj", "k_proj"):  # RoPE's pairs are neighbours there.
            heads = config.num_attention_heads if part == "q_proj" else config.num_key_value_heads
            return torch.arange(heads * config.head_dim).view(heads, -1, 2).mT.flatten(), None
        if ".linear_attn." not in name or part == "norm":
            return None, None
        # There the value heads take turns among the key heads, and here each key head's are together.
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        width = 1 if part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else config.linear_value_head_dim
        order = torch.arange(values * width).view(-1, keys, width).transpose(0, 1).flatten()
        if part == "out_proj":
            return None, order.argsort() if keys != values else None
        before = 2 * keys * config.linear_key_head_dim if part in ("in_proj_qkv", "conv1d") else 0
        return torch.cat([torch.arange(before), before + order]), None


def _map_files(path: str, revision: str | None) -> Found:
    table, files = read_json(path, TABLE, revision), [file.fetch() for file in files_of(path, revision)]
    if [file.stat().st_size for file in files] != table["sizes"]:
        raise ValueError("the file changed while it was being read; try again")
    parts = [torch.from_file(str(file), size=file.stat().st_size, dtype=torch.uint8) for file in files]
    found = {}
    for name, (part, start, kind, shape) in table["tensors"].items():
        sides = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[kind])
        found[name] = kind, parts[part][start : start + math.prod(sides)].view(sides)
    return found


def _one_by_one(experts: str, halves: list[tuple[str, Tensor]]) -> dict[str, Stored]:
    return {
        f"{experts}{index}.{half}_proj.weight": Stored({"data": own}, partial(read_blocks, kind))
        for half, (kind, data) in zip(("gate", "up"), halves, strict=True)
        for index, own in enumerate(data)
    }


def _read_matrix(kind: str, rows: Tensor | None, columns: Tensor | None, data: Tensor) -> Matrix:
    matrix = read_blocks(kind, data if rows is None else data[rows])
    return in_order(matrix, None if columns is None else columns.to(data.device))
