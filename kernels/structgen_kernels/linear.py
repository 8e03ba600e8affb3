"""Matrix products against a fixed weight, laid out once for the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels import dispatch

Product = Callable[[Tensor], Tensor]
Unpack = Callable[[], Tensor]

# CPU libraries pick their kernel, and so their order of summation, from the number of rows. The batch-invariant
# product always hands them this many, a multiple of their register tiles.
INVARIANT_ROWS = 24
PACKING_ROWS = 64  # The batch size for which oneDNN lays a weight out; any other works too.


class PackedLinear:
    """y = x @ weight.T + bias, for x of shape [..., in_features].

    On a CPU the weight is copied, so build a new object after changing it. With `invariant`, a row's result does not
    depend on the other rows or on their number, bit for bit.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, invariant: bool = False) -> None:
        self._out_features = len(weight)
        bias = None if bias is None else bias.detach()
        self._product, self._unpack = _choose_product(weight.detach(), bias, invariant)
        self._may_fuse = dispatch.uses_triton(weight) and bias is None and not invariant

    def __call__(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_empty(*x.shape[:-1], self._out_features)
        if x.ndim == 2:
            return self._product(x)
        return self._product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self._out_features)

    def gated(self, x: Tensor, gelu: bool) -> Tensor | None:
        """`gelu_and_mul` or `silu_and_mul` of the product of [R, in_features], if the device has a kernel for both."""
        if not self._may_fuse:
            return None
        from structgen_kernels.gated_triton import gated_product

        return gated_product(x, self._unpack(), gelu)

    def unpack(self) -> Tensor:
        """The weight that this multiplies by, so that its owner need not keep one."""
        return self._unpack()


def _choose_product(weight: Tensor, bias: Tensor | None, invariant: bool) -> tuple[Product, Unpack]:
    if dispatch.uses_triton(weight):
        from structgen_kernels.linear_gpu import choose_product

        return choose_product(weight, bias, invariant), weight.detach
    product, unpack = _pack(weight, bias, invariant)
    return partial(_in_fixed_tiles, product) if invariant else product, unpack


def _pack(weight: Tensor, bias: Tensor | None, invariant: bool) -> tuple[Product, Unpack]:
    if weight.device.type == "cpu" and weight.dtype == torch.float32:
        if not invariant and _has_fbgemm() and _fits_float16(weight):
            halved = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
            return (
                lambda x: torch.ops.quantized.linear_dynamic_fp16(x, halved),
                lambda: torch.ops.quantized.linear_unpack_fp16(halved)[0].float(),
            )
        if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), PACKING_ROWS)
            return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], ""), packed.to_dense
    return partial(F.linear, weight=weight, bias=bias), weight.detach


def _has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_prepack_fp16")


def _fits_float16(weight: Tensor) -> bool:
    """Whether float16 storage loses less than float32's own rounding, as it does for a 16-bit checkpoint.

    FBGEMM then reads half the bytes and still multiplies and sums in float32.
    """
    blocks = weight.split(1024)
    lost = torch.stack([(block - block.half()).norm() for block in blocks]).norm()
    return bool(lost <= 2**-24 * torch.stack([block.norm() for block in blocks]).norm())


def _in_fixed_tiles(product: Product, x: Tensor) -> Tensor:
    padded = F.pad(x, (0, 0, 0, -len(x) % INVARIANT_ROWS)).contiguous()
    return torch.cat([product(tile) for tile in padded.split(INVARIANT_ROWS)])[: len(x)]
