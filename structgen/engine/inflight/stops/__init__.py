"""Finds stop strings and stop patterns in text that arrives a token at a time."""

from structgen.engine.inflight.stops.buffer import StopBuffer, StopMatch, StopSet
from structgen.engine.inflight.stops.errors import StopPatternError

__all__ = ["StopBuffer", "StopMatch", "StopPatternError", "StopSet"]
