"""One layer's attention at Llama 8B's shape, for a long prompt and for a shared prefix. Needs an NVIDIA GPU.

python -m benchmarks.kernels.attention
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.kernels.decode import DIM, HEADS, KV_HEADS, PAGE_SIZE, decode_batch, randn
from benchmarks.kernels.timing import graph_microseconds
from structgen_kernels import AttentionBatch, paged_attention

LENGTH, SHARERS, OWN = 4000, 256, 64
attend = partial(paged_attention, scale=DIM**-0.5, reuse_plan=True)


def compare(title: str, ours: partial, peer: partial, as_ours=lambda out: out) -> None:
    expected = as_ours(peer()).float()
    assert (ours() - expected).norm() < 0.02 * expected.norm()
    took, peer_took = (graph_microseconds([call] * 4) for call in (ours, peer))
    print(f"{title}: {took:.0f} µs, peer {peer_took:.0f} µs, {peer_took / took:.2f}× its speed", flush=True)


def long_prompt() -> None:
    decode = decode_batch(1, LENGTH)
    batch = AttentionBatch(decode.query_start * LENGTH, decode.seq_lens, decode.slots, decode.page_table)
    q, pools = randn(LENGTH, HEADS, DIM), randn(2, 1 + LENGTH // PAGE_SIZE, PAGE_SIZE, KV_HEADS, DIM)
    keys, values = pools[:, batch.page_table[0, : LENGTH // PAGE_SIZE]].flatten(1, 2)
    dense = (x.transpose(0, 1)[None] for x in (q, keys, values))
    peer = partial(F.scaled_dot_product_attention, *dense, is_causal=True, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        title = f"a prompt of {LENGTH} in pages, against cuDNN on dense keys"
        compare(title, partial(attend, q, *pools, batch), peer, lambda out: out[0].transpose(0, 1))


def shared_prefix() -> None:
    batch, shared = decode_batch(SHARERS, LENGTH + OWN), LENGTH // PAGE_SIZE
    pools = randn(2, int(batch.page_table.max()) + 1, PAGE_SIZE, KV_HEADS, DIM)
    batch.page_table[1:, :shared] = batch.page_table[0, :shared]
    ours = partial(attend, randn(SHARERS, HEADS, DIM), *pools, batch)
    title = f"{SHARERS} sequences that share {LENGTH} keys, against invariant mode, where each reads them"
    compare(title, ours, partial(ours, invariant=True))


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    long_prompt()
    shared_prefix()
