"""Builds each step's token masks: the grammar's, less the ending tokens that a request rules out."""

import time
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.engine.core.decoding import grammar_failure
from structgen.engine.core.sequence import Sequence
from structgen.engine.core.transfer import upload
from structgen_grammars import MaskFiller

NO_MASK = -1


def needs_mask(sequence: Sequence) -> bool:
    return sequence.matcher is not None or sequence.num_output < sequence.sampling.min_new_tokens


class MaskTable:
    """One mask row for each slot, on the host and on the device."""

    def __init__(
        self, num_slots: int, vocab_size: int, eos_token_ids: frozenset[int], device: torch.device, num_threads: int
    ) -> None:
        shape = (num_slots, -(-vocab_size // 32))
        self._host = np.zeros(shape, np.int32)
        shares_memory = device.type == "cpu"
        self.rows = torch.from_numpy(self._host) if shares_memory else torch.zeros(shape, dtype=torch.int32).to(device)
        self._uploaded = None if shares_memory else self._host.copy()
        self._filler = MaskFiller(num_threads)
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self.num_filled = 0
        self.seconds = 0.0

    def fill(self, sequences: list[Sequence]) -> None:
        """Fill the rows of those sequences that need one. A matcher that raises fails its own sequence."""
        masked = [sequence for sequence in sequences if needs_mask(sequence)]
        if not masked:
            return
        started = time.perf_counter()
        guided = [sequence for sequence in masked if sequence.matcher is not None]
        matchers = [sequence.matcher for sequence in guided if sequence.matcher is not None]
        for index, error in self._filler.fill(matchers, self._host, [sequence.slot for sequence in guided]).items():
            guided[index].finish = grammar_failure(guided[index], error)
        for sequence in masked:
            if sequence.finish is None:
                try:
                    self._apply_endings(sequence, self._host[sequence.slot].view(np.uint32))
                except Exception as error:
                    sequence.finish = grammar_failure(sequence, error)
        self._upload([sequence.slot for sequence in masked])
        self.num_filled += len(masked)
        self.seconds += time.perf_counter() - started

    def count_allowed(self, slots: list[int]) -> list[int]:
        return np.bitwise_count(self._host[slots].view(np.uint32)).sum(1).tolist()

    def allowed_by_any(self, slots: list[int]) -> NDArray[np.intp]:
        union = np.bitwise_or.reduce(self._host[slots])
        return np.flatnonzero(np.unpackbits(union.view(np.uint8), count=self._vocab_size, bitorder="little"))

    def _apply_endings(self, sequence: Sequence, row: NDArray[np.uint32]) -> None:
        sampling, matcher = sequence.sampling, sequence.matcher
        if matcher is None:
            row.fill(0xFFFFFFFF)
        if sequence.num_output < sampling.min_new_tokens:
            self._ban(row, self._eos_token_ids | sampling.stop_token_ids)
        elif sampling.ignore_eos:
            self._ban(row, self._eos_token_ids)
        elif sampling.stop_token_ids and matcher is not None:
            if matcher.is_complete():
                for token in sampling.stop_token_ids:
                    row[token >> 5] |= 1 << (token & 31)
            else:
                self._ban(row, sampling.stop_token_ids)

    @staticmethod
    def _ban(row: NDArray[np.uint32], tokens: Iterable[int]) -> None:
        """Clear these tokens, unless that leaves none: the grammar wins."""
        narrowed = row.copy()
        for token in tokens:
            narrowed[token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))
        if narrowed.any():
            row[:] = narrowed

    def _upload(self, slots: list[int]) -> None:
        if self._uploaded is None:
            return
        # Inside a string, a mask stays the same for many steps.
        changed = [slot for slot in slots if self._host[slot].tobytes() != self._uploaded[slot].tobytes()]
        if changed:
            rows = self._uploaded[changed] = self._host[changed]
            device = self.rows.device
            self.rows.index_copy_(0, upload(changed, np.int64, device), upload(rows, np.int32, device))
