"""Hands out the draws at a step's checkpoints, for as long as each output goes the way of its draft."""

import time
from collections.abc import Mapping

from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.masks.table import NO_MASK
from structgen.engine.core.sample import CoreSample, Draw, Settled
from structgen.engine.core.sampling.sampler import DrawBatch, DrawRow, Draws, Sampler
from structgen.engine.core.schedule.scheduler import Plan


class DraftCheck:
    """Each turn is committed as a plain step is, by the sample's own matcher. So a draft can only save passes.

    A draw is used only if the sample's tokens are exactly those that went through the model before its row.
    """

    def __init__(self, plan: Plan, guides: Mapping[CoreSample, Guide], sampler: Sampler, first_mask_row: int) -> None:
        self.masks: dict[int, bytes] = {}  # By row of the mask table.
        self._drafts: Mapping[CoreSample, Draft] = plan.drafts
        self._guides = guides
        self._sampler = sampler
        self._batches: list[DrawBatch] = []
        self._draws: Draws = {}
        self._open: dict[CoreSample, list[DrawRow]] = {}  # The rows still to come, last first.
        mask_rows: dict[int, int] = {}
        for sample, indices in plan.checked_rows().items():
            draft, rows = plan.drafts[sample], []
            for (offset, mask), index in zip(draft.checkpoints, indices, strict=True):
                mask_row = NO_MASK
                if mask is not None:
                    mask_row = mask_rows.setdefault(id(mask), first_mask_row + len(mask_rows))
                    self.masks[mask_row] = mask
                rows.append(DrawRow(sample, index, draft.start + offset - sample.num_prompt, mask_row))
            self._open[sample] = rows[::-1]
        self.rows = [row for rows in self._open.values() for row in reversed(rows)]

    def take(self, batches: list[DrawBatch], draws: Draws) -> None:
        """The step's batches, and what was drawn from them. The draws at checkpoints are taken out of `draws`."""
        self._batches, self._draws = batches, {row: draws.pop(row) for row in self.rows if row in draws}

    def next_turn(self, deadline: float) -> dict[CoreSample, Draw | Settled]:
        """What comes next for each sample that is still on its draft. Commit it before asking again.

        After the deadline only those go on that have got no token yet.
        """
        is_late = time.perf_counter() > deadline
        outcomes: dict[CoreSample, Draw | Settled] = {}
        due: list[DrawRow] = []
        for sample, rows in list(self._open.items()):
            draft = self._drafts[sample]
            written = sample.tokens[draft.start :]
            if sample.finish or not rows or (written and is_late) or written != draft.tokens[: len(written)]:
                del self._open[sample]
            elif (guide := self._guides[sample]).owed_token is not None:
                outcomes[sample] = guide.catch_up()
            elif rows[-1].position == sample.num_output:
                due.append(rows.pop())
            else:
                del self._open[sample]
        if undrawn := {row for row in due if row not in self._draws}:
            self._draws |= self._sampler.draw_late(self._batches, undrawn)
        for row in due:
            outcomes[row.sample] = self._outcome(row)
        return outcomes

    def _outcome(self, row: DrawRow) -> Draw | Settled:
        sample, draw = row.sample, self._draws[row]
        draft, guide = self._drafts[sample], self._guides[sample]
        sample.num_computed = len(sample.tokens)
        if not isinstance(draw, Draw):
            return Settled((), draw)
        if row.mask_row != NO_MASK:
            guide.note_mask(self.masks[row.mask_row])
        if self._open[sample] and draw.token == draft.tokens[len(sample.tokens) - draft.start]:
            draw = Draw(draw.token, draw.logprobs, draw.confidence, was_guessed=True)
        if (outcome := guide.vet(draw)) is None:  # A plain step will repeat the draw.
            del self._open[sample]
            return Settled()
        return outcome
