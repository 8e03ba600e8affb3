"""FP8 and MXFP4: small floats."""

import torch
from torch import Tensor

from structgen.models.matrices import Matrix
from structgen.models.quantized.grouped import GroupedMatrix
from structgen.models.quantized.scheme import (
    Json,
    Layout,
    Stored,
    Tensors,
    TensorScheme,
    UnknownFormat,
    fp8_matrix,
    is_listed,
    prefixes,
    spread,
    take,
)
from structgen_kernels.grouped import GroupedWeight

_MX_GROUP = 32


class Fp8(TensorScheme):
    """A scale for each block, row or tensor. It multiplies, even where its name ends in `_inv`."""

    name = "FP8"

    def __init__(self, config: Json) -> None:
        if (number := config.get("fmt") or "e4m3") != "e4m3":
            raise UnknownFormat(f"FP8 in {number}")
        block = config.get("weight_block_size")
        self._blocks = [(block[0], block[1])] if block else []
        self._left_out = config.get("modules_to_not_convert") or config.get("ignored_layers")

    def layout(self, layer: str) -> Layout | None:
        return None if is_listed(layer, self._left_out) else Layout("fp8", self._blocks[0][1] if self._blocks else None)

    def claim(self, tensors: Tensors) -> dict[str, Stored]:
        found = {}
        for ending in ("_scale_inv", "_scale"):
            for name in prefixes(tensors, ending):
                if name in tensors:
                    own = {"weight": tensors.pop(name), "scales": tensors.pop(name + ending)}
                    found[name] = Stored(own, self._decode)
        return found

    def _decode(self, weight: Tensor, scales: Tensor) -> Matrix:
        return fp8_matrix(weight, spread(scales, (len(weight), weight.shape[1]), self._blocks))


class Mxfp4(TensorScheme):
    """gpt-oss's experts."""

    name = "MXFP4"

    def __init__(self, config: Json) -> None:
        self._left_out = config.get("modules_to_not_convert")

    def layout(self, layer: str) -> Layout | None:
        return Layout("fp4", _MX_GROUP) if ".experts." in layer and not is_listed(layer, self._left_out) else None

    def claim(self, tensors: Tensors) -> dict[str, Stored]:
        return {
            name: Stored(take(tensors, f"{name}_", ("blocks", "scales")), self._decode)
            for name in prefixes(tensors, "_blocks")
        }

    @staticmethod
    def _decode(blocks: Tensor, scales: Tensor) -> Matrix:
        if {blocks.dtype, scales.dtype} != {torch.uint8} or blocks.shape != (*scales.shape, _MX_GROUP // 2):
            raise UnknownFormat(f"MXFP4 blocks of shape {tuple(blocks.shape)} and type {blocks.dtype}")
        return GroupedMatrix(GroupedWeight("fp4", blocks.flatten(1), scales))
