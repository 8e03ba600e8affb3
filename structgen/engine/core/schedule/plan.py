"""The tokens that one step puts through the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.schedule.snapshots import Move

Chunk = tuple[CoreSample, int, int]  # The start and end of the sample's tokens that a step computes.
NewPages = tuple[int, int, list[int]]  # A slot, the first column of its page table row to set, and the pages.


@dataclass(frozen=True)
class Plan:
    """One step, as a flat batch. A chunk is part of a prompt, or a drawn token with the forced text after it.

    The chunk of a sample with a draft goes on past that sample's last token.
    """

    chunks: Sequence[Chunk] = ()
    admitted: Sequence[CoreSample] = ()  # New to their slots.
    new_pages: Sequence[NewPages] = ()
    drafts: Mapping[CoreSample, Draft] = field(default_factory=dict)
    state_moves: Mapping[CoreSample, Move] = field(default_factory=dict)  # All other states stay in their slots' rows.

    @cached_property
    def first_rows(self) -> list[int]:
        """Where each chunk starts among the step's tokens, and then their number."""
        return [0, *accumulate([end - start for _, start, end in self.chunks])]

    def last_rows(self) -> dict[CoreSample, int]:
        """The last row of each sample that has no token left to compute, and no draft."""
        ends = zip(self.chunks, self.first_rows[1:], strict=True)
        return {sample: row - 1 for (sample, _, end), row in ends if end == len(sample.tokens)}

    @cached_property
    def rows_before_drafts(self) -> dict[CoreSample, int]:
        """For each sample with a draft, the row of its own last token."""
        ends = zip(self.chunks if self.drafts else (), self.first_rows[1:], strict=False)
        return {
            sample: row - 1 - len(draft.tokens) for (sample, _, _), row in ends if (draft := self.drafts.get(sample))
        }

    def checked_rows(self) -> dict[CoreSample, list[int]]:
        """For each sample with a draft, the row before each of its checkpoints."""
        before = self.rows_before_drafts
        return {sample: [row + offset for offset in self.drafts[sample].offsets] for sample, row in before.items()}
