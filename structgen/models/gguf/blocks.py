"""From GGUF's blocks to a Matrix. The common types keep their codes, and the gguf package widens the others."""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor

from structgen.models.matrices import DenseMatrix, Matrix
from structgen.models.quantized.grouped import GroupedMatrix
from structgen.models.quantized.scheme import Layout
from structgen_kernels.grouped import BITS, GroupedWeight, join_nibbles

Parts = tuple[Tensor, Tensor, Tensor | int | None]  # Of some blocks: codes, a byte each; scales; and zeros.

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def layout_of(kind: str) -> Layout | None:
    return None if kind in FLOATS else _KEPT[kind][0] if kind in _KEPT else Layout(kind)


def read_blocks(kind: str, data: Tensor) -> Matrix:
    """`data` is [out, bytes of a row]."""
    if kind in FLOATS:
        return DenseMatrix(data.view(FLOATS[kind]))
    if kind not in _KEPT:
        return _Dequantized(widen_blocks(kind, data).to(data.device), kind)
    layout, split = _KEPT[kind]
    codes, scales, zeros = split(data.view(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]))
    codes, scales = (part.reshape(len(data), -1).contiguous() for part in (codes, scales))
    if isinstance(zeros, int):
        zeros = torch.full_like(scales, zeros, dtype=torch.uint8)
    zeros = None if zeros is None else zeros.reshape(scales.shape).contiguous()
    return GroupedMatrix(
        GroupedWeight(layout.kind, join_nibbles(codes) if BITS[layout.kind] == 4 else codes, scales, zeros)
    )


def widen_blocks(kind: str, data: Tensor) -> Tensor:
    """In float32, on the CPU."""
    if kind in FLOATS:
        return data.view(FLOATS[kind]).to(torch.float32, copy=True)
    try:
        return torch.from_numpy(gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[kind]))
    except NotImplementedError:
        raise ValueError(f"the gguf package cannot read tensors of the type {kind}") from None


@dataclass(frozen=True, eq=False)
class _Dequantized(DenseMatrix):
    stored_as: str = "GGUF"

    @property
    def kind(self) -> str:
        return self.stored_as

    @property
    def has_product(self) -> bool:
        return False


def _fields(octets: Tensor, run: int, bits: int) -> Tensor:
    """Each run of bytes holds so many numbers in its lowest bits, then as many in the next bits, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=octets.device)
    return (octets.unflatten(1, (-1, 1, run)) >> shifts[:, None] & 2**bits - 1).flatten(1)


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].contiguous().view(torch.float16)


def _five_bits(blocks: Tensor, start: int) -> Tensor:
    return _fields(blocks[:, start + 4 :], 16, 4) | _fields(blocks[:, start : start + 4], 1, 1) << 4


def _k_terms(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and minimums of 6 bits, each in units of a float. The last four have their high bits apart."""
    scales, minimums, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1)
    return _half(blocks, 0) * scales, _half(blocks, 2) * minimums


def _q6_k(blocks: Tensor) -> Parts:
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), 32


_INT4, _INT8 = Layout("int4", 32), Layout("int8", 32)
_KEPT: dict[str, tuple[Layout, Callable[[Tensor], Parts]]] = {
    "Q4_0": (_INT4, lambda b: (_fields(b[:, 2:], 16, 4), _half(b, 0), 8)),
    "Q4_1": (_INT4, lambda b: (_fields(b[:, 4:], 16, 4), _half(b, 0), -_half(b, 2))),
    "Q4_K": (_INT4, lambda b: (_fields(b[:, 16:], 32, 4), *_k_terms(b))),
    "Q5_0": (_INT8, lambda b: (_five_bits(b, 2), _half(b, 0), 16)),
    "Q5_1": (_INT8, lambda b: (_five_bits(b, 4), _half(b, 0), -_half(b, 2))),
    "Q5_K": (_INT8, lambda b: (_fields(b[:, 48:], 32, 4) | _fields(b[:, 16:48], 32, 1) << 4, *_k_terms(b))),
    "Q6_K": (Layout("int8", 16), _q6_k),
    "Q8_0": (_INT8, lambda b: (b[:, 2:] ^ 128, _half(b, 0), 128)),
    "MXFP4": (Layout("fp4", 32), lambda b: (_fields(b[:, 1:], 16, 4), b[:, :1], None)),
}
