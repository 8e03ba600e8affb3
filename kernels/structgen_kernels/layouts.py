"""The tensors that describe a step to the attention, recurrent and sampling kernels."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# Columns of SamplerTables.params.
TEMPERATURE, TOP_K, TOP_P, MIN_P, FREQUENCY, PRESENCE, REPETITION, HAS_BIAS = range(8)
NUM_PARAMS = 8


@dataclass(frozen=True)
class AttentionBatch:
    """Which sequence each of a step's T flat tokens belongs to.

    Sequence b owns tokens query_start[b]:query_start[b + 1], which are the last of its seq_lens[b] tokens.
    A CUDA graph pads both ways: trailing sequences may own no token, and tokens from query_start[-1] on
    belong to no sequence. Page 0 is scratch, which no sequence reads.
    """

    query_start: Tensor  # [B + 1] int32
    seq_lens: Tensor  # [B] int32, this step's tokens included
    slots: Tensor  # [B] int32, each sequence's row of page_table
    page_table: Tensor  # [max_slots, max_pages] int32; entries past a sequence's end are stale
    # Indices that attention derives once for a step and reuses in every layer.
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    # [T] int32, for layers that attend both ways: the last position that each token sees. That is its own for text and
    # the image's last within an image, so it never falls along a sequence, and is below the sequence's length.
    sees_until: Tensor | None = None


@dataclass(frozen=True)
class StateBatch:
    """Where each sequence of a step finds its recurrent state, and where it leaves it.

    The sequences are those of the step's AttentionBatch, with the same padding; one that owns no token touches no
    state. Several may start from one row, but no sequence reads a row that another one writes.
    """

    query_start: Tensor  # [B + 1] int32
    sources: Tensor  # [B] int32, the row that holds the state before the first token; row 0 always holds zeros
    targets: Tensor  # [B] int32, the row that is written, which may be the source
    kept: Tensor  # [B] int32, at least 1: the state is written after this many tokens, since the rest are guesses
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)  # As AttentionBatch.memo.


@dataclass(frozen=True)
class SamplerTables:
    """Sampling state, one row for each request slot.

    A greedy slot has temperature 1 and top-k 1. Top-k 0 is off. A row of `counts` is read only where
    the slot has a penalty, and a row of `bias` only where HAS_BIAS is 1; the others may hold anything.
    """

    params: Tensor  # [max_slots, NUM_PARAMS] float32
    seeds: Tensor  # [max_slots] int64
    counts: Tensor  # [max_slots, vocab] int32, how often each token was generated
    bias: Tensor  # [max_slots, vocab] float32
    masks: Tensor  # [max_slots, ceil(vocab / 32)] int32
