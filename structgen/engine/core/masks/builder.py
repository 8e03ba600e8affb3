"""Builds token masks on worker threads, so that a slow grammar delays its own request alone."""

import threading
import time
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import cast

import numpy as np
from numpy.typing import NDArray

from structgen.engine.core.decoding import catch_up, grammar_failure
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.sample import Sequence
from structgen.engine.ipc.messages import Finish
from structgen.host.priority import lower_thread_priority
from structgen_grammars import MaskFiller, Matcher, Vocabulary

Built = dict[Sequence, bytes | list[int] | Finish]  # A mask, or the forced tokens or ending that need none.
_Tasks = SimpleQueue[list[Sequence] | None]

_TASK_SIZE = 5  # Masks to a task: handing one to a thread costs about as much as filling an easy mask.
_SLOW_S = 0.025  # After a task this long, its sequences get tasks and threads of their own.
_QUICK_TASK_S, _QUICK_MASK_S = 0.004, 0.00006  # What a task and each of its masks may take and still fit into a pass.
_BRIEFLY_APART, _MAX_MASKS_APART = 8, 256
_FADING = 0.9
_IDLE_WAIT_S = 0.005
_SAMPLE_STRIDE = 61


def needs_mask(sequence: Sequence) -> bool:
    return sequence.matcher is not None or sequence.num_output < sequence.sampling.min_new_tokens


def _is_steady(sequence: Sequence) -> bool:
    """Whether it is in the midst of a field, where the next mask is nearly always the last one again, and quick."""
    return (
        sequence.deferred_token is not None
        and sequence.in_field
        and sequence.mask_repeated
        and not sequence.masks_apart
        and sequence.matcher is not None
        and sequence.matcher.accepts_in_parallel
    )


def _note_time(sequences: list[Sequence], seconds: float, was_shared: bool) -> None:
    """Keep all of a slow task out of the shared one for a while. Only the one to blame is slow again, and stays out."""
    overrun = seconds / (_QUICK_TASK_S + _QUICK_MASK_S * len(sequences))
    for sequence in sequences:
        sequence.slow_masks = seconds > _SLOW_S and not was_shared
        if overrun > 1 and not was_shared and not sequence.slow_masks:  # It may only have waited for the GIL.
            sequence.masks_apart = max(sequence.masks_apart, _BRIEFLY_APART)
        elif overrun > 1:
            sequence.suspicion = min(2 * sequence.suspicion + overrun, _MAX_MASKS_APART)
            sequence.masks_apart = int(sequence.suspicion)
        elif sequence.masks_apart:
            sequence.masks_apart -= 1
        else:
            sequence.suspicion *= _FADING


class MaskBuilder:
    """A sequence's matcher belongs to a worker from `request` until `collect` returns its mask.

    A hand-over of the GIL costs more than a usual mask, so all steady sequences share one task, mostly native.
    The others go in small tasks, since the masks of a task are late together.
    """

    def __init__(self, vocabulary: Vocabulary, num_threads: int) -> None:
        self.num_built = 0
        self.seconds = 0.0
        self._num_words = vocabulary.num_words
        self._eos = vocabulary.eos_mask.view(np.uint32)
        # Samples share the masks of their stop tokens, so these must not be changed.
        self._mask_of = lru_cache(64)(lambda tokens: vocabulary.mask_of(tokens).view(np.uint32))
        self._building: set[Sequence] = set()
        self._fresh: set[Sequence] = set()  # Those of them that this step asked for.
        self._in_bulk: set[Sequence] = set()  # Those of them that the bulk worker has.
        self._results: SimpleQueue[tuple[Built, float]] = SimpleQueue()
        self._bulk: _Tasks = SimpleQueue()
        self._quick: _Tasks = SimpleQueue()
        self._slow: _Tasks = SimpleQueue()
        half = -(-num_threads // 2)
        self._workers = [
            (threading.Thread(target=self._work, args=lane, name="structgen-mask", daemon=True), lane[0])
            for lane in [(self._bulk, half)] + [(self._quick, 1)] * num_threads + [(self._slow, 1)] * half
        ]
        for thread, _ in self._workers:
            thread.start()

    def request(self, sequences: Iterable[Sequence]) -> None:
        """Start on the masks of those sequences that need one."""
        wanted = [sequence for sequence in sequences if needs_mask(sequence) and sequence not in self._building]
        self._building.update(wanted)
        self._fresh = set(wanted)
        # Matchers that share a lock would only wait for each other on different threads.
        groups: dict[Hashable, list[Sequence]] = {}
        for sequence in wanted:
            if sequence.slow_masks:
                self._slow.put([sequence])
            else:
                key = sequence.matcher.lock_key if sequence.matcher else None
                groups.setdefault(sequence if key is None else key, []).append(sequence)
        task: list[Sequence] = []
        bulk: list[Sequence] = []
        for group in groups.values():
            if not self._in_bulk and all(map(_is_steady, group)):
                bulk += group
                continue
            if task and len(task) + len(group) > _TASK_SIZE:
                self._quick.put(task)
                task = []
            task += group
        if task:
            self._quick.put(task)
        if bulk:
            self._in_bulk = set(bulk)
            self._bulk.put(bulk)

    def collect(self, clock: PassClock, num_unmasked: int) -> Built:
        """The masks that are worth this step's wait, beside so many rows that need none. The rest come later."""
        built: Built = {}
        num_rows = num_unmasked + len(self._fresh)
        while self._fresh and (left_s := clock.time_left(len(self._fresh) / num_rows)) > 0:
            self._receive(built, left_s)
        if self._building and not built and not num_unmasked:
            self._receive(built, _IDLE_WAIT_S)
        while not self._results.empty():
            self._receive(built, 0)
        return built

    def close(self) -> None:
        for _, tasks in self._workers:
            tasks.put(None)
        for thread, _ in self._workers:
            thread.join()

    def _receive(self, built: Built, timeout_s: float) -> None:
        with suppress(Empty):
            masks, seconds = self._results.get(timeout=timeout_s)
            built.update(masks)
            for pending in (self._building, self._fresh, self._in_bulk):
                pending.difference_update(masks)
            self.num_built += len(masks)
            self.seconds += seconds

    def _work(self, tasks: _Tasks, native_threads: int) -> None:
        if tasks is self._slow:
            lower_thread_priority()
        build = self._build_steady if tasks is self._bulk else self._build
        filler = MaskFiller(native_threads)
        scratch = np.empty((_TASK_SIZE, self._num_words), np.int32)
        while (sequences := tasks.get()) is not None:
            started = time.perf_counter()
            if len(sequences) > len(scratch):
                scratch = np.empty((len(sequences), self._num_words), np.int32)
            try:
                built = build(sequences, filler, scratch)
            except BaseException as error:  # A panic in native code is no Exception, and an answer is owed.
                built = {sequence: grammar_failure(sequence, error) for sequence in sequences}
            seconds = time.perf_counter() - started
            _note_time(sequences, seconds, was_shared=tasks is self._bulk)
            self._results.put((built, seconds))

    def _build(self, sequences: list[Sequence], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        settled: Built = {sequence: found for sequence in sequences if (found := catch_up(sequence))}
        return settled | self._fill([sequence for sequence in sequences if sequence not in settled], filler, scratch)

    def _build_steady(self, sequences: list[Sequence], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        """As `_build`, with less of it under the GIL."""
        matchers = cast(list[Matcher], [sequence.matcher for sequence in sequences])
        failures = filler.accept_allowed(matchers, [sequence.tokens[-1] for sequence in sequences])
        built: Built = {sequences[index]: grammar_failure(sequences[index], error) for index, error in failures.items()}
        built |= self._fill([sequence for sequence in sequences if sequence not in built], filler, scratch)
        for sequence in sequences:
            if not sequence.mask_repeated and isinstance(built[sequence], bytes):
                built[sequence] = catch_up(sequence, accepted=True) or built[sequence]
            sequence.deferred_token = None
        return built

    def _fill(self, sequences: list[Sequence], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        built: Built = {}
        rows = {row: sequence.matcher for row, sequence in enumerate(sequences) if sequence.matcher}
        for index, error in filler.fill(list(rows.values()), scratch, list(rows)).items():
            failed = sequences[list(rows)[index]]
            built[failed] = grammar_failure(failed, error)
        for sequence, row in zip(sequences, scratch.view(np.uint32), strict=False):
            if sequence not in built:
                try:
                    built[sequence] = self._finish(sequence, row)
                except BaseException as error:
                    built[sequence] = grammar_failure(sequence, error)
        return built

    def _finish(self, sequence: Sequence, row: NDArray[np.uint32]) -> bytes:
        self._apply_endings(sequence, row)
        sequence.mask_repeated = sequence.mask.startswith(row.data)  # Which copies nothing.
        if not sequence.mask_repeated:
            mask = row.tobytes()
            sample = mask[::_SAMPLE_STRIDE]
            sequence.mask, sequence.in_free_text = mask, sample.count(0xFF) * 2 > len(sample)
        return sequence.mask

    def _apply_endings(self, sequence: Sequence, mask: NDArray[np.uint32]) -> None:
        """Take out the ending tokens that a request rules out, and let its stop tokens end a whole document."""
        sampling, matcher = sequence.sampling, sequence.matcher
        if matcher is None:
            mask.fill(0xFFFFFFFF)
        if sequence.num_output < sampling.min_new_tokens:
            _ban(mask, self._eos | self._mask_of(sampling.stop_token_ids))
        elif sampling.ignore_eos:
            _ban(mask, self._eos)
        elif sampling.stop_token_ids and matcher is not None:
            stops = self._mask_of(sampling.stop_token_ids)
            if matcher.is_complete():
                mask |= stops
            else:
                _ban(mask, stops)


def _ban(mask: NDArray[np.uint32], tokens: NDArray[np.uint32]) -> None:
    """Clear these tokens, unless that leaves none: the grammar wins."""
    narrowed = mask & ~tokens
    if narrowed.any():
        mask[:] = narrowed
