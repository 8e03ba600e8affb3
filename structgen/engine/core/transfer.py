"""Host-to-device copies that do not wait for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def upload(values: Any, dtype: DTypeLike, device: torch.device) -> Tensor:
    """A few `values` as a tensor on `device`.

    A copy from pageable memory would wait for the running forward pass. torch recycles the pinned block
    only once the copy is done.
    """
    array = np.asarray(values, dtype)
    if device.type != "cuda":
        return torch.from_numpy(array).to(device)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array  # Not by torch, whose pool of threads would wake and spin beside the masks' own.
    return pinned.to(device, non_blocking=True)
