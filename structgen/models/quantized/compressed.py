"""compressed-tensors, as llm-compressor writes it: whole numbers of 4 or 8 bits, and FP8."""

import re
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from structgen.models.matrices import Matrix
from structgen.models.quantized.integers import KINDS, integer_matrix, unpack_words
from structgen.models.quantized.scheme import (
    Json,
    Layout,
    Stored,
    Tensors,
    TensorScheme,
    UnknownFormat,
    fp8_matrix,
    prefixes,
    spread,
    take,
)

_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
_STRATEGIES = ("tensor", "channel", "group", "block")


class CompressedTensors(TensorScheme):
    name = "compressed-tensors"

    def __init__(self, config: Json) -> None:
        if config.get("transform_config"):
            raise UnknownFormat("compressed-tensors with transforms, such as SpinQuant's or QuIP's")
        if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise UnknownFormat(f"compressed-tensors in the {sparse} format")
        if config.get("moe_sparsity_config"):
            raise UnknownFormat("compressed-tensors with sparse experts (moe_sparsity_config)")
        self._ignored = config.get("ignore") or ()
        self._layouts: list[tuple[list[str], Layout]] = []
        self._blocks: list[tuple[int, int]] = []
        for group in (config.get("config_groups") or {}).values():
            if not isinstance(group, dict):
                raise UnknownFormat("compressed-tensors with a preset's name for a group's settings")
            if group.get("weights"):
                self._add(group["targets"], group["weights"], group.get("format") or config.get("format"))

    def layout(self, layer: str) -> Layout | None:
        if _names(self._ignored, layer):
            return None
        # A group that names the layer goes before one for its class.
        named = [layout for targets, layout in self._layouts if _names(targets, layer)]
        return next(iter(named + [layout for targets, layout in self._layouts if "Linear" in targets]), None)

    def claim(self, tensors: Tensors) -> dict[str, Stored]:
        found = {}
        for name in (f"{prefix}weight" for prefix in prefixes(tensors, "weight_scale")):
            own = take(tensors, f"{name}_", ["scale"], ("zero_point", "g_idx"))
            if f"{name}_packed" in tensors:
                own |= take(tensors, f"{name}_", ("packed", "shape"))
                found[name] = Stored(own, partial(self._decode_packed, width=int(own.pop("shape")[-1])))
            else:
                found[name] = Stored(own | {"weight": take(tensors, name, [""])[""]}, self._decode_bytes)
        return found

    def _add(self, targets: list[str], weights: Json, container: str | None) -> None:
        bits, number = weights.get("num_bits", 8), weights.get("type", "int")
        if container not in _FORMATS:
            raise UnknownFormat(f"compressed-tensors in the {container} format")
        if (number, bits) not in (("int", 4), ("int", 8), ("float", 8)):
            raise UnknownFormat(f"compressed-tensors with {bits}-bit {number} weights")
        if (strategy := weights.get("strategy") or "channel") not in _STRATEGIES:
            raise UnknownFormat(f"compressed-tensors with the {strategy} strategy")
        if weights.get("sub_block_structure"):
            raise UnknownFormat("compressed-tensors with sub-blocks")
        rows, group = weights.get("block_structure") or (1, max(weights.get("group_size") or 0, 0))
        self._blocks += [(rows, group)] if group else []
        self._layouts.append((targets, Layout("fp8" if number == "float" else KINDS[bits], group or None)))
        self.reorders |= weights.get("actorder") in (True, "group", "dynamic")

    def _decode_packed(
        self, packed: Tensor, scale: Tensor, width: int, zero_point: Tensor | None = None, g_idx: Tensor | None = None
    ) -> Matrix:
        bits = 32 * packed.shape[1] // width
        if bits not in KINDS:
            raise UnknownFormat(f"compressed-tensors with {bits}-bit weights")
        if zero_point is not None and zero_point.dtype == torch.int32:  # Packed too, but down the rows.
            zeros = unpack_words(zero_point.T, bits).T[: len(packed)]
        else:
            zeros = _unsigned(zero_point, scale, bits)
        return self._integers(bits, unpack_words(packed, bits)[:, :width], scale, zeros, g_idx)

    def _decode_bytes(
        self, weight: Tensor, scale: Tensor, zero_point: Tensor | None = None, g_idx: Tensor | None = None
    ) -> Matrix:
        if weight.dtype == torch.int8:
            return self._integers(8, weight.view(torch.uint8) ^ 128, scale, _unsigned(zero_point, scale, 8), g_idx)
        if g_idx is not None or (zero_point is not None and zero_point.float().any()):
            raise UnknownFormat("FP8 with zero points or reordered inputs")
        return fp8_matrix(weight, spread(scale, (len(weight), weight.shape[1]), self._blocks))

    def _integers(self, bits: int, codes: Tensor, scale: Tensor, zeros: Tensor, g_idx: Tensor | None) -> Matrix:
        unset = g_idx is None or bool((g_idx < 0).any())
        groups = [group for rows, group in self._blocks if rows == 1]
        return integer_matrix(bits, codes, scale, zeros, groups, None if unset else g_idx)


def _unsigned(zero_point: Tensor | None, scale: Tensor, bits: int) -> Tensor:
    """The format's numbers are signed, and ours start at 0."""
    signed = torch.zeros_like(scale) if zero_point is None else zero_point
    return (signed.int() + 2 ** (bits - 1)).to(torch.uint8)


def _names(patterns: Iterable[str], layer: str) -> bool:
    return any(re.match(name[3:], layer) if name.startswith("re:") else name == layer for name in patterns)
