"""Pairs each sample's last hidden state with its mask, in the same step or, for a slow mask, a later one."""

import time
from collections.abc import KeysView

import torch
from torch import Tensor

from structgen.engine.core.drafts.check import DraftCheck
from structgen.engine.core.masks.builder import MaskBuilder
from structgen.engine.core.masks.table import NO_MASK, MaskTable
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.sample import CoreSample, Draw, Outcomes, Settled
from structgen.engine.core.sampling.sampler import DrawRow, Sampler
from structgen.engine.core.schedule.plan import Plan


class DrawQueue:
    """Holds the samples that have been through the model and not yet through the sampler.

    One whose mask is late sits the draw out and keeps its hidden state, so that the others need not wait.
    """

    def __init__(self, sampler: Sampler, builder: MaskBuilder, table: MaskTable, clock: PassClock) -> None:
        self._sampler = sampler
        self._builder = builder
        self._table = table
        self._clock = clock
        self.ready_at = 0.0  # When the last draw had all that it needed but the device.
        self._late: dict[CoreSample, Tensor] = {}  # [1, hidden]

    def request_masks(self, due: dict[CoreSample, int], check: DraftCheck) -> None:
        """Start on the masks for the next `draw`. `due` gives each sample's row of the step's hidden states."""
        # A late sample that was preempted meanwhile comes back by way of the model.
        self._late = {sample: kept for sample, kept in self._late.items() if sample.awaits_draw and sample not in due}
        # A late one's mask is under way, unless its draw was taken back.
        self._builder.request([*due, *self._late], check.forks)

    @property
    def late(self) -> KeysView[CoreSample]:
        """Those that the next `draw` takes up again. From `request_masks` on, none may end or be preempted."""
        return self._late.keys()

    def hold_undrawn(self, plan: Plan, hidden: Tensor) -> None:
        """Count as late each sample whose draft brought it no token, and which will not repeat its last one."""
        for sample, row in plan.rows_before_drafts.items():
            if sample.awaits_draw:
                self._late[sample] = hidden[row : row + 1].clone()

    def draw(self, hidden: Tensor | None, due: dict[CoreSample, int], check: DraftCheck) -> Outcomes:
        """What comes next for each sample whose mask is not late. The draws for drafts go to `check`."""
        first_late = 0 if hidden is None else len(hidden)
        indices = due | {sample: index for index, sample in enumerate(self._late, first_late)}
        rows = {sample: DrawRow.next_of(sample, index) for sample, index in indices.items()}
        if self._late:
            hidden = torch.cat([*([] if hidden is None else [hidden]), *self._late.values()])
        batches = [] if hidden is None else self._sampler.prepare(hidden, [*rows.values(), *check.rows], check.in_turns)

        ready = {row for row in rows.values() if row.mask_row == NO_MASK}
        outcomes: Outcomes = {}
        masks: dict[int, bytes] = {}
        all_built = self._builder.collect(self._clock, len(ready) + len(check.rows) - len(check.forks))
        for guide, built in all_built.items():
            if guide.num_ahead is not None:
                continue
            if not isinstance(built, bytes):
                if guide.sample.finish is None:  # Also if it was preempted, since its matcher is past this text.
                    outcomes[guide.sample] = built
            elif row := rows.get(guide.sample):
                masks[row.mask_row] = built
                ready.add(row)
        ready.update(check.take_masks(all_built))
        self._table.write(masks | check.masks)

        self.ready_at = time.perf_counter()
        draws = self._sampler.draw(batches, ready)
        check.take_draws(batches, draws)
        for row, draw in draws.items():
            if not isinstance(draw, Draw):
                outcomes[row.sample] = Settled((), draw)
            elif not row.sample.spec.finish_within_budget:
                outcomes[row.sample] = draw
            elif outcome := self._builder.guides[row.sample].vet(draw):
                outcomes[row.sample] = outcome

        self._late = {}
        if hidden is not None and not outcomes.keys() >= rows.keys():
            kept = hidden.clone()  # The next graph replay overwrites `hidden`.
            self._late = {sample: kept[at : at + 1] for sample, at in indices.items() if sample not in outcomes}
        return outcomes
