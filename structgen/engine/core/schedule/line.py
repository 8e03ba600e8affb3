"""Whose turn it is to start a sample, and who must make room for it.

A request's share is the part of the slots or of the pages that it holds, whichever is larger.

- New requests are served first come, first served. A turn lasts until FLOOR of the engine has been handed out, so the
  samples of a modest request start together.
- A request with samples left after its turn is a batch. What no new request wants goes to the batch with least.
- While that batch holds less than FLOOR it has every second turn, so new requests cannot starve it.
- A request gives samples up to one that would then hold at most half as much, but never goes below FLOOR, nor gives up
  its oldest. So equals never displace each other, and each request keeps moving.
"""

from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from structgen.engine.core.sample import CoreSample

FLOOR = 1 / 8
_LOOK_AHEAD = 128  # Requests that are searched for a short sample.


@dataclass(eq=False, slots=True)
class _Request:
    waiting: OrderedDict[CoreSample, None] = field(default_factory=OrderedDict)
    running: list[CoreSample] = field(default_factory=list)  # Oldest first.
    handed_out: float = 0.0  # The shares of all the samples that it has started.

    @property
    def first(self) -> CoreSample:
        return next(iter(self.waiting))


class WaitingLine:
    """Knows the waiting and the running samples of each request. No method's cost grows with the number waiting."""

    def __init__(self, num_slots: int, num_pages: int) -> None:
        self._num_slots = num_slots
        self._num_pages = num_pages
        self._requests: dict[str, _Request] = {}
        self._new: OrderedDict[_Request, None] = OrderedDict()
        self._batches: OrderedDict[_Request, None] = OrderedDict()  # The one that was served longest ago is first.
        self._several_running: dict[_Request, None] = {}
        self._batch_is_due = False

    def __bool__(self) -> bool:
        return bool(self._new or self._batches)

    def __iter__(self) -> Iterator[CoreSample]:
        return chain.from_iterable(request.waiting for request in chain(self._new, self._batches))

    def add(self, sample: CoreSample) -> None:
        """Put a sample behind the others of its request."""
        request = self._requests.setdefault(sample.request, _Request())
        if request.waiting:
            sample.share_prompt(next(reversed(request.waiting)))
        request.waiting[sample] = None
        self._file(request, sample)

    def start(self, sample: CoreSample, in_turn: bool) -> None:
        """A waiting sample has got its slot and pages."""
        request = self._requests[sample.request]
        del request.waiting[sample]
        request.running.append(sample)
        request.handed_out += self._share(1, sample.num_own_pages)
        if in_turn:
            self._batch_is_due = request in self._new
        self._batches.pop(request, None)
        self._file(request, sample)

    def put_back(self, sample: CoreSample) -> None:
        """A preempted sample is the next of its request, and a request left with none running is the next of all."""
        request = self._requests[sample.request]
        request.running.remove(sample)
        request.waiting[sample] = None
        request.waiting.move_to_end(sample, last=False)
        if not request.running:
            request.handed_out = 0.0
        self._file(request, sample)
        if not request.running:
            self._new.move_to_end(request, last=False)

    def remove(self, sample: CoreSample) -> None:
        """Forget a sample, waiting or running."""
        request = self._requests[sample.request]
        if sample in request.waiting:
            del request.waiting[sample]
        else:
            request.running.remove(sample)
        self._file(request, sample)

    def head(self) -> CoreSample:
        """The sample whose turn it is."""
        if not self._new:
            return self._least_batch().first
        if self._batches and self._batch_is_due and self._share_of((batch := self._least_batch()).running) < FLOOR:
            return batch.first
        return next(iter(self._new)).first

    def firsts(self) -> Iterator[CoreSample]:
        """The next sample of each of the foremost requests."""
        return (request.first for request in islice(chain(self._new, self._batches), _LOOK_AHEAD))

    def surplus(self, sample: CoreSample, num_pages: int, spared: Container[CoreSample] = ()) -> Iterator[CoreSample]:
        """The running samples that must give way, in this order, if the sample needs `num_pages` more, or a slot."""
        own = self._requests[sample.request]
        wanted = self._share(len(own.running) + (sample in own.waiting), _pages_of(own.running) + num_pages)
        rivals = [request.running.copy() for request in self._several_running if request is not own]
        while rivals and self._share_of(most := max(rivals, key=self._share_of)) >= 2 * wanted:
            youngest = next((other for other in most[:0:-1] if other not in spared), None)
            if youngest:
                most.remove(youngest)
            if youngest and self._share_of(most) >= FLOOR:
                yield youngest
            else:
                rivals.remove(most)

    def _least_batch(self) -> _Request:
        if len(self._batches) == 1:
            return next(iter(self._batches))
        idle = next((batch for batch in self._batches if not batch.running), None)
        return idle or min(self._batches, key=lambda batch: self._share_of(batch.running))

    def _share_of(self, running: Sequence[CoreSample]) -> float:
        return self._share(len(running), _pages_of(running))

    def _share(self, num_slots: int, num_pages: int) -> float:
        return max(num_slots / self._num_slots, num_pages / self._num_pages)

    def _file(self, request: _Request, sample: CoreSample) -> None:
        """List the sample's request where it now belongs. It keeps its place where it is listed already."""
        for listed, belongs in (
            (self._new, request.waiting and request.handed_out < FLOOR),
            (self._batches, request.waiting and request.handed_out >= FLOOR),
            (self._several_running, len(request.running) > 1),
        ):
            if belongs:
                listed[request] = None
            else:
                listed.pop(request, None)
        if not request.waiting and not request.running:
            del self._requests[sample.request]


def _pages_of(running: Sequence[CoreSample]) -> int:
    """About how many pages some samples of one request hold. What they share counts once, with the oldest."""
    return len(running[0].pages) + sum(sample.num_own_pages for sample in running[1:]) if running else 0
