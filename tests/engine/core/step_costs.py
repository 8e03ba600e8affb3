"""Takes the machine's speed out of what the drafter decides."""

import pytest

from structgen.engine.core import stepper
from structgen.engine.core.drafts import drafter, step_cost
from structgen.engine.core.masks import builder, lanes
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.schedule.shifts import Shifts


def set_step_cost(patch: pytest.MonkeyPatch, fixed_s: float, token_s: float) -> None:
    """From the next step on. Writing a draft then takes no time, and nothing is late."""
    patch.setattr(step_cost.StepCost, "_fit", lambda cost: vars(cost).update(fixed_s=fixed_s, token_s=token_s))
    patch.setattr(step_cost, "_FIT_EVERY", 1)
    patch.setattr(drafter, "work_time", lambda: 0.0)
    patch.setattr(stepper, "_COMMIT_S", 60.0)
    patch.setattr(builder, "_FORKS_S", 60.0)
    patch.setattr(lanes, "_SLOW_S", 60.0)
    patch.setattr(PassClock, "time_left", lambda *_: 1.0)


def set_shifts(patch: pytest.MonkeyPatch) -> list[bool]:
    """Shifts pay in most steps, as on a busy GPU. The list tells of each step whether the next was launched first."""

    def finish_step(self, following=None):
        overlapped.append(following is not None)
        plain_finish(self, following)

    overlapped, plain_finish = [], stepper.Stepper.finish_step
    patch.setattr(Shifts, "note", lambda shifts, *_: setattr(shifts, "pay", len(overlapped) % 11 < 9))
    patch.setattr(stepper.Stepper, "finish_step", finish_step)
    return overlapped
