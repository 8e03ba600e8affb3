"""Host-to-device copies that do not wait for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def upload(values: Any, dtype: DTypeLike, device: torch.device) -> Tensor:
    """`values` as a tensor on `device`.

    A copy from pageable memory would wait for the running forward pass. torch recycles the pinned block
    only once the copy is done.
    """
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
