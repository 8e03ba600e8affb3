"""Matrix products of weights and activations in 8-bit floats, as fp8.py rounds them."""

import torch
from torch import Tensor

from structgen_kernels import dispatch
from structgen_kernels.fp8 import Fp8Rows, round_rows
from structgen_kernels.linear import PackedLinear

_FEW_ROWS = 128  # Up to this many, our product beats cuBLAS on an H100.
_ALIGNMENT = 16  # cuBLAS takes only weights whose sides are multiples of this.


def has_fp8_products(device: torch.device) -> bool:
    """Whether Fp8Linear runs on the device."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


class Fp8Linear:
    """y = x @ weight.T + bias in `dtype`, for x of shape [..., in_features], or rows that are rounded already.

    With `invariant`, a row's result does not depend on the other rows, bit for bit. A CPU rounds as a GPU does and
    then multiplies in float32, so it gains no speed.
    """

    def __init__(self, weight: Fp8Rows, bias: Tensor | None, dtype: torch.dtype, *, invariant: bool = False) -> None:
        self._scales, self._bias, self._dtype, self._invariant = weight.scales, bias, dtype, invariant
        self._width = len(weight.scales)
        self._values: Tensor | PackedLinear = weight.values
        if not dispatch.uses_triton(weight.values):
            self._values = PackedLinear(weight.values.float(), invariant=invariant)

    def __call__(self, x: Tensor | Fp8Rows) -> Tensor:
        if isinstance(x, Tensor):
            return self(round_rows(x.reshape(-1, x.shape[-1]))).view(*x.shape[:-1], self._width)
        if not len(x.scales):
            return x.scales.new_empty(0, self._width, dtype=self._dtype)
        return self._multiply(x)

    def gated(self, x: Tensor | Fp8Rows, gelu: bool) -> Tensor | None:
        """As in PackedLinear."""
        if not isinstance(self._values, Tensor) or self._bias is not None or self._invariant:
            return None
        from structgen_kernels.gated_triton import gated_product

        rows = round_rows(x) if isinstance(x, Tensor) else x
        return gated_product(rows.values, self._values, gelu, (rows.scales, self._scales), self._dtype)

    def unpack(self) -> Tensor:
        """The weight that this multiplies by."""
        values = self._values if isinstance(self._values, Tensor) else self._values.unpack()
        return (values.float() * self._scales[:, None]).to(self._dtype)

    def _multiply(self, x: Fp8Rows) -> Tensor:
        if isinstance(self._values, Tensor):
            return self._on_gpu(x, self._values)
        y = self._values(x.values.float()).mul_(self._scales).mul_(x.scales[:, None])
        return (y if self._bias is None else y.add_(self._bias)).to(self._dtype)

    def _on_gpu(self, x: Fp8Rows, weight: Tensor) -> Tensor:
        from structgen_kernels.launch_triton import gpu_of
        from structgen_kernels.linear_triton import choose_tile, count_parts, tiled_product

        rows, gpu = len(x.scales), gpu_of(weight.device)
        suits_library = self._dtype == torch.bfloat16 and not any(side % _ALIGNMENT for side in weight.shape)
        if rows > _FEW_ROWS and suits_library and weight.is_cuda and not self._invariant:
            scales = x.scales[:, None], self._scales[None]
            return torch._scaled_mm(x.values, weight.T, *scales, self._bias, out_dtype=self._dtype, use_fast_accum=True)
        parts, tile = count_parts(weight, gpu), choose_tile(rows, weight, gpu)
        return tiled_product(x.values, weight, self._bias, parts, tile, (x.scales, self._scales), self._dtype)
