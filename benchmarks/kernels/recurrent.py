"""One recurrent layer at Qwen3.5-4B's shape, against the time to move its states and tokens. Needs an NVIDIA GPU.

python -m benchmarks.kernels.recurrent
"""

from functools import partial

import torch

from benchmarks.kernels.decode import randn
from benchmarks.kernels.timing import copies_to_stay_cold, copy_bytes_per_microsecond, graph_microseconds
from structgen_kernels import StateBatch, causal_conv, gated_delta

KEY_HEADS, HEADS, DIM, WIDTH = 16, 32, 128, 4
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM
# Sequences, and the tokens of each. 31 and 32 lie either side of the change to chunks.
STEPS = [(1, 1), (64, 1), (256, 1), (64, 8), (64, 31), (64, 32), (8, 512), (1, 4096)]


def state_batch(count: int, length: int) -> StateBatch:
    starts = torch.arange(count + 1, dtype=torch.int32, device="cuda")
    return StateBatch(starts * length, starts[1:], starts[1:], torch.full_like(starts[1:], length))


def measure(title: str, kernel, inputs: list, states: torch.Tensor, bandwidth: float, **options) -> None:
    expected_states = states.clone()
    # The reference is the same, up to rounding, with or without invariance, and much quicker without.
    expected = kernel.__wrapped__(*inputs, expected_states, **options | {"invariant": False})
    for found, right in ((kernel(*inputs, states, **options), expected), (states, expected_states)):
        assert (found - right).float().norm() < 0.02 * right.float().norm()
    pools = [states.clone() for _ in range(copies_to_stay_cold(states[1:].nbytes))]
    took = graph_microseconds([partial(kernel, *inputs, pool, **options) for pool in pools])
    floor = (2 * states[1:].nbytes + sum(x.nbytes for x in inputs) + expected.nbytes) / bandwidth
    print(f"  {title}: {took:.1f} µs, floor {floor:.1f} µs, {took / floor:.2f}×", flush=True)


def main() -> None:
    bandwidth = copy_bytes_per_microsecond()
    print(torch.cuda.get_device_name())
    for count, length in STEPS:
        print(f"{count} sequences of {length} tokens")
        batch, x = state_batch(count, length), randn(count * length, CHANNELS)
        inputs, states = [x, randn(CHANNELS, WIDTH), randn(CHANNELS)], randn(count + 1, WIDTH - 1, CHANNELS)
        measure("convolution", causal_conv, inputs, states, bandwidth, batch=batch, silu=True)
        qkv = x.view(len(x), -1, DIM).split([KEY_HEADS, KEY_HEADS, HEADS], 1)
        inputs = [*qkv, *randn(2, len(x), HEADS), *(randn(2, HEADS) - 2)]
        for title, invariant in (("delta rule", False), ("delta rule, invariant", True)):
            states = randn(count + 1, HEADS, DIM, DIM).float()
            measure(title, gated_delta, inputs, states, bandwidth, batch=batch, invariant=invariant)


if __name__ == "__main__":
    main()
