"""Random weights for a quantised config, made as they are held, so that the 16-bit model never has to fit."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from structgen.models.matrices import DenseMatrix, Matrix, placeholder
from structgen.models.quantized.assembly import Reader, matrix_shape
from structgen.models.quantized.grouped import GroupedMatrix
from structgen.models.quantized.scheme import Layout, fp8_matrix
from structgen_kernels.grouped import BITS, E8M0_BIAS, GroupedWeight

_SPREAD = 0.02  # As transformers draws weights.


def fill_at_random(model: Any, packed: dict[str, Layout], device: torch.device) -> None:
    """Give a model on the meta device placeholders for these parameters, and transformers' own start for the others."""
    shapes = {name: model.get_parameter(name).shape for name in packed}
    dtype = model.dtype
    for name in packed:  # Initialising them costs nothing while they are empty.
        _set(model, name, torch.empty((0,) * len(shapes[name]), dtype=dtype, device="meta"))
    model.to_empty(device=device)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with device:
        model.init_weights()
    for name, shape in shapes.items():
        _set(model, name, placeholder(shape, dtype, device))


def random_readers(skeleton: Any, packed: dict[str, Layout], seed: int) -> dict[str, Reader]:
    return {
        name: partial(random_matrix, layout, *matrix_shape(skeleton, name), seed=(seed + index) % 2**63)
        for index, (name, layout) in enumerate(packed.items())
    }


def random_matrix(layout: Layout, height: int, width: int, device: torch.device, seed: int = 0) -> Matrix:
    generator, bits = torch.Generator(device).manual_seed(seed), BITS.get(layout.kind)
    if bits is None:
        return DenseMatrix(torch.randn(height, width, generator=generator, device=device).mul_(_SPREAD).half())
    codes = torch.empty(height, width * bits // 8, dtype=torch.uint8, device=device).random_(generator=generator)
    terms = codes.new_empty(height, width // math.gcd(width, layout.group or width))
    if layout.kind == "fp4":
        return GroupedMatrix(GroupedWeight("fp4", codes, terms.fill_(E8M0_BIAS - 7)))
    if layout.kind == "fp8":  # Sizes below 2, and so no NaN.
        codes = codes.bitwise_and_(0xBF).view(torch.float8_e4m3fn)
        return fp8_matrix(codes, torch.full_like(terms, 2 * _SPREAD, dtype=torch.float32))
    scales = torch.full_like(terms, _SPREAD * math.sqrt(12) / 2**bits, dtype=torch.float16)
    zeros = terms.random_(2 ** (bits - 1) - 1, 2 ** (bits - 1) + 1, generator=generator)
    return GroupedMatrix(GroupedWeight(layout.kind, codes, scales, zeros))


def _set(model: Any, name: str, value: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, nn.Parameter(value))
