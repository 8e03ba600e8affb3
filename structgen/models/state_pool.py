"""The tensors that hold the states of recurrent layers."""

import math

import torch
from torch import Tensor

from structgen.models.devices import require_memory
from structgen.models.kv_pool import lazy_zeros

StateShape = tuple[tuple[int, ...], torch.dtype]


class StatePool:
    """Each recurrent layer's states, [rows, ...], by the layer's index: its convolution's, then any delta rule's."""

    def __init__(self, shapes: dict[int, list[StateShape]], device: torch.device) -> None:
        self._shapes = shapes
        self._device = device
        self.layers: dict[int, tuple[Tensor, ...]] = {}
        self.bytes_per_row = sum(math.prod(shape) * dtype.itemsize for own in shapes.values() for shape, dtype in own)

    def allocate(self, num_rows: int) -> None:
        """Drop all rows and make new, zeroed ones."""
        self.layers.clear()
        remedy = "Lower --max-running-requests."
        require_memory(f"{num_rows} recurrent states", num_rows * self.bytes_per_row, self._device, remedy)
        for index, own in self._shapes.items():
            self.layers[index] = tuple(lazy_zeros((num_rows, *shape), dtype, self._device) for shape, dtype in own)
