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
from structgen.engine.core.sample import CoreSample
from structgen.engine.ipc.messages import Finish
from structgen.host.priority import lower_thread_priority
from structgen_grammars import MaskFiller, Matcher, Vocabulary

Built = dict[CoreSample, bytes | list[int] | Finish]  # A mask, or the forced tokens or ending that need none.
_Tasks = SimpleQueue[list[CoreSample] | None]

_TASK_SIZE = 5  # Masks to a task: handing one to a thread costs about as much as filling an easy mask.
_SLOW_S = 0.025  # After a task this long, its samples get tasks and threads of their own.
_QUICK_TASK_S, _QUICK_MASK_S = 0.004, 0.00006  # What a task and each of its masks may take and still fit into a pass.
_BRIEFLY_APART, _MAX_MASKS_APART = 8, 256
_FADING = 0.9
_IDLE_WAIT_S = 0.005
_SAMPLE_STRIDE = 61


def needs_mask(sample: CoreSample) -> bool:
    return sample.matcher is not None or sample.num_output < sample.sampling.min_new_tokens


def _is_steady(sample: CoreSample) -> bool:
    """Whether it is in the midst of a field, where the next mask is nearly always the last one again, and quick."""
    return (
        sample.deferred_token is not None
        and sample.in_field
        and sample.mask_repeated
        and not sample.masks_apart
        and sample.matcher is not None
        and sample.matcher.accepts_in_parallel
    )


def _note_time(samples: list[CoreSample], seconds: float, was_shared: bool) -> None:
    """Keep all of a slow task out of the shared one for a while. Only the one to blame is slow again, and stays out."""
    overrun = seconds / (_QUICK_TASK_S + _QUICK_MASK_S * len(samples))
    for sample in samples:
        sample.slow_masks = seconds > _SLOW_S and not was_shared
        if overrun > 1 and not was_shared and not sample.slow_masks:  # It may only have waited for the GIL.
            sample.masks_apart = max(sample.masks_apart, _BRIEFLY_APART)
        elif overrun > 1:
            sample.suspicion = min(2 * sample.suspicion + overrun, _MAX_MASKS_APART)
            sample.masks_apart = int(sample.suspicion)
        elif sample.masks_apart:
            sample.masks_apart -= 1
        else:
            sample.suspicion *= _FADING


class MaskBuilder:
    """A sample's matcher belongs to a worker from `request` until `collect` returns its mask.

    A hand-over of the GIL costs more than a usual mask, so all steady samples share one task, mostly native.
    The others go in small tasks, since the masks of a task are late together.
    """

    def __init__(self, vocabulary: Vocabulary, num_threads: int) -> None:
        self.num_built = 0
        self.seconds = 0.0
        self._num_words = vocabulary.num_words
        self._eos = vocabulary.eos_mask.view(np.uint32)
        # Samples share the masks of their stop tokens, so these must not be changed.
        self._mask_of = lru_cache(64)(lambda tokens: vocabulary.mask_of(tokens).view(np.uint32))
        self._building: set[CoreSample] = set()
        self._fresh: set[CoreSample] = set()  # Those of them that this step asked for.
        self._in_bulk: set[CoreSample] = set()  # Those of them that the bulk worker has.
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

    def request(self, samples: Iterable[CoreSample]) -> None:
        """Start on the masks of those samples that need one."""
        wanted = [sample for sample in samples if needs_mask(sample) and sample not in self._building]
        self._building.update(wanted)
        self._fresh = set(wanted)
        # Matchers that share a lock would only wait for each other on different threads.
        groups: dict[Hashable, list[CoreSample]] = {}
        for sample in wanted:
            if sample.slow_masks:
                self._slow.put([sample])
            else:
                key = sample.matcher.lock_key if sample.matcher else None
                groups.setdefault(sample if key is None else key, []).append(sample)
        task: list[CoreSample] = []
        bulk: list[CoreSample] = []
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
        while (samples := tasks.get()) is not None:
            started = time.perf_counter()
            if len(samples) > len(scratch):
                scratch = np.empty((len(samples), self._num_words), np.int32)
            try:
                built = build(samples, filler, scratch)
            except BaseException as error:  # A panic in native code is no Exception, and an answer is owed.
                built = {sample: grammar_failure(sample, error) for sample in samples}
            seconds = time.perf_counter() - started
            _note_time(samples, seconds, was_shared=tasks is self._bulk)
            self._results.put((built, seconds))

    def _build(self, samples: list[CoreSample], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        settled: Built = {sample: found for sample in samples if (found := catch_up(sample))}
        return settled | self._fill([sample for sample in samples if sample not in settled], filler, scratch)

    def _build_steady(self, samples: list[CoreSample], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        """As `_build`, with less of it under the GIL."""
        matchers = cast(list[Matcher], [sample.matcher for sample in samples])
        failures = filler.accept_allowed(matchers, [sample.tokens[-1] for sample in samples])
        built: Built = {samples[index]: grammar_failure(samples[index], error) for index, error in failures.items()}
        built |= self._fill([sample for sample in samples if sample not in built], filler, scratch)
        for sample in samples:
            if not sample.mask_repeated and isinstance(built[sample], bytes):
                built[sample] = catch_up(sample, accepted=True) or built[sample]
            sample.deferred_token = None
        return built

    def _fill(self, samples: list[CoreSample], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        built: Built = {}
        rows = {row: sample.matcher for row, sample in enumerate(samples) if sample.matcher}
        for index, error in filler.fill(list(rows.values()), scratch, list(rows)).items():
            failed = samples[list(rows)[index]]
            built[failed] = grammar_failure(failed, error)
        for sample, row in zip(samples, scratch.view(np.uint32), strict=False):
            if sample not in built:
                try:
                    built[sample] = self._finish(sample, row)
                except BaseException as error:
                    built[sample] = grammar_failure(sample, error)
        return built

    def _finish(self, sample: CoreSample, row: NDArray[np.uint32]) -> bytes:
        self._apply_endings(sample, row)
        sample.mask_repeated = sample.mask.startswith(row.data)  # Which copies nothing.
        if not sample.mask_repeated:
            mask = row.tobytes()
            glance = mask[::_SAMPLE_STRIDE]
            sample.mask, sample.in_free_text = mask, glance.count(0xFF) * 2 > len(glance)
        return sample.mask

    def _apply_endings(self, sample: CoreSample, mask: NDArray[np.uint32]) -> None:
        """Take out the ending tokens that a request rules out, and let its stop tokens end a whole document."""
        sampling, matcher = sample.sampling, sample.matcher
        if matcher is None:
            mask.fill(0xFFFFFFFF)
        if sample.num_output < sampling.min_new_tokens:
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
