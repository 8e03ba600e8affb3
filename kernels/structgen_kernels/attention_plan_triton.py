"""Finds, on the GPU and from the page table alone, the keys that many of a step's queries read.

Those are all keys of a sequence with many new tokens, and a prefix whose pages several sequences hold. The tokens that
read them form a *group* under the sequence whose pages are read, its *leader*, and each group is cut into tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.launch_triton import power_of_two
from structgen_kernels.layouts import AttentionBatch

MIN_SHARERS = 8  # Fewer fill too little of a tile.
MIN_SHARED_READS = 16_384  # Sharers times keys. Less is quicker to read again than to merge.
GATHER_BLOCK = tl.constexpr(64)  # Each leader's gathered keys are padded to a multiple of this.
_PAGES_AT_ONCE = tl.constexpr(256)
_UNALIGNED = ["query_start", "seq_lens", "slots", "leaders", "covered", "sizes", "extents"]


class PlanTerms(NamedTuple):
    """A *long* sequence is a group of its own, which covers all its keys."""

    tile_tokens: int
    long_tokens: int  # The fewest new tokens of a long sequence,
    long_work: int = 0  # and the least that those times its length come to.
    capacity: int = 0  # How many of the leaders' keys can be gathered out of their pages.


class WidePlan(NamedTuple):
    covered: Tensor  # [B] how many of each sequence's keys its group's tiles read
    extents: Tensor  # [B] the most of that in the group that a sequence leads
    num_tiles: Tensor  # [1]
    tiles: Tensor  # [tiles, 2] the leader's row of the page table, and where its keys are gathered to, or -1
    places: Tensor  # [tiles, 3, tokens of a tile] each token's index or -1, its position, and the keys that it reads


@triton.jit
def _is_long(new, length, long_tokens, long_work):
    return (new >= long_tokens) & (length >= long_work // tl.maximum(new, 1))


@triton.jit
def gathered_places(extents, num_seqs, capacity, SEQS: tl.constexpr):
    """Where each leader's gathered keys start and end. The start is -1 from the first that does not fit."""
    seqs = tl.arange(0, SEQS)
    lengths = tl.cdiv(tl.load(extents + seqs, mask=seqs < num_seqs, other=0), GATHER_BLOCK) * GATHER_BLOCK
    ends = tl.cumsum(lengths, 0)
    return tl.where(ends <= capacity, ends - lengths, -1), ends


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride", "long_tokens", "long_work", "min_sharers", "min_reads"],
    do_not_specialize_on_alignment=[*_UNALIGNED, "page_table"],
)
def _group_kernel(
    query_start, seq_lens, slots, leaders, covered, sizes, extents, page_table, num_seqs, table_stride,
    long_tokens, long_work, min_sharers, min_reads, PAGE_SIZE: tl.constexpr, SEQS: tl.constexpr,
):  # fmt: skip
    """One sequence joins a group, or none. `sizes` counts each leader's tokens."""
    seq, seqs = tl.program_id(0), tl.arange(0, SEQS)
    own_new = tl.load(query_start + seq + 1) - tl.load(query_start + seq)
    leader, num_keys = seq, tl.where(own_new > 0, tl.load(seq_lens + seq), 0)
    if not _is_long(own_new, num_keys, long_tokens, long_work):
        inside = seqs < num_seqs
        new = tl.load(query_start + seqs + 1, mask=inside, other=0) - tl.load(query_start + seqs, mask=inside, other=0)
        lengths = tl.load(seq_lens + seqs, mask=inside, other=0)
        depths = tl.where((new == 0) | _is_long(new, lengths, long_tokens, long_work), 0, (lengths - new) // PAGE_SIZE)
        rows = page_table + tl.load(slots + seqs, mask=inside, other=0).to(tl.int64) * table_stride
        own_row = page_table + tl.load(slots + seq).to(tl.int64) * table_stride
        # Bisect for the deepest page that enough sequences hold.
        low, high, sharers = 0, (num_keys - own_new) // PAGE_SIZE, 0
        while low < high:
            middle = (low + high + 1) // 2
            holds = tl.load(rows + middle - 1, mask=depths >= middle, other=-1) == tl.load(own_row + middle - 1)
            count = tl.sum(holds.to(tl.int32))
            if count >= min_sharers:
                low, sharers, leader = middle, count, tl.min(tl.where(holds, seqs, SEQS))
            else:
                high = middle - 1
        # A page in common does not prove that all before it are.
        leader_row = page_table + tl.load(slots + leader).to(tl.int64) * table_stride
        depth = low
        for first in range(0, low, _PAGES_AT_ONCE):
            columns = first + tl.arange(0, _PAGES_AT_ONCE)
            ours = tl.load(own_row + columns, mask=columns < low, other=0)
            theirs = tl.load(leader_row + columns, mask=columns < low, other=0)
            depth = tl.minimum(depth, tl.min(tl.where(ours != theirs, columns, low)))
        num_keys = tl.where(sharers * depth * PAGE_SIZE >= min_reads, depth * PAGE_SIZE, 0)
    tl.store(covered + seq, num_keys)
    tl.store(leaders + seq, tl.where(num_keys > 0, leader, -1))
    if num_keys > 0:
        tl.atomic_add(sizes + leader, own_new)
        tl.atomic_max(extents + leader, num_keys)


@triton.jit(do_not_specialize=["num_seqs", "capacity"], do_not_specialize_on_alignment=_UNALIGNED)
def _tile_kernel(
    query_start, seq_lens, slots, leaders, covered, sizes, extents, num_tiles, tiles, places, num_seqs, capacity,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, SEQS: tl.constexpr,
):  # fmt: skip
    """Fills in one tile. A group's last tokens come first, since in a prompt they have the most keys."""
    tile, seqs = tl.program_id(0), tl.arange(0, SEQS)
    inside = seqs < num_seqs
    tile_ends = tl.cumsum(tl.cdiv(tl.load(sizes + seqs, mask=inside, other=0), TOKENS), 0)
    if tile == 0:
        tl.store(num_tiles, tl.max(tile_ends))
    leader = tl.sum((tile_ends <= tile).to(tl.int32))
    if leader >= num_seqs:
        return
    new = tl.load(query_start + seqs + 1, mask=inside, other=0) - tl.load(query_start + seqs, mask=inside, other=0)
    ends = tl.cumsum(tl.where(tl.load(leaders + seqs, mask=inside, other=-1) == leader, new, 0), 0)
    columns = tl.arange(0, BLOCK)
    ranks = (tl.sum(tl.where(seqs == leader, tile_ends, 0)) - 1 - tile) * TOKENS + columns
    live = (columns < TOKENS) & (ranks < tl.max(ends))
    earlier = ends[None, :] <= ranks[:, None]
    member = tl.sum(earlier.to(tl.int32), 1)
    tokens = tl.load(query_start + member, mask=live, other=0) + ranks - tl.max(tl.where(earlier, ends[None, :], 0), 1)
    member_end = tl.load(query_start + member + 1, mask=live, other=0)
    positions = tl.load(seq_lens + member, mask=live, other=0) - (member_end - tokens)
    limits = tl.minimum(tl.load(covered + member, mask=live, other=0), positions + 1)
    own = places + tile * 3 * TOKENS + columns
    tl.store(own, tl.where(live, tokens, -1), mask=columns < TOKENS)
    tl.store(own + TOKENS, positions, mask=columns < TOKENS)
    tl.store(own + 2 * TOKENS, limits, mask=columns < TOKENS)
    starts, _ = gathered_places(extents, num_seqs, capacity, SEQS)
    tl.store(tiles + 2 * tile, tl.load(slots + leader))
    tl.store(tiles + 2 * tile + 1, tl.sum(tl.where(seqs == leader, starts, 0)))


def seq_block(batch: AttentionBatch) -> int:
    """Room for the batch's sequences. It goes by the table, so that new batch sizes compile nothing."""
    return power_of_two(max(len(batch.seq_lens), len(batch.page_table)), 128)


def plan_wide(batch: AttentionBatch, num_tokens: int, page_size: int, terms: PlanTerms) -> WidePlan:
    num_seqs, table, tile_tokens = len(batch.seq_lens), batch.page_table, terms.tile_tokens
    most_tiles = num_tokens // tile_tokens + num_seqs
    leaders, covered, sizes, extents = table.new_zeros(4, num_seqs)
    tiles, places = table.new_empty(most_tiles, 2), table.new_empty(most_tiles, 3, tile_tokens)
    plan = WidePlan(covered, extents, table.new_empty(1), tiles, places)
    sequences, groups = (batch.query_start, batch.seq_lens, batch.slots), (leaders, covered, sizes, extents)
    _group_kernel[(num_seqs,)](
        *sequences, *groups, table, num_seqs, table.stride(0), terms.long_tokens, terms.long_work,
        MIN_SHARERS, MIN_SHARED_READS, PAGE_SIZE=page_size, SEQS=seq_block(batch),
    )  # fmt: skip
    _tile_kernel[(most_tiles,)](
        *sequences, *groups, plan.num_tiles, tiles, places, num_seqs, terms.capacity,
        TOKENS=tile_tokens, BLOCK=power_of_two(tile_tokens), SEQS=seq_block(batch),
    )  # fmt: skip
    return plan
