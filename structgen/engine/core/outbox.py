"""Decides when each sample's news goes to the front end."""

import time
from collections.abc import Iterable
from dataclasses import replace

from structgen.engine.core.sample import CoreSample
from structgen.engine.ipc.messages import Emit, Event, Update

QUIET_S = 0.1
_MOST_TOKENS = 1024  # In one update, which the front end decodes without a pause.
_SCORES_BYTES = 1 << 20


class Outbox:
    """Sends a sample's tokens at most every QUIET_S, unless it streams or has stop strings.

    The end is sent at once. An abort may therefore lack its last QUIET_S of tokens.
    """

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._ready: list[Event] = []
        self._changed: dict[CoreSample, None] = {}

    def note_changes(self, samples: Iterable[CoreSample]) -> None:
        self._changed |= dict.fromkeys(samples)

    def note_scores(self, sample: CoreSample) -> None:
        """A long prompt's logprobs go in parts, since all others' updates would wait behind the whole."""
        if update := sample.take_scores(_SCORES_BYTES):
            self._ready.append(update)

    def send(self) -> None:
        now, changed = time.perf_counter(), self._changed
        self._changed = {}
        for sample in changed:
            if sample.finish or now >= sample.quiet_until:
                update = sample.take_update()
                self._ready += [update] if len(update.token_ids) <= _MOST_TOKENS else split_update(update)
                if not sample.spec.each_step:
                    sample.quiet_until = now + QUIET_S
            else:
                self._changed[sample] = None
        if self._ready:
            self._emit(self._ready)
            self._ready = []


def split_update(update: Update) -> list[Update]:
    """The update, or for a long forced run several that add up to it."""
    total = len(update.token_ids)
    if total <= _MOST_TOKENS:
        return [update]
    parts = []
    for start in range(0, total, _MOST_TOKENS):
        end = min(start + _MOST_TOKENS, total)
        part = replace(
            update,
            token_ids=update.token_ids[start:end],
            origins=update.origins[start:end],
            logprobs=update.logprobs and update.logprobs[start:end],
            confidence=update.confidence and update.confidence[start:end],
            prompt_logprobs=None if start else update.prompt_logprobs,
            finish=update.finish if end == total else None,
        )
        parts.append(part)
    return parts
