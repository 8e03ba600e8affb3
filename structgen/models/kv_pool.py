"""The paged tensors that hold keys and values."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from structgen.models.devices import require_memory
from structgen.models.errors import ModelError

_CACHE_LINE = 64


@dataclass(frozen=True)
class KVShape:
    """What one layer keeps for each token."""

    heads: int
    key_dim: int
    value_dim: int
    latent: bool = False  # The value is the start of the key, so only the key is stored.

    @property
    def size(self) -> int:
        return self.heads * (self.key_dim if self.latent else self.key_dim + self.value_dim)


class KVPool:
    """Each layer's keys and values, [pages, page_size, heads, dim], by the layer's index."""

    def __init__(
        self, shapes: dict[int, KVShape], borrowed: dict[int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.borrowed = borrowed  # Layers that store nothing, as Gemma 4's last ones, and whose tensors they read.
        self._shapes = shapes
        self._dtype = dtype
        self._device = device
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.bytes_per_token = sum(shape.size for shape in shapes.values()) * dtype.itemsize

    def allocate(self, num_pages: int, page_size: int) -> None:
        """Drop all pages and make new, zeroed ones."""
        if num_pages < 1 or page_size < 1 or page_size & (page_size - 1):
            raise ModelError(f"A KV pool needs pages whose size is a power of two; got {num_pages} of {page_size}.")
        self.layers.clear()
        tokens = num_pages * page_size
        remedy = "Lower --max-total-tokens or --mem-fraction-static."
        require_memory(f"a KV pool of {tokens} tokens", tokens * self.bytes_per_token, self._device, remedy)
        zeros = partial(lazy_zeros, dtype=self._dtype, device=self._device)
        for index, shape in self._shapes.items():
            rows = (num_pages, page_size, shape.heads)
            keys = zeros((*rows, shape.key_dim))
            values = keys[..., : shape.value_dim] if shape.latent else zeros((*rows, shape.value_dim))
            self.layers[index] = (keys, values)
        self.layers |= {index: self.layers[owner] for index, owner in self.borrowed.items()}


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # Unlike torch's, numpy's zeros take no memory until they are written.
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
