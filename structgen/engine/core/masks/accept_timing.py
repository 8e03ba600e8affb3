"""Decides whether a GPU should stand idle while a matcher takes a drawn token."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

_MEMORY = 1 - 1 / 64  # What each accept leaves of the earlier ones' weight.
_TRIAL_EVERY = 8  # Some accepts stay on the loop whatever they cost, which keeps the estimates fresh.


@dataclass(slots=True)
class _Record:
    seconds: float = 0.0
    steps_saved: float = 1.0
    num_deferred: int = 0


class AcceptTiming:
    """An accept between two passes holds up every row, and saves its own row a step if it finds forced text or the end.

    So it pays while the batch is small, the matcher quick or forced text frequent. With many requests whose schemas
    are new, it is better done beside the next pass. Both sides are measured, for each kind of matcher.
    """

    def __init__(self, can_overlap: bool) -> None:
        self._can_overlap = can_overlap
        self._records: defaultdict[Hashable, _Record] = defaultdict(_Record)
        self._seconds_per_row = 0.0

    def note_step(self, seconds: float, num_rows: int) -> None:
        self._seconds_per_row = seconds / max(num_rows, 1)

    def note_accept(self, kind: Hashable, seconds: float, saved_step: bool) -> None:
        record = self._records[kind]
        record.seconds = _MEMORY * record.seconds + seconds
        record.steps_saved = _MEMORY * record.steps_saved + saved_step

    def defers(self, kind: Hashable) -> bool:
        """Whether the next accept by a matcher of this kind should wait for the next pass."""
        record = self._records[kind]
        if not self._can_overlap or record.seconds <= record.steps_saved * self._seconds_per_row:
            return False
        record.num_deferred += 1
        return record.num_deferred % _TRIAL_EVERY != 0
