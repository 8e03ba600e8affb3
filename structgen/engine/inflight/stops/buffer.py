"""Decides how much of an output may be sent, and where a stop cuts it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from structgen.engine.inflight.stops.nfa import StopPatternError
from structgen.engine.inflight.stops.patterns import PatternScanner, PatternSet, PatternWork
from structgen.engine.inflight.stops.strings import StringScanner
from structgen.engine.wire.sampling_params import MAX_STOPS


@dataclass(frozen=True, slots=True)
class StopMatch:
    """`matched` is the stop string or pattern, and `text` what it matched."""

    matched: str
    text: str


class StopSet:
    """A request's stop strings and stop patterns, validated. Raises StopPatternError."""

    def __init__(
        self, strings: Iterable[str] = (), patterns: Iterable[str] = (), work: PatternWork | None = None
    ) -> None:
        self.strings = tuple(strings)
        self.patterns = tuple(patterns)
        for param, stops in (("stop", self.strings), ("stop_regex", self.patterns)):
            if len(stops) > MAX_STOPS:
                raise StopPatternError(f"at most {MAX_STOPS} are allowed, got {len(stops)}", param)
        if "" in self.strings:
            raise StopPatternError("an empty string would stop every output at once", "stop")
        self._pattern_set = PatternSet(self.patterns, work or PatternWork()) if self.patterns else None

    def buffer(self, keep_match: bool = False) -> StopBuffer:
        """A buffer for one output. With `keep_match`, the text is cut at a match's end and not at its start."""
        scanners: list[Scanner] = []
        if self.strings:
            scanners.append((StringScanner(self.strings), self.strings))
        if self._pattern_set:
            scanners.append((PatternScanner(self._pattern_set), self.patterns))
        return StopBuffer(scanners, keep_match)


class StopSets:
    """Makes the stops of one request's prompts. Equal ones are built once, and all share one budget."""

    def __init__(self, work_per_char: int) -> None:
        self._work = PatternWork(work_per_char)
        self._made: dict[tuple[tuple[str, ...], tuple[str, ...]], StopSet] = {}

    def get(self, strings: tuple[str, ...], patterns: tuple[str, ...]) -> StopSet:
        if (strings, patterns) not in self._made:
            self._made[strings, patterns] = StopSet(strings, patterns, work=self._work)
        return self._made[strings, patterns]


Scanner = tuple[StringScanner | PatternScanner, tuple[str, ...]]  # With the stops that its matches index.


class StopBuffer:
    """Holds back exactly the tail of one output that a later match could cut off.

    The match that ends first wins, with its leftmost start. A tie goes to a string, then to the first listed.
    """

    def __init__(self, scanners: list[Scanner], keep_match: bool) -> None:
        self.match: StopMatch | None = None
        self._scanners = scanners
        self._keep_match = keep_match
        self._tail: deque[str] = deque()  # The text that could be part of a match, in pieces.
        self._tail_start = 0
        self._length = 0

    def push(self, text: str) -> str:
        """Take the text of one token, and return the text that is now safe to send. After a match, none is."""
        if self.match or not text:
            return ""
        if not self._scanners:
            return text
        self._tail.append(text)
        text_start, self._length = self._length, self._length + len(text)
        found = [(hit[0], hit[1], stops[hit[2]]) for scanner, stops in self._scanners if (hit := scanner.scan(text))]
        if not found:
            cleared = self._take(min(scanner.earliest_start for scanner, _ in self._scanners))
            return text if self._keep_match else cleared
        end, start, matched = min(found, key=lambda hit: hit[:2])
        before = self._take(start)
        self.match = StopMatch(matched, self._take(end))
        return text[: end - text_start] if self._keep_match else before

    def flush(self) -> str:
        """The text still held back, for an output that has ended without a match."""
        return "" if self.match or self._keep_match else self._take(self._length)

    def _take(self, end: int) -> str:
        """Remove and return the tail's text before the position `end`."""
        pieces = []
        while self._tail_start < end:
            piece, wanted = self._tail.popleft(), end - self._tail_start
            if len(piece) > wanted:
                self._tail.appendleft(piece[wanted:])
            pieces.append(piece[:wanted])
            self._tail_start += len(pieces[-1])
        return "".join(pieces)
