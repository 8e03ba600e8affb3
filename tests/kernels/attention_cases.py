"""Paged batches with known contents, and attention over them in plain float64."""

import random
from dataclasses import dataclass, replace

import torch

from structgen_kernels import AttentionBatch


@dataclass
class Case:
    q: torch.Tensor
    k_pool: torch.Tensor
    v_pool: torch.Tensor
    batch: AttentionBatch

    @property
    def arguments(self):
        return self.q, self.k_pool, self.v_pool, self.batch


def make_case(
    shapes, *, heads=4, kv_heads=2, dim=16, v_dim=None, page_size=4, dtype=torch.float32, pool_dtype=None,
    latent=False, padding=0, device="cpu",
):  # fmt: skip
    """`shapes` holds (new tokens, length, leading tokens shared with the first sequence) for each sequence.

    Pages are shuffled, and every pool row outside the sequences is NaN. `padding` adds that many ownerless tokens
    and empty sequences. With `latent`, values are the leading dimensions of the keys.
    """
    torch.manual_seed(0)
    max_pages = max(-(-length // page_size) for _, length, _ in shapes) + 1
    num_pages = 1 + sum(-(-length // page_size) for _, length, _ in shapes)
    free = random.Random(0).sample(range(1, num_pages), num_pages - 1)
    table = torch.zeros(len(shapes) + 1, max_pages, dtype=torch.int32)
    slots = list(range(len(shapes), 0, -1))
    used = torch.zeros(num_pages * page_size, dtype=torch.bool)
    for slot, (_, length, shared) in zip(slots, shapes, strict=True):
        pages = table[slots[0], : shared // page_size].tolist()
        pages += [free.pop() for _ in range(-(-length // page_size) - len(pages))]
        table[slot, : len(pages)] = torch.tensor(pages)
        used[pool_rows(table[slot], length, page_size)] = True

    def pool(width):
        values = torch.randn(num_pages * page_size, kv_heads, width, device=device)
        values[~used] = torch.nan
        return values.view(num_pages, page_size, kv_heads, width).to(pool_dtype or dtype)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    k_pool = pool(dim)
    v_pool = k_pool[..., :v_dim] if latent else pool(v_dim or dim)
    starts = torch.tensor([0] + [new for new, _, _ in shapes] + [0] * padding).cumsum(0).tolist()
    lengths = [length for _, length, _ in shapes] + [0] * padding
    batch = AttentionBatch(ints(starts), ints(lengths), ints(slots + [0] * padding), table.to(device))
    q = torch.randn(starts[-1] + padding, heads + 1, dim, device=device).to(dtype)[:, :heads]
    return Case(q, k_pool, v_pool, batch)


def with_images(case, *images):
    """Each image is (sequence, first position, last position)."""
    batch = case.batch
    until, starts = torch.zeros(len(case.q), dtype=torch.int32, device=case.q.device), batch.query_start.tolist()
    for sequence, length in enumerate(batch.seq_lens.tolist()):
        own = until[starts[sequence] : starts[sequence + 1]]
        own.copy_(torch.arange(length - len(own), length))
        for _, first, last in (image for image in images if image[0] == sequence):
            own[(own >= first) & (own <= last)] = last
    return replace(case, batch=replace(batch, sees_until=until))


def pool_rows(pages, length, page_size):
    positions = torch.arange(length, device=pages.device)
    return pages[positions // page_size].long() * page_size + positions % page_size


def plain_attention(
    q, k_pool, v_pool, batch, *, scale, window=None, soft_cap=None, alibi_slopes=None, sinks=None, both_ways=False
):
    out = q.new_zeros(*q.shape[:2], v_pool.shape[-1], dtype=torch.float64)
    starts = batch.query_start.tolist()
    pools = [pool.float().flatten(0, 1) for pool in (k_pool, v_pool)]
    for start, end, length, slot in zip(starts, starts[1:], batch.seq_lens.tolist(), batch.slots, strict=False):
        rows = pool_rows(batch.page_table[slot], length, k_pool.shape[1])
        k, v = (pool[rows].double().repeat_interleave(q.shape[1] // pool.shape[1], 1) for pool in pools)
        scores = torch.einsum("qhd,khd->hqk", q[start:end].double(), k) * scale
        positions = torch.arange(length, device=q.device)
        distance = positions[length - (end - start) :, None] - positions
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * distance
        too_late = positions > batch.sees_until[start:end, None] if both_ways else distance < 0
        scores.masked_fill_(too_late | (distance >= (window or length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, end - start, 1)], -1)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], v)
    return out


def part_of(case, sequence, first, last):
    """The step that holds only new tokens first:last of one sequence, with its pages moved elsewhere in the pool."""
    batch = case.batch
    start, end = batch.query_start[sequence : sequence + 2].tolist()
    length = batch.seq_lens[sequence : sequence + 1] - (end - start - last)
    k_pool, v_pool = (pool.flip(0) for pool in (case.k_pool, case.v_pool))
    table = len(k_pool) - 1 - batch.page_table
    alone = AttentionBatch(length.new_tensor([0, last - first]), length, batch.slots[sequence : sequence + 1], table)
    tokens = slice(start + first, start + last)
    if batch.sees_until is not None:
        alone = replace(alone, sees_until=batch.sees_until[tokens])
    return Case(case.q[tokens], k_pool, v_pool, alone), tokens
