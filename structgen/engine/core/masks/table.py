"""The mask of each slot, where the sampler reads it."""

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.engine.core.run.transfer import upload

NO_MASK = -1


class MaskTable:
    """One row for each slot, on the device, and then those that a step's drafts share."""

    def __init__(self, num_slots: int, num_draft_rows: int, vocab_size: int, device: torch.device) -> None:
        self.num_slots = num_slots
        shape = (num_slots + num_draft_rows, -(-vocab_size // 32))
        self.rows = torch.zeros(shape, dtype=torch.int32, device=device)
        self._vocab_size = vocab_size
        self._held = [b""] * len(self.rows)
        self._staging = torch.zeros(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._staged_bytes = self._staging.numpy().data.cast("B")

    def write(self, masks: dict[int, bytes]) -> None:
        """Set the rows of these slots. The device must be done with the last write.

        Inside a string a sample's mask stays the same object for many steps, and is not sent again.
        """
        changed = [slot for slot, mask in masks.items() if mask is not self._held[slot]]
        if not changed:
            return
        for index, slot in enumerate(changed):
            mask = self._held[slot] = masks[slot]
            self._staged_bytes[index * len(mask) : (index + 1) * len(mask)] = mask
        device = self.rows.device
        staged = self._staging[: len(changed)].to(device, non_blocking=True)
        self.rows.index_copy_(0, upload(changed, np.int64, device), staged)

    def count_allowed(self, slot: int) -> int:
        return int(np.bitwise_count(np.frombuffer(self._held[slot], np.uint32)).sum())

    def allowed_by_any(self, slots: list[int]) -> NDArray[np.intp]:
        union = np.bitwise_or.reduce([np.frombuffer(self._held[slot], np.uint8) for slot in slots])
        return np.flatnonzero(np.unpackbits(union, count=self._vocab_size, bitorder="little"))
