"""Summing and joining tensors across the ranks: the processes that a model is split over."""

from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TIMEOUT = timedelta(minutes=10)


class RankGroup:
    """A process group of its own, so that a program's default group and other engines are left alone."""

    def __init__(self, rank: int, size: int, *, in_order: bool = False) -> None:
        self.rank = rank
        self.size = size
        self._in_order = in_order
        self._backend: Any = None

    def connect(self, store_file: str, device: torch.device) -> None:
        """Meet the other ranks, which call this at the same time."""
        store = dist.FileStore(store_file, self.size)
        if device.type == "cuda":
            self._backend = dist.ProcessGroupNCCL(store, self.rank, self.size, dist.ProcessGroupNCCL.Options())
            return
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]  # The default listens on the network.
        options._timeout = _TIMEOUT
        self._backend = gloo(store, self.rank, self.size, options)

    def sum(self, part: Tensor) -> Tensor:
        """Return the sum of all ranks' tensors. `part` may be overwritten."""
        if self._in_order:  # For batch invariance: allreduce adds in an order that depends on the tensor's size.
            return reduce(torch.add, self._gather(part))
        total = part.contiguous()
        self._backend.allreduce([total]).wait()
        return total

    def join(self, part: Tensor) -> Tensor:
        """Return all ranks' tensors side by side."""
        return torch.cat(self._gather(part), dim=-1)

    def abort(self) -> None:
        """Give up on collectives in flight. NCCL, unlike gloo, would wait for a dead rank."""
        if self._backend is not None and self._backend.name() == "nccl":
            self._backend.abort()

    def _gather(self, part: Tensor) -> list[Tensor]:
        parts = [part.new_empty(part.shape) for _ in range(self.size)]
        self._backend.allgather([parts], [part.contiguous()]).wait()
        return parts
