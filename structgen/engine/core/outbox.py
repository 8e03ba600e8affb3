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

    def note_change(self, sample: CoreSample) -> None:
        self._changed[sample] = None

    def note_opening(self, sample: CoreSample) -> None:
        """The forced text that an output opens with gets an update of its own, as forced tokens stand last in one."""
        self._ready.append(sample.take_update())

    def send(self) -> None:
        now, changed = time.perf_counter(), self._changed
        self._changed = {}
        for sample in changed:
            if sample.finish or sample.num_forced or now >= sample.quiet_until:
                self._ready.append(sample.take_update())
                if not sample.spec.each_step:
                    sample.quiet_until = now + QUIET_S
            else:
                self._changed[sample] = None
        if self._ready:
            self._emit(self._ready)
            self._ready = []
