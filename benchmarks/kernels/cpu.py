"""The CPU kernels against plain torch, on a typical step of SmolLM2-135M: 16 requests that share a prefix.

python -m benchmarks.kernels.cpu
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from structgen_kernels import AttentionBatch, PackedLinear, paged_attention

LAYERS, HEADS, KV_HEADS, DIM, PAGE_SIZE = 30, 9, 3, 64, 16
LAYER_SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)]
SHARED_PAGES, OWN_PAGES = 19, 5
NEW_TOKENS = [1] * 8 + [2, 3, 5, 6, 7, 8, 40, 40]


def compare(name: str, ours: Callable[[], list[Tensor]], plain: Callable[[], list[Tensor]]) -> None:
    """Interleaved and in CPU time, so that other load on the machine falls on both."""
    torch.testing.assert_close(ours(), plain(), atol=1e-4, rtol=1e-4)
    rounds = []
    for _ in range(9):
        start = time.process_time()
        ours()
        middle = time.process_time()
        plain()
        rounds.append((middle - start, time.process_time() - middle))
    our_s, plain_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {our_s * 1000:.0f} | {plain_s * 1000:.0f} | {plain_s / our_s:.2f}× |", flush=True)


def multiply(layers: list[Callable[[Tensor], Tensor]], inputs: list[Tensor]) -> list[Tensor]:
    return [layer(x) for layer, x in zip(layers, inputs, strict=True)]


def compare_linears() -> None:
    weights = [(0.1 * torch.randn(shape)).bfloat16().float() for shape in LAYER_SHAPES * LAYERS]
    packed = [PackedLinear(weight) for weight in weights]
    plain = [partial(F.linear, weight=weight) for weight in weights]
    for rows in (16, 64, 150):
        inputs = [torch.randn(rows, weight.shape[1]) for weight in weights]
        compare(f"PackedLinear, {rows} rows", partial(multiply, packed, inputs), partial(multiply, plain, inputs))


def attend_one_by_one(q: Tensor, pools: Tensor, table: Tensor) -> Tensor:
    outputs = []
    for queries, pages in zip(q.split(NEW_TOKENS), table, strict=True):
        k, v = (pool.index_select(0, pages).flatten(0, 1).transpose(0, 1)[None] for pool in pools)
        visible = torch.ones(len(queries), k.shape[2], dtype=torch.bool).tril(k.shape[2] - len(queries))
        out = F.scaled_dot_product_attention(queries.transpose(0, 1)[None], k, v, visible, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


def compare_attention() -> None:
    size = len(NEW_TOKENS)
    pages = 1 + torch.randperm(SHARED_PAGES + size * OWN_PAGES).int()
    table = torch.cat([pages[:SHARED_PAGES].expand(size, -1), pages[SHARED_PAGES:].view(size, -1)], dim=1)
    q, layers = (
        torch.randn(sum(NEW_TOKENS), HEADS, DIM),
        torch.randn(LAYERS, 2, len(pages) + 1, PAGE_SIZE, KV_HEADS, DIM),
    )
    starts, lengths = torch.tensor([0, *NEW_TOKENS]).cumsum(0), torch.full((size,), table.shape[1] * PAGE_SIZE)

    def ours() -> list[Tensor]:
        batch = AttentionBatch(starts.int(), lengths.int(), torch.arange(size).int(), table)
        return [paged_attention(q, k_pool, v_pool, batch, scale=DIM**-0.5) for k_pool, v_pool in layers]

    compare("paged_attention", ours, lambda: [attend_one_by_one(q, pools, table) for pools in layers])


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"| One thread, {LAYERS} layers | ms | plain torch, ms | speed-up |")
    compare_linears()
    compare_attention()


if __name__ == "__main__":
    main()
