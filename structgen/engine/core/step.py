"""One step on its way from the plan to the commit."""

import time
from collections.abc import Callable

from torch import Tensor

from structgen.engine.core.drafts.check import DraftCheck
from structgen.engine.core.drafts.drafter import Drafted
from structgen.engine.core.sample import Outcomes, Settled


class Step:
    """Once it is launched, the samples that are `waiting` for it belong to it until it is committed."""

    check: DraftCheck  # The stepper makes it during the pass.

    def __init__(
        self, drafted: Drafted, forward: Callable[[], Tensor] | None, is_shift: bool, planning_s: float
    ) -> None:
        self.drafted = drafted
        self.plan = drafted.plan
        self.is_shift = is_shift
        self.planning_s = planning_s  # Of the loop's own work.
        self.preparing_s = 0.0  # What the loop spent on its draw, or waiting for masks, before the draw began.
        self.hidden: Tensor | None = None  # It has none if it only draws for samples whose masks were late.
        self.launched_at = 0.0
        self.aborted: list[str] = []  # The ids of samples that are to end after the commit.
        self._forward = forward

    def launch(self) -> None:
        self.launched_at = time.perf_counter()
        self.hidden = self._forward() if self._forward else None
        last_rows = self.plan.last_rows()
        self.waiting = {*last_rows, *self.plan.drafts}
        self.due = {sample: row for sample, row in last_rows.items() if not sample.finish}
        # An output that was whole from the start, being all forced or of no tokens, only waited for its prompt.
        self.whole: Outcomes = {sample: Settled() for sample in last_rows if sample.finish}
