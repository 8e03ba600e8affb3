"""The mask of each slot, where the sampler reads it."""

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.engine.core.transfer import upload

NO_MASK = -1


class MaskTable:
    """One row for each slot, on the host and on the device."""

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._host = np.zeros((num_slots, -(-vocab_size // 32)), np.int32)
        self._vocab_size = vocab_size
        self.rows = torch.from_numpy(self._host).to(device)  # On a CPU, the same memory.

    def write(self, masks: dict[int, NDArray[np.int32]]) -> None:
        """Set the rows of these slots. Inside a string a mask stays the same for many steps, and is not sent again."""
        changed = [slot for slot, mask in masks.items() if mask.tobytes() != self._host[slot].tobytes()]
        for slot in changed:
            self._host[slot] = masks[slot]
        device = self.rows.device
        if changed and device.type != "cpu":
            self.rows.index_copy_(0, upload(changed, np.int64, device), upload(self._host[changed], np.int32, device))

    def count_allowed(self, slots: list[int]) -> list[int]:
        return np.bitwise_count(self._host[slots].view(np.uint32)).sum(1).tolist()

    def allowed_by_any(self, slots: list[int]) -> NDArray[np.intp]:
        union = np.bitwise_or.reduce(self._host[slots])
        return np.flatnonzero(np.unpackbits(union.view(np.uint8), count=self._vocab_size, bitorder="little"))
