"""Looks for stop strings in a growing text."""

from bisect import bisect_left
from collections.abc import Sequence

from structgen.engine.inflight.stops.patterns import Found


class StringScanner:
    """One output's progress. Positions count characters from the start of the output."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._sorted = sorted(strings)
        self._initials = frozenset(string[0] for string in strings)
        self._tail = ""  # The longest ending of the text that begins some stop string.
        self.earliest_start = 0  # Where the tail begins: no later match can begin before it.

    def scan(self, text: str) -> Found | None:
        """Read the text of one token."""
        if not self._tail and self._initials.isdisjoint(text):
            self.earliest_start += len(text)
            return None
        window, offset = self._tail + text, self.earliest_start
        found = [
            (offset + start + len(string), offset + start, index)
            for index, string in enumerate(self._strings)
            if (start := window.find(string, max(0, len(self._tail) - len(string) + 1))) >= 0
        ]
        if found:
            return min(found)
        start = 0  # It only moves forward, so over the whole output each position is given up once.
        while start < len(window) and not self._begins_a_string(window, start):
            start += 1
        self._tail, self.earliest_start = window[start:], offset + start
        return None

    def _begins_a_string(self, window: str, start: int) -> bool:
        if window[start] not in self._initials:
            return False
        ending = window[start:]
        place = bisect_left(self._sorted, ending)
        return place < len(self._sorted) and self._sorted[place].startswith(ending)
