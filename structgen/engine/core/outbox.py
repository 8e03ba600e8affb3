"""Decides when each sample's news goes to the front end."""

import time

from structgen.engine.core.sample import CoreSample
from structgen.engine.ipc.messages import Emit, Event

QUIET_S = 0.025


class Outbox:
    """Sends a sample's drawn tokens at most every QUIET_S, unless it streams or has stop strings.

    Forced text and the end are sent at once. An abort may therefore lack its last QUIET_S of tokens.
    """

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._ready: list[Event] = []
        self._changed: dict[CoreSample, None] = {}
        self._quiet_until: dict[CoreSample, float] = {}

    def expect_news(self, sample: CoreSample) -> None:
        """Call before a sample gets tokens. Forced tokens stand last in an update, so unsent ones close theirs."""
        if sample.num_forced and sample.finish is None:
            self._ready.append(sample.take_update())
        self._changed[sample] = None

    def end(self, sample: CoreSample) -> None:
        self._changed.pop(sample, None)
        self._quiet_until.pop(sample, None)
        self._ready.append(sample.take_update())

    def send(self) -> None:
        now = time.perf_counter()
        for sample in list(self._changed):
            if sample.num_forced or now >= self._quiet_until.get(sample, 0):
                self._ready.append(sample.take_update())
                del self._changed[sample]
                if not sample.spec.each_step:
                    self._quiet_until[sample] = now + QUIET_S
        if self._ready:
            self._emit(self._ready)
            self._ready = []
