"""Cuts a step's ragged attention into a few dense blocks, for the torch path. Integers only."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

# Costs are in units of one query token against one key.
BLOCK_COST = 1500  # The overhead of the torch calls for one more block.
GATHER_COST = 4  # fetching a key and its value
MAX_BLOCK_VALUES = 1 << 19  # Numbers gathered at once for several spans; few enough to stay in the processor's cache.
MAX_SPAN_TOKENS = 128  # A prompt chunk is cut to this, which skips most of the keys that causality hides.
LONG_PAST_COST = 1 << 16  # Above this, a sequence's earlier keys get a block of their own, which needs no mask.
MAX_RUN_VALUES = 1 << 20  # Of such a block's keys. A larger copy would leave the cache, and be mapped anew each time.
INVARIANT_KEYS = 64  # In invariant mode a token's keys are padded out to multiples of this.


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence, and the positions of the keys that they still have to see."""

    sequence: int
    token: int  # index of the first in the flat batch
    position: int  # of the first in its sequence
    length: int
    key_start: int = 0
    ahead: int = 0  # how many keys the last token sees beyond its own

    @property
    def key_end(self) -> int:
        return self.position + self.length + self.ahead


@dataclass(frozen=True)
class Block:
    """G rectangles of Q tokens against K keys. Padding repeats a rectangle's last token or key."""

    tokens: Ints  # [G, Q] indices in the flat batch
    positions: Ints  # [G, Q]
    key_positions: Ints  # [G, K], or [1, K] if the rectangles share their keys; padding counts on past the last
    key_rows: Ints  # like key_positions, rows of the pool


@dataclass(frozen=True)
class BlockPlan:
    own: list[Block]  # Each token is in exactly one of these.
    prefixes: list[Block]  # Earlier keys, wholly visible to their tokens and read once for all of them.


class BlockPlanner:
    def __init__(
        self,
        query_start: list[int],
        seq_lens: list[int],
        pages: Ints,
        page_size: int,
        window: int | None,
        key_size: int,
        sees_until: Ints | None = None,  # As in AttentionBatch.
    ) -> None:
        """`pages` is [B, max_pages], each sequence's row of the page table. A token's key has `key_size` numbers."""
        self._max_keys = MAX_BLOCK_VALUES // key_size
        self._max_run = max(1, MAX_RUN_VALUES // key_size)
        self._pages, self._page_size = pages, page_size
        self._window, self._sees_until = window, sees_until
        self._spans = [
            Span(index, start, seq_len - (end - start), end - start)
            for index, (start, end, seq_len) in enumerate(zip(query_start, query_start[1:], seq_lens, strict=False))
            if end > start
        ]

    def fastest(self) -> BlockPlan:
        prefixes = []
        starts = {span.sequence: 0 for span in self._spans}
        if self._window is None or all(span.key_end <= self._window for span in self._spans):
            for sharers, start, end in self._shared_runs():
                cuts = np.linspace(start, end, 1 - (start - end) // self._max_run, dtype=np.int64).tolist()
                prefixes += [self._prefix_block(sharers, *run) for run in pairwise(cuts)]
                starts.update((span.sequence, end) for span in sharers)
        pieces = [piece for span in self._spans for piece in self._cut(span, starts[span.sequence])]
        return BlockPlan([self._own_block(spans) for spans in _group_alike(pieces, self._max_keys)], prefixes)

    def invariant(self) -> BlockPlan:
        """One rectangle a token, whose shape depends on nothing but the positions that the token sees."""
        blocks = []
        lone: dict[int, list[Span]] = defaultdict(list)
        for span in self._spans:
            runs: dict[tuple[int, int], list[Span]] = defaultdict(list)
            for offset in range(span.length):
                position, ahead = span.position + offset, self._ahead(span, offset)
                start = self._first_visible(position) // INVARIANT_KEYS * INVARIANT_KEYS
                width = ((position + ahead) // INVARIANT_KEYS + 1) * INVARIANT_KEYS - start
                runs[start, width].append(Span(span.sequence, span.token + offset, position, 1, start, ahead))
            for (_, width), run in runs.items():
                if len(run) == 1:
                    lone[width] += run
                else:
                    blocks.append(Block(*_tokens_of(run), *self._keys_of(run[-1:], width)))
        for width, spans in lone.items():
            step = max(1, self._max_keys // width)
            blocks += [self._own_block(spans[i : i + step], width) for i in range(0, len(spans), step)]
        return BlockPlan(blocks, [])

    def last_seen(self, block: Block) -> Ints:
        """[G, Q]: the last position that each of the block's tokens sees."""
        return block.positions if self._sees_until is None else self._sees_until[block.tokens]

    def _ahead(self, span: Span, offset: int) -> int:
        return 0 if self._sees_until is None else int(self._sees_until[span.token + offset]) - span.position - offset

    def _first_visible(self, position: int) -> int:
        return 0 if self._window is None else max(0, position - self._window + 1)

    def _shared_runs(self) -> Iterator[tuple[list[Span], int, int]]:
        """Yield (sequences, start, end) for each run of earlier keys that is shared or long enough for a block."""
        pending = [(self._spans, 0, 0)]
        while pending:
            spans, start, depth = pending.pop()
            branches = defaultdict(list)
            for span in spans:
                if span.position // self._page_size > depth:
                    branches[self._pages[span.sequence, depth]].append(span)
            for sharers in branches.values():
                end = self._common_depth(sharers)
                num_keys = (end - start) * self._page_size
                saved = num_keys * (len(sharers) - 1) * GATHER_COST
                is_long = num_keys > self._max_run or num_keys * sum(span.length for span in sharers) > LONG_PAST_COST
                if worthwhile := is_long or saved > BLOCK_COST:
                    yield sharers, start * self._page_size, end * self._page_size
                pending.append((sharers, end if worthwhile else start, end))

    def _common_depth(self, spans: list[Span]) -> int:
        depth = min(span.position for span in spans) // self._page_size
        if len(spans) == 1:
            return depth
        pages = self._pages[[span.sequence for span in spans], :depth]
        differing = np.flatnonzero((pages != pages[0]).any(axis=0))
        return int(differing[0]) if len(differing) else depth

    def _cut(self, span: Span, key_start: int) -> Iterator[Span]:
        for offset in range(0, span.length, MAX_SPAN_TOKENS):
            position, length = span.position + offset, min(MAX_SPAN_TOKENS, span.length - offset)
            start = max(key_start, self._first_visible(position))
            yield Span(
                span.sequence, span.token + offset, position, length, start, self._ahead(span, offset + length - 1)
            )

    def _prefix_block(self, sharers: list[Span], start: int, end: int) -> Block:
        offsets = [np.arange(span.length) for span in sharers]
        tokens = np.concatenate([span.token + offset for span, offset in zip(sharers, offsets, strict=True)])
        positions = np.concatenate([span.position + offset for span, offset in zip(sharers, offsets, strict=True)])
        return Block(tokens[None], positions[None], *self._keys_of([replace(sharers[0], key_start=start)], end - start))

    def _own_block(self, spans: list[Span], width: int | None = None) -> Block:
        width = width or max(span.key_end - span.key_start for span in spans)
        return Block(*_tokens_of(spans), *self._keys_of(spans, width))

    def _keys_of(self, spans: list[Span], width: int) -> tuple[Ints, Ints]:
        sequences, starts, ends = np.array([(s.sequence, s.key_start, s.key_end) for s in spans]).T[:, :, None]
        positions = starts + np.arange(width)
        # Padding reads a key of the same sequence: a weight of zero would not hide a NaN in a stale row.
        page, offset = np.divmod(np.minimum(positions, ends - 1), self._page_size)
        return positions, self._pages[sequences, page] * self._page_size + offset


def _tokens_of(spans: list[Span]) -> tuple[Ints, Ints]:
    tokens, positions, lengths = np.array([(s.token, s.position, s.length) for s in spans]).T[:, :, None]
    offsets = np.minimum(np.arange(lengths.max()), lengths - 1)
    return tokens + offsets, positions + offsets


def _group_alike(spans: list[Span], max_keys: int) -> list[list[Span]]:
    """Put spans in one block for as long as the padding costs less than a further block would."""
    groups: list[list[Span]] = []
    height = width = useful = 0
    for span in sorted(spans, key=lambda span: (span.length, span.key_end - span.key_start), reverse=True):
        num_keys = span.key_end - span.key_start
        cost = (span.length + GATHER_COST) * num_keys
        gathered = (len(groups[-1]) + 1) * max(width, num_keys) if groups else 0
        if groups and gathered <= max_keys and (height + GATHER_COST) * gathered - useful - cost < BLOCK_COST:
            groups[-1].append(span)
            width, useful = max(width, num_keys), useful + cost
        else:
            groups.append([span])
            height, width, useful = span.length, num_keys, cost
    return groups
