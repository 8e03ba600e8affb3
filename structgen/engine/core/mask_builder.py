"""Builds token masks on worker threads, so that a slow grammar delays its own request alone."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from structgen.engine.core.decoding import grammar_failure
from structgen.engine.core.sequence import Sequence
from structgen.engine.messages import Finish
from structgen_grammars import MaskFiller

Built = dict[Sequence, NDArray[np.int32] | Finish]  # A mask, or why there is none.

_TASK_SIZE = 8  # Masks to a task: handing one to a thread costs about as much as filling an easy mask.
_SLOW_S = 0.025  # After a task this long, its sequences get tasks and threads of their own.
_POLL_S = 0.0002
_IDLE_WAIT_S = 0.005


def needs_mask(sequence: Sequence) -> bool:
    return sequence.matcher is not None or sequence.num_output < sequence.sampling.min_new_tokens


class MaskBuilder:
    """A sequence's matcher belongs to a worker from `request` until `collect` returns its mask."""

    def __init__(self, vocab_size: int, eos_token_ids: frozenset[int], num_threads: int, grace_s: float) -> None:
        self.num_built = 0
        self.seconds = 0.0
        self._num_words = -(-vocab_size // 32)
        self._eos_token_ids = eos_token_ids
        self._grace_s = grace_s
        self._local = threading.local()
        self._quick = ThreadPoolExecutor(num_threads, "structgen-mask")
        self._slow = ThreadPoolExecutor(-(-num_threads // 2), "structgen-slow-mask")
        self._pending: set[Future[tuple[Built, float]]] = set()
        self._fresh: list[Future[tuple[Built, float]]] = []
        self._building: set[Sequence] = set()

    def request(self, sequences: Iterable[Sequence]) -> None:
        """Start on the masks of those sequences that need one."""
        # Matchers that share a lock would only wait for each other on different threads.
        groups: dict[Hashable, list[Sequence]] = {}
        for sequence in sequences:
            if needs_mask(sequence) and sequence not in self._building:
                self._building.add(sequence)
                if sequence.slow_masks:
                    self._fresh.append(self._slow.submit(self._build, [sequence]))
                else:
                    key = sequence.matcher.lock_key if sequence.matcher else None
                    groups.setdefault(sequence if key is None else key, []).append(sequence)
        tasks: list[list[Sequence]] = []
        for group in groups.values():
            if tasks and len(tasks[-1]) + len(group) <= _TASK_SIZE:
                tasks[-1] += group
            else:
                tasks.append(group)
        self._fresh += [self._quick.submit(self._build, task) for task in tasks]

    def collect(self, device_is_busy: Callable[[], bool], others_can_draw: bool) -> Built:
        """The masks that are ready in time for this step. The rest come from a later call."""
        fresh, self._fresh = self._fresh, []
        self._pending.update(fresh)
        if not self._pending:
            return {}
        while device_is_busy() and wait(fresh, _POLL_S).not_done:
            pass
        if self._grace_s:
            wait(fresh, self._grace_s)
        done = wait(self._pending, 0 if others_can_draw else _IDLE_WAIT_S, FIRST_COMPLETED).done
        self._pending -= done
        built: Built = {}
        for future in done:
            masks, seconds = future.result()
            built.update(masks)
            self.seconds += seconds
        self._building.difference_update(built)
        self.num_built += len(built)
        return built

    def close(self) -> None:
        for pool in (self._quick, self._slow):
            pool.shutdown(cancel_futures=True)

    def _build(self, sequences: list[Sequence]) -> tuple[Built, float]:
        started = time.perf_counter()
        if not hasattr(self._local, "filler"):
            self._local.filler = MaskFiller(1)
        masks = np.full((len(sequences), self._num_words), -1, np.int32)
        rows = [row for row, sequence in enumerate(sequences) if sequence.matcher is not None]
        failures = self._local.filler.fill([sequences[row].matcher for row in rows], masks, rows)
        errors = {rows[index]: error for index, error in failures.items()}
        built: Built = {}
        for row, (sequence, mask) in enumerate(zip(sequences, masks, strict=True)):
            try:
                if row in errors:
                    raise errors[row]
                self._apply_endings(sequence, mask.view(np.uint32))
                built[sequence] = mask
            except Exception as error:
                built[sequence] = grammar_failure(sequence, error)
        seconds = time.perf_counter() - started
        for sequence in sequences:
            sequence.slow_masks = seconds > _SLOW_S
        return built, seconds

    def _apply_endings(self, sequence: Sequence, mask: NDArray[np.uint32]) -> None:
        """Take out the ending tokens that a request rules out, and let its stop tokens end a whole document."""
        sampling, matcher = sequence.sampling, sequence.matcher
        if sequence.num_output < sampling.min_new_tokens:
            _ban(mask, self._eos_token_ids | sampling.stop_token_ids)
        elif sampling.ignore_eos:
            _ban(mask, self._eos_token_ids)
        elif sampling.stop_token_ids and matcher is not None:
            if matcher.is_complete():
                for token in sampling.stop_token_ids:
                    mask[token >> 5] |= 1 << (token & 31)
            else:
                _ban(mask, sampling.stop_token_ids)


def _ban(mask: NDArray[np.uint32], tokens: Iterable[int]) -> None:
    """Clear these tokens, unless that leaves none: the grammar wins."""
    narrowed = mask.copy()
    for token in tokens:
        narrowed[token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))
    if narrowed.any():
        mask[:] = narrowed
