"""Host-to-device copies that do not wait for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

_QUEUED_BYTES = 4096


def upload(values: Any, dtype: DTypeLike, device: torch.device) -> Tensor:
    """A few `values` as a tensor on `device`.

    CUDA queues a small copy with its data. A larger one from pageable memory would wait for the running forward pass,
    so it goes by way of a pinned block, which torch recycles only once the copy is done.
    """
    array = np.asarray(values, dtype)
    is_cuda = device.type == "cuda"
    if not is_cuda or array.nbytes <= _QUEUED_BYTES:
        return torch.from_numpy(array).to(device, non_blocking=is_cuda)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array  # Not by torch, whose pool of threads would wake and spin beside the masks' own.
    return pinned.to(device, non_blocking=True)
