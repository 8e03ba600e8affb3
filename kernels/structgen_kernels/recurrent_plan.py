"""The indices with which the torch path of recurrent.py walks a step. Each plan is made once, for all layers."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from structgen_kernels.layouts import StateBatch


class Windows(NamedTuple):
    """Indices of *inputs*: the step's tokens, followed by the states of the S sequences that own any."""

    sources: Tensor  # [S]
    targets: Tensor  # [S]
    taps: Tensor  # [width, T] the inputs that each token sees, oldest first
    remembered: Tensor  # [S, width - 1] the inputs that make up each new state


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, either all kept or all guesses."""

    start: int
    length: int
    is_kept: bool
    place: int  # among the chunks of its length


class ChunkPlan(NamedTuple):
    sequences: list[tuple[int, int, list[Chunk]]]  # source, target and chunks
    rows: dict[int, Tensor]  # For each length, [chunks, length] indices of tokens.


def plan_windows(batch: StateBatch, num_tokens: int, width: int) -> Windows:
    if (key := ("windows", width)) not in batch.memo:
        bounds = batch.query_start.long()
        lengths = bounds.diff()
        live = lengths > 0
        starts, lengths = bounds[:-1][live], lengths[live]
        tokens, back = torch.arange(num_tokens, device=bounds.device), torch.arange(1 - width, 1, device=bounds.device)
        owners = torch.repeat_interleave(lengths)
        seen, first = tokens[: len(owners)] + back[:, None], starts[owners]
        taps = tokens.repeat(width, 1)
        taps[:, : len(owners)] = torch.where(
            seen >= first, seen, num_tokens + (owners + 1) * (width - 1) + seen - first
        )
        remembered = taps[1:, starts + batch.kept[live] - 1].T
        batch.memo[key] = Windows(batch.sources[live].long(), batch.targets[live].long(), taps, remembered)
    return batch.memo[key]


def plan_chunks(batch: StateBatch, most_tokens: int) -> ChunkPlan:
    if (key := ("chunks", most_tokens)) not in batch.memo:
        bounds, sequences = batch.query_start.tolist(), []
        starts: dict[int, list[int]] = defaultdict(list)
        columns = (batch.sources.tolist(), batch.targets.tolist(), batch.kept.tolist())
        for first, end, source, target, kept in zip(bounds[:-1], bounds[1:], *columns, strict=True):
            chunks, first_guess = [], min(first + kept, end)
            for low, high in ((first, first_guess), (first_guess, end)):
                for start in range(low, high, most_tokens):
                    length = min(most_tokens, high - start)
                    chunks.append(Chunk(start, length, start < first_guess, len(starts[length])))
                    starts[length].append(start)
            if chunks:
                sequences.append((source, target, chunks))
        rows = {length: torch.tensor(firsts)[:, None] + torch.arange(length) for length, firsts in starts.items()}
        batch.memo[key] = ChunkPlan(sequences, rows)
    return batch.memo[key]
