"""Device time of a call, for the kernel benchmarks."""

import statistics
from collections.abc import Callable, Sequence

import torch
from triton.testing import do_bench

Timer = Callable[[Sequence[Callable[[], object]]], float]
COLD_BYTES = 256 << 20  # Several times a GPU's cache.


def copies_to_stay_cold(num_bytes: int) -> int:
    return max(2, min(256, COLD_BYTES // num_bytes))


def graph_microseconds(calls: Sequence[Callable[[], object]], replays: int = 15) -> float:
    """Replay the calls as one CUDA graph, so that the host's launch cost counts for nobody. The median, per call."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
        stream.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        graph.replay()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        marks[0].record()
        for mark in marks[1:]:
            graph.replay()
            mark.record()
        stream.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:])) * 1000 / len(calls)


def cold_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """One plain launch of the first call after the cache was flushed. The median."""
    return 1000 * do_bench(calls[0], warmup=5, rep=40, return_mode="median")


def copy_bytes_per_microsecond() -> float:
    """Bytes read plus bytes written. Not in a graph, where a copy takes a slower way and would flatter us."""
    source, target = torch.randn(2, 2 * COLD_BYTES, device="cuda")
    return 2 * source.nbytes / cold_microseconds([lambda: target.copy_(source)])
