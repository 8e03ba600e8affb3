"""Stops for an output of which only some runs may be cut."""

from structgen.engine.inflight.stops.buffer import StopMatch, StopSet
from structgen.engine.wire.requests import Run, Shield


class ShieldedBuffer:
    """As a StopBuffer, but a match lies within one free run."""

    def __init__(self, stops: StopSet, keep_match: bool, shield: Shield) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._shield = shield
        self._buffer = stops.buffer(keep_match)
        self._is_fresh = True

    @property
    def match(self) -> StopMatch | None:
        return self._buffer.match

    def push(self, text: str) -> str:
        return self._passed(self._shield.push(text))

    def flush(self) -> str:
        """The text still held back, which may turn out to be free and to hold a match."""
        return self._passed(self._shield.flush()) + self._buffer.flush()

    def _passed(self, runs: list[Run]) -> str:
        pieces = []
        for text, is_free in runs:
            if self.match:
                break
            if is_free:
                pieces.append(self._buffer.push(text))
            else:
                if not self._is_fresh:
                    pieces.append(self._buffer.flush())
                    self._buffer = self._stops.buffer(self._keep_match)
                pieces.append(text)
            self._is_fresh = not is_free
        return "".join(pieces)
