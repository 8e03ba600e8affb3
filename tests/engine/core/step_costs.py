"""Takes the machine's speed out of what the drafter decides."""

import pytest

from structgen.engine.core import stepper
from structgen.engine.core.drafts import drafter, step_cost
from structgen.engine.core.masks import builder, lanes
from structgen.engine.core.run.pass_clock import PassClock


def set_step_cost(patch: pytest.MonkeyPatch, fixed_s: float, token_s: float) -> None:
    """From the next step on. Writing a draft then takes no time, and nothing is late."""
    patch.setattr(step_cost.StepCost, "_fit", lambda cost: vars(cost).update(fixed_s=fixed_s, token_s=token_s))
    patch.setattr(step_cost, "_FIT_EVERY", 1)
    patch.setattr(drafter, "work_time", lambda: 0.0)
    patch.setattr(stepper, "_COMMIT_S", 60.0)
    patch.setattr(builder, "_FORKS_S", 60.0)
    patch.setattr(lanes, "_SLOW_S", 60.0)
    patch.setattr(PassClock, "time_left", lambda *_: 1.0)
