"""Where each sample's recurrent state is, and the copies of it that let others skip a prefix.

A state, unlike keys and values, cannot be wound back. So cached pages are of use only up to a snapshot. One is taken by
ending a chunk there and having it write to a spare row, from which the sample's next chunk reads. Nothing is copied.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Iterable

from structgen.engine.core.sample import CoreSample

Move = tuple[int, int]  # The rows that a chunk reads and writes.

_ZEROS = 0
_LEAST_GAIN = 32  # Tokens since the last snapshot. A new one costs its sample a step.


def own_row(slot: int) -> int:
    return 1 + slot


class Snapshots:
    """Row 0 of the state pool holds zeros. A row for each slot follows, and then those of the snapshots.

    A snapshot goes by the key of the page that it follows. Those that were used outlive those that never were, but take
    at most half of the rows.
    """

    def __init__(self, num_slots: int, num_snapshots: int, page_size: int, turn_ends: Container[int]) -> None:
        self.num_rows = own_row(num_slots) + num_snapshots
        self._rows = range(own_row(num_slots), self.num_rows)
        self._page_size = page_size
        self._turn_ends = turn_ends
        self._free = list(self._rows)
        self._unused: OrderedDict[bytes, int] = OrderedDict()  # Oldest first, as is the next.
        self._used: OrderedDict[bytes, int] = OrderedDict()
        self._sources: dict[CoreSample, int] = {}  # Of the running samples whose state is not in their own row.
        self._stops: dict[CoreSample, list[int]] = {}  # After how many pages each is still to take one, in order.
        self._promised: set[bytes] = set()

    def usable(self, sample: CoreSample, num_cached: int) -> int | None:
        """How many of its cached pages a sample can skip. None if it should wait for one who is about to save more."""
        keys = sample.page_keys
        depth = next((depth for depth in range(num_cached, 0, -1) if self._has(keys[depth - 1])), 0)
        return depth if self._promised.isdisjoint(keys[depth : sample.max_cached // self._page_size]) else None

    def seat(self, sample: CoreSample, depth: int, num_cached: int, waiting: Iterable[CoreSample]) -> None:
        """Start a sample after `depth` pages. It will take snapshots where other prompts are likely to part from it.

        That is where a cached one did, where those of `waiting` do, before its last turn, and at its end.
        """
        keys = sample.page_keys
        self._sources[sample] = self._use(keys[depth - 1]) if depth else _ZEROS
        if not self._rows:
            return
        last, stops = min(sample.max_cached, sample.num_prompt - 1) // self._page_size, []
        partings = {self._shared_pages(sample, other) for other in waiting}
        for stop in sorted(partings | {num_cached, self._last_turn(sample), last}):
            if stop <= last and (stop - depth) * self._page_size >= _LEAST_GAIN and not self._has(keys[stop - 1]):
                stops.append(depth := stop)
                self._promised.add(keys[stop - 1])
        if stops:
            self._stops[sample] = stops

    def reach(self, sample: CoreSample) -> int:
        """Where the sample's next chunk must end at the latest."""
        stops = self._stops.get(sample)
        return stops[0] * self._page_size if stops else len(sample.tokens)

    def moves(self, chunks: Iterable[tuple[CoreSample, int, int]]) -> dict[CoreSample, Move]:
        """The rows of each of a step's chunks that does not stay in its own."""
        if not self._sources and not self._stops:
            return {}
        busy, moves = set(self._sources.values()), {}
        for sample, _, end in chunks:
            source = self._sources.pop(sample, target := own_row(sample.slot))
            if sample in self._stops and end == self.reach(sample) and (row := self._take(sample, busy)):
                target = self._sources[sample] = row
                busy.add(row)
            if source != target:
                moves[sample] = source, target
        return moves

    def release(self, sample: CoreSample) -> None:
        self._sources.pop(sample, None)
        self._promised.difference_update(sample.page_keys[stop - 1] for stop in self._stops.pop(sample, ()))

    def forget(self) -> None:
        """Drop all snapshots. No sample may be running."""
        self._free = list(self._rows)
        self._unused.clear()
        self._used.clear()

    def audit(self, running: Iterable[CoreSample]) -> None:
        rows = [*self._free, *self._unused.values(), *self._used.values()]
        assert sorted(rows) == list(self._rows), "a snapshot's row is lost or listed twice"
        assert {*self._sources, *self._stops} <= set(running), "a sample kept a state after it left"
        assert len(self._promised) == sum(map(len, self._stops.values())), "a snapshot is awaited that nobody takes"

    def _has(self, key: bytes) -> bool:
        return key in self._used or key in self._unused

    def _use(self, key: bytes) -> int:
        row = self._used[key] = (self._used if key in self._used else self._unused).pop(key)
        if 2 * len(self._used) > len(self._rows):
            self._unused.update([self._used.popitem(last=False)])
        return row

    def _take(self, sample: CoreSample, busy: set[int]) -> int | None:
        """The row for the snapshot that the sample has reached, unless this step needs all that could be given up."""
        stops = self._stops[sample]
        self._promised.remove(key := sample.page_keys[stops.pop(0) - 1])
        if not stops:
            del self._stops[sample]
        if not self._free:
            if (oldest := next((old for old, row in self._unused.items() if row not in busy), None)) is None:
                return None
            self._free.append(self._unused.pop(oldest))
        row = self._unused[key] = self._free.pop()
        return row

    def _last_turn(self, sample: CoreSample) -> int:
        """The pages before the prompt's last whole turn."""
        ends = (at for at in range(sample.num_prompt - 1, -1, -1) if sample.tokens[at] in self._turn_ends)
        next(ends, None)
        return (next(ends, -1) + 1) // self._page_size

    def _shared_pages(self, sample: CoreSample, other: CoreSample) -> int:
        mine, theirs = sample.page_keys, other.page_keys
        most = min(len(mine), len(theirs), other.max_cached // self._page_size)
        return bisect_left(range(most), True, key=lambda index: mine[index] != theirs[index])
