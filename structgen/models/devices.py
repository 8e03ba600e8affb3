"""Choosing the device and number types, and checking that the weights fit."""

import logging
import re
from pathlib import Path

import psutil
import torch

from structgen.models.errors import ModelError

logger = logging.getLogger(__name__)

_DTYPES = {
    "half": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "float32": torch.float32,
}
NARROW_DTYPES = frozenset({torch.bfloat16, torch.float16})
_KV_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_GIB = 2**30
_LEAST_CAPABILITY = 8  # Older GPUs have no bfloat16, and Triton does not support them.
_NEWER_DRIVER = "Update the NVIDIA driver, or install a PyTorch that was built for its CUDA from pytorch.org"


def use_device(name: str | None, count: int = 1, *, needs_kernels: bool = True) -> torch.device:
    """Return the first of `count` consecutive devices: the one named, else a GPU where there is one.

    A GPU becomes the thread's current device, which is where Triton launches.
    """
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and (fault := _old_driver()):
            logger.warning("The model runs on the CPU, since the GPU cannot be used: %s. %s.", fault, _NEWER_DRIVER)
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise ModelError(f"--device must be cpu, cuda or cuda:N, got {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if fault := _old_driver():
            raise ModelError(f"--device {name} cannot be used: {fault}. {_NEWER_DRIVER}, or use --device cpu.")
        why = "PyTorch finds no NVIDIA GPU" if torch.version.cuda else "this build of PyTorch has no CUDA support"
        raise ModelError(f"--device {name} cannot be used: {why}. Use --device cpu.")
    first, found = int(number or 0), torch.cuda.device_count()
    if first + count > found:
        raise ModelError(f"--device {name} with --tp-size {count} needs {first + count} GPUs, but there are {found}.")
    for index in range(first, first + count):
        major, minor = torch.cuda.get_device_capability(index)
        if needs_kernels and major < _LEAST_CAPABILITY and not torch.version.hip:
            raise ModelError(
                f"cuda:{index} ({torch.cuda.get_device_name(index)}) has compute capability {major}.{minor}, and the "
                f"kernels need {_LEAST_CAPABILITY}.0 or more, as an A10, an A100, an L4 or an RTX 3060 has. "
                "Name another GPU with --device cuda:N, or use --device cpu."
            )
    torch.cuda.set_device(first)
    return torch.device("cuda", first)


def _old_driver() -> str | None:
    """Where PyTorch finds no GPU because of the driver's age, which it tells only when made to start CUDA."""
    if torch.version.cuda is None:
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if found := re.search(r"too old \(found version (\d+)\)", str(error)):
            major, rest = divmod(int(found[1]), 1000)
            return f"its driver is for CUDA {major}.{rest // 10}, and this PyTorch needs CUDA {torch.version.cuda}"
    return None


def choose_dtype(name: str, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return the type to compute in. "auto" is the checkpoint's on a GPU and float32 on a CPU."""
    if name == "auto":
        return stored if device.type == "cuda" and stored in _DTYPES.values() and stored else torch.float32
    if name not in _DTYPES:
        raise ModelError(f"--dtype must be one of auto, {', '.join(_DTYPES)}; got {name!r}.")
    return _DTYPES[name]


def choose_kv_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """Return the type that keys and values are stored in."""
    if name not in ("auto", *_KV_DTYPES):
        raise ModelError(f"--kv-cache-dtype must be auto, {' or '.join(_KV_DTYPES)}; got {name!r}.")
    return _KV_DTYPES.get(name, dtype)


def free_bytes(device: torch.device) -> int:
    """Return how much memory new tensors on the device can take, within the container's limit if there is one."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return min(psutil.virtual_memory().available, host_bytes() - psutil.Process().memory_info().rss)


def host_bytes() -> int:
    """Return the machine's memory, or the container's limit if that is lower."""
    total = psutil.virtual_memory().total
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No cgroup, or "max".
        return total


def in_words(size: float) -> str:
    """A number of bytes, for a message."""
    return f"{size / _GIB:.1f} GiB" if size >= _GIB else f"{size / 2**20:.1f} MiB"


def require_memory(what: str, needed: int, device: torch.device, remedy: str) -> None:
    """Raise ModelError unless the device has `needed` bytes free."""
    free = free_bytes(device)
    if needed > free:
        raise ModelError(
            f"Too little memory for {what}: {in_words(needed)} is needed and {in_words(free)} is free "
            f"on {device}. {remedy}"
        )
