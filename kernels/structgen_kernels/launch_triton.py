"""What the Triton kernels need to know of the GPU, and overlapping one launch with the next."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)


@dataclass(frozen=True)
class Gpu:
    """The defaults describe a small GPU, and serve Triton's CPU interpreter."""

    multiprocessors: int = 4
    shared_bytes: int = 64 * 1024
    is_hopper: bool = False

    @property
    def overlap(self) -> dict[str, Any]:
        """Launch options for a kernel that begins with `await_inputs(OVERLAP)`."""
        return {"OVERLAP": True, "launch_pdl": True} if self.is_hopper else {"OVERLAP": False}


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu()
    found = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(found, "shared_memory_per_block_optin", Gpu.shared_bytes)
    return Gpu(found.multi_processor_count, shared_bytes, bool(HAS_PTX) and found.major == 9)


def dense_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def power_of_two(n: int, at_least: int = 1) -> int:
    return max(at_least, 1 << (n - 1).bit_length())


def ceil_div(n: int, d: int) -> int:
    """triton.cdiv takes microseconds on the host, which an eager step pays in every layer."""
    return -(-n // d)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait for the kernel before this one, and let the next be launched meanwhile. Only then touch what it writes."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
