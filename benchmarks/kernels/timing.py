"""Device time of a call, for the kernel benchmarks."""

import statistics
from collections.abc import Callable, Sequence
from itertools import cycle

import torch

Timer = Callable[[Sequence[Callable[[], object]]], float]
COLD_BYTES = 256 << 20  # Several times a GPU's cache.
HEAD_START_CYCLES = 3_000_000  # Longer than the host takes to launch any call here.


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


def cold_microseconds(calls: Sequence[Callable[[], object]], repeats: int = 41) -> float:
    """One plain launch after the cache was flushed, queued while the GPU is still busy, as in a step. The median."""
    junk = torch.empty(COLD_BYTES, dtype=torch.uint8, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    calls[0]()
    for (start, end), call in zip(spans, cycle(calls)):
        torch.cuda._sleep(HEAD_START_CYCLES)
        junk.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in spans)


def copy_bytes_per_microsecond() -> float:
    """Bytes read plus bytes written. Not in a graph, where a copy takes a slower way and would flatter us."""
    source, target = torch.randn(2, 2 * COLD_BYTES, device="cuda")
    return 2 * source.nbytes / cold_microseconds([lambda: target.copy_(source)])
