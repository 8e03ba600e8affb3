"""A decode step of Llama 8B's shape built from the kernels alone, against the memory floor. Needs an NVIDIA GPU.

python -m benchmarks.kernels.decode
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.timing import copy_bytes_per_microsecond, graph_microseconds
from structgen_kernels import AttentionBatch, PackedLinear, paged_attention, rms_norm, rope_and_store, silu_and_mul

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB = 32, 4096, 14336, 32, 8, 128, 128_256
CONTEXT, PAGE_SIZE, MAX_CONTEXT = 512, 16, 131_072
LAYER_SHAPES = [((HEADS + 2 * KV_HEADS) * DIM, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
Linear = Callable[[Tensor], Tensor]


def randn(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def decode_batch(size: int, context: int = CONTEXT) -> AttentionBatch:
    """Each sequence owns its pages, which are scattered over the pool."""
    pages = context // PAGE_SIZE
    table = torch.zeros(size, max(pages, MAX_CONTEXT // PAGE_SIZE), dtype=torch.int32, device="cuda")
    table[:, :pages] = 1 + torch.randperm(size * pages, device="cuda").view(size, pages)
    counting = torch.arange(size + 1, dtype=torch.int32, device="cuda")
    return AttentionBatch(counting, torch.full_like(counting[1:], context), counting[:-1], table)


class Step:
    def __init__(self, size: int) -> None:
        self.batch, self.x, self.gain = decode_batch(size), randn(size, HIDDEN), 1 + randn(HIDDEN, std=0.1)
        self.pools = randn(LAYERS, 2, 1 + size * CONTEXT // PAGE_SIZE, PAGE_SIZE, KV_HEADS, DIM)
        self.rows = self.batch.page_table[:, CONTEXT // PAGE_SIZE - 1] * PAGE_SIZE + PAGE_SIZE - 1
        angles = randn(size, DIM // 2).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def run(self, linears: list[Linear], invariant: bool) -> Tensor:
        residual, x = torch.zeros_like(self.x), self.x
        for layer, (k_pool, v_pool) in enumerate(self.pools):
            qkv, output, gate_up, down = linears[4 * layer : 4 * layer + 4]
            heads = qkv(rms_norm(x, self.gain, 1e-5, residual)).view(len(x), -1, DIM)
            q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            rope_and_store(q, k, v, self.cos, self.sin, k_pool, v_pool, self.rows)
            x = output(paged_attention(q, k_pool, v_pool, self.batch, scale=DIM**-0.5, invariant=invariant).flatten(1))
            x = down(silu_and_mul(gate_up(rms_norm(x, self.gain, 1e-5, residual))))
        return linears[-1](rms_norm(x, self.gain, 1e-5, residual))


def main() -> None:
    torch.manual_seed(0)
    bandwidth = copy_bytes_per_microsecond()
    weights = [randn(*shape, std=0.01) for shape in [*LAYER_SHAPES * LAYERS, (VOCAB, HIDDEN)]]
    variants: dict[str, tuple[list[Linear], bool]] = {
        "with cuBLAS": ([partial(F.linear, weight=weight) for weight in weights], False),
        "default": ([PackedLinear(weight) for weight in weights], False),
        "invariant": ([PackedLinear(weight, invariant=True) for weight in weights], True),
    }
    print(f"{torch.cuda.get_device_name()}, copying at {bandwidth / 1e6:.2f} TB/s; ms a step (over the floor)")
    print("| batch | floor | " + " | ".join(variants) + " |")
    for size in (1, 4, 16, 64, 256):
        step = Step(size)
        floor = (sum(weight.nbytes for weight in weights) + step.pools.nbytes) / bandwidth
        expected = step.run(*variants["with cuBLAS"]).float()
        cells = []
        for variant in variants.values():
            assert (step.run(*variant) - expected).norm() < 0.1 * expected.norm()
            took = graph_microseconds([partial(step.run, *variant)])
            cells.append(f"{took / 1000:.2f} ({took / floor:.2f}×)")
        print(f"| {size} | {floor / 1000:.2f} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
