"""Builds token masks on threads while the model runs, so that a slow grammar delays its own request alone."""

import threading
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import cast

import numpy as np
from numpy.typing import NDArray

from structgen.engine.core.masks.endings import Endings
from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.masks.lanes import Lane, lock_of, make_tasks, note_time
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.sample import NOTHING, CoreSample, Settled
from structgen.host.cores import usable_cores
from structgen.host.priority import lower_thread_priority
from structgen_grammars import MaskFiller, Matcher, Vocabulary

Built = dict[Guide, bytes | Settled]  # A mask, or forced text or an ending, which need none.

_IDLE_WAIT_S = 0.005
_FORKS_S, _FORKS_AT_ONCE = 0.008, 8  # After so long a task starts on no more masks for drafts, which end there.
_FORK_GRACE_S = 0.015  # A draft whose masks are late is lost, and its step with it, so it is worth a longer wait.


class MaskBuilder:
    """Owns each sample's guide, and lends it to a thread from `request` until `collect` returns its mask."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.guides: dict[CoreSample, Guide] = {}
        self.num_built = 0
        self.seconds = 0.0
        self._num_words = vocabulary.num_words
        self._endings = Endings(vocabulary)
        self._building: set[Guide] = set()
        self._fresh: set[Guide] = set()  # Those of them that this step asked for.
        self._forks: Sequence[Guide] = ()  # Those of these that belong to drafts.
        self._recalled: Built = {}  # This step's that needed no thread.
        self._shared_is_free = True
        self._results: SimpleQueue[tuple[Lane, Built, float]] = SimpleQueue()
        num_quick = min(12, max(2, usable_cores() - 4))
        self._num_native = -(-num_quick // 2)  # The threads under the shared task, and the number of slow ones.
        counts: dict[Lane, int] = {"shared": 1, "quick": num_quick, "slow": self._num_native}
        self._tasks: dict[Lane, SimpleQueue[list[Guide] | None]] = {lane: SimpleQueue() for lane in counts}
        self._threads = {
            threading.Thread(target=self._work, args=[lane], name="structgen-mask", daemon=True): lane
            for lane, count in counts.items()
            for _ in range(count)
        }
        for thread in self._threads:
            thread.start()

    def request(self, samples: Iterable[CoreSample], forks: Sequence[Guide] = ()) -> None:
        """Start on the masks of those samples that need one, and on those of the forks in the step's drafts."""
        guides, building = self.guides, self._building
        needy = [guide for sample in samples if sample.needs_mask and (guide := guides[sample]) not in building]
        self._recalled = {guide: mask for guide in needy if (mask := guide.recall_mask())}
        self.num_built += len(self._recalled)
        wanted = [*(guide for guide in needy if guide not in self._recalled), *forks]
        building.update(wanted)
        self._fresh, self._forks = set(wanted), forks
        for lane, task in make_tasks(wanted, self._shared_is_free):
            self._shared_is_free &= lane != "shared"
            self._tasks[lane].put(task)

    def collect(self, clock: PassClock, num_unmasked: int) -> Built:
        """The masks that are worth this step's wait; the rest come later. `num_unmasked` rows of it need none built."""
        built, self._recalled = self._recalled, {}
        num_rows = num_unmasked + len(built) + len(self._fresh)
        while self._fresh and (left_s := clock.time_left(len(self._fresh) / num_rows)) > 0:
            self._receive(built, left_s)
        deadline = time.perf_counter() + _FORK_GRACE_S * len(self._fresh) / max(1, num_rows)
        while not self._fresh.isdisjoint(self._forks) and (left_s := deadline - time.perf_counter()) > 0:
            self._receive(built, left_s)
        if self._building and not built and not num_unmasked:
            self._receive(built, _IDLE_WAIT_S)  # The loop has nothing else to do, and must not spin.
        while not self._results.empty():
            self._receive(built, 0)
        self._fresh.clear()
        return built

    def at_ease(self, samples: Iterable[CoreSample]) -> Iterator[Guide]:
        """Their guides whose next mask should be a quick and plain one, and whose lock no slow or late one holds."""
        held = {lock_of(guide) for guide in self._building if guide.is_slow or guide not in self._fresh}
        for guide in map(self.guides.__getitem__, samples):
            if guide.thought and guide.thought.is_near:
                continue
            if not (guide.is_slow or guide.is_in_doubt or guide.stays_off_loop or (held and lock_of(guide) in held)):
                yield guide

    def builds_only_for(self, samples: Container[CoreSample]) -> bool:
        """Whether `collect` can have news for no other live sample."""
        owed = (guide.sample for guide in self._building if guide.num_ahead is None)
        return all(sample in samples or sample not in self.guides for sample in owed)

    def check_alive(self) -> None:
        """Raise if a thread is gone, since the masks that it owes would never come."""
        if not all(thread.is_alive() for thread in self._threads):
            raise RuntimeError("a mask thread has died")

    def close(self) -> None:
        for lane in self._threads.values():
            self._tasks[lane].put(None)
        for thread in self._threads:
            thread.join()

    def _receive(self, built: Built, timeout_s: float) -> None:
        with suppress(Empty):
            lane, masks, seconds = self._results.get(timeout=timeout_s)
            built.update(masks)
            self._building.difference_update(masks)
            self._fresh.difference_update(masks)
            self._shared_is_free |= lane == "shared"
            self.num_built += len(masks)
            self.seconds += seconds

    def _work(self, lane: Lane) -> None:
        if lane == "slow":
            lower_thread_priority()
        build = self._build_shared if lane == "shared" else self._build
        filler = MaskFiller(self._num_native if lane == "shared" else 1)
        scratch = np.empty((0, self._num_words), np.int32)
        while (guides := self._tasks[lane].get()) is not None:
            started = time.perf_counter()
            if len(guides) > len(scratch):
                scratch = np.empty((len(guides), self._num_words), np.int32)
            try:
                built = build(guides, filler, scratch)
            except BaseException as error:  # A panic in native code is no Exception, and an answer is owed.
                built = {guide: guide.failure(error) for guide in guides}
            seconds = time.perf_counter() - started
            note_time(lane, guides, seconds)
            self._results.put((lane, built, seconds))

    def _build(self, guides: list[Guide], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        deadline = time.perf_counter() + _FORKS_S
        native = [guide for guide in guides if guide.may_mask_first]
        built = self._build_shared(native, filler, scratch) if native else {}
        found = ((guide, guide.catch_up()) for guide in guides if guide.owed_token is not None)
        built |= {guide: settled for guide, settled in found if settled.is_news or not guide.sample.room}
        own = [guide for guide in guides if guide.num_ahead is None]
        forks = sorted((guide for guide in guides if guide.num_ahead is not None), key=attrgetter("num_ahead"))
        self._fill(built, own + forks[:_FORKS_AT_ONCE], filler, scratch)
        while (forks := forks[_FORKS_AT_ONCE:]) and time.perf_counter() < deadline:
            self._fill(built, forks[:_FORKS_AT_ONCE], filler, scratch)
        return built | dict.fromkeys(forks, NOTHING)

    def _build_shared(self, guides: list[Guide], filler: MaskFiller, scratch: NDArray[np.int32]) -> Built:
        """With the accepts in one native call, and the masks before any forced text is asked for.

        A mask works that text out without the GIL. Only one that changed can hide some.
        """
        matchers = cast(list[Matcher], [guide.matcher for guide in guides])
        failures = filler.accept_allowed(matchers, cast(list[int], [guide.owed_token for guide in guides]))
        built: Built = {guides[index]: guides[index].failure(error) for index, error in failures.items()}
        self._fill(built, guides, filler, scratch)
        for guide in guides:
            guide.owed_token = None
            if not guide.mask_repeated and isinstance(built[guide], bytes) and (settled := guide.catch_up()).is_news:
                built[guide] = settled
        return built

    def _fill(self, built: Built, guides: list[Guide], filler: MaskFiller, scratch: NDArray[np.int32]) -> None:
        """Add a mask for each guide that `built` has nothing for."""
        matchers = {row: guide.matcher for row, guide in enumerate(guides) if guide not in built}
        rows = [row for row, matcher in matchers.items() if matcher]
        for index, error in filler.fill(cast(list[Matcher], [matchers[row] for row in rows]), scratch, rows).items():
            built[guides[rows[index]]] = guides[rows[index]].failure(error)
        for guide, mask in zip(guides, scratch.view(np.uint32), strict=False):
            if guide not in built:
                try:
                    self._endings.apply(guide, mask)
                    built[guide] = guide.note_mask(mask.data)
                except BaseException as error:
                    built[guide] = guide.failure(error)
