"""CUDA graphs of the forward pass, one for each bucket of step sizes."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from structgen.models.batch import ForwardBatch


def bucket_sizes(max_tokens: int) -> list[int]:
    """Token counts up to `max_tokens`, close enough that padding to the next one costs little."""
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 384, 16), *range(384, 768, 32), *range(768, 1280, 64)]
    sizes += range(1280, max_tokens, 128)
    return [size for size in sizes if size < max_tokens] + [max_tokens]


class StepGraphs:
    """Replays `forward` on inputs at fixed addresses.

    A bucket fixes the number of tokens but not how they are shared among sequences, so steps with forced
    text or a prompt chunk replay a graph as plain decoding does.
    """

    def __init__(
        self, forward: Callable[[ForwardBatch], Tensor], padding_batch: Callable[[int], ForwardBatch], max_tokens: int
    ) -> None:
        self.sizes = bucket_sizes(max_tokens)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in reversed(self.sizes):  # Largest first, so that the others fit in its memory.
                batch = padding_batch(size)
                forward(batch)  # Kernels compile and libraries allocate on a first call, which a capture forbids.
                stream.synchronize()
                batch.clear_memos()
                graph = torch.cuda.CUDAGraph()
                # Other threads of an in-process caller may go on using CUDA meanwhile.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    self._graphs[size] = graph, forward(batch)
                finally:
                    graph.capture_end()

    def bucket(self, num_tokens: int) -> int | None:
        """The smallest captured size that holds this many tokens."""
        index = bisect_left(self.sizes, num_tokens)
        return self.sizes[index] if index < len(self.sizes) else None

    def replay(self, size: int) -> Tensor:
        """The hidden states, [size, hidden], which the next replay overwrites."""
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden
