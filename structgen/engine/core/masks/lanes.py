"""Groups a step's masks into tasks for the mask threads. The masks of one task are late together.

Handing a task to a thread means handing over the GIL, which costs more than a usual mask. So there are three lanes:

- shared: one task, mostly native, for all samples in the midst of a string or number, whose masks are quick;
- quick: tasks of a few samples, for the others;
- slow: a task each, at low priority, for samples whose last task was slow.

A costly mask thus goes on delaying at most the few samples of a quick task, and none if it takes over `_SLOW_S`.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Literal

from structgen.engine.core.masks.guide import Guide

Lane = Literal["shared", "quick", "slow"]

_TASK_SIZE = 5
_SLOW_S = 0.025
_QUICK_TASK_S, _QUICK_MASK_S = 0.004, 0.00006  # What a task and each of its masks may take and still fit into a pass.
_MIN_MASKS_APART = 8


def lock_of(guide: Guide) -> Hashable:
    """Equal for a sample's guide and its forks, and for all that would only wait for each other on two threads."""
    key = guide.matcher.lock_key if guide.matcher else None
    return guide.sample if key is None else key


def make_tasks(guides: Iterable[Guide], shared_is_free: bool) -> Iterator[tuple[Lane, list[Guide]]]:
    groups: dict[Hashable, list[Guide]] = {}
    for guide in guides:
        if guide.is_slow:
            yield "slow", [guide]
        else:
            groups.setdefault(lock_of(guide), []).append(guide)
    quick: list[Guide] = []
    shared: list[Guide] = []
    for group in groups.values():
        if shared_is_free and all(map(_may_share, group)):
            shared += group
        elif quick and len(quick) + len(group) > _TASK_SIZE:
            yield "quick", quick
            quick = group
        else:
            quick += group
    if quick:
        yield "quick", quick
    if shared:
        yield "shared", shared


def note_time(lane: Lane, guides: list[Guide], seconds: float) -> None:
    """Keep the samples of a late task out of the shared lane for a while, the longer the later it was.

    Only the sample to blame is late again in that while, and so stays out.
    """
    is_late = seconds > _QUICK_TASK_S + _QUICK_MASK_S * len(guides)
    least = 1 if lane == "shared" else _MIN_MASKS_APART  # Nearly all in the shared task are blameless.
    masks_apart = max(least, int(seconds / _QUICK_TASK_S)) if is_late else 0
    for guide in guides:
        guide.is_slow = seconds > _SLOW_S and lane != "shared"
        guide.masks_apart = max(guide.masks_apart - 1, masks_apart)


def _may_share(guide: Guide) -> bool:
    return (
        guide.owed_token is not None
        and guide.in_field
        and guide.mask_repeated
        and not guide.masks_apart
        and guide.matcher is not None
        and guide.matcher.accepts_in_parallel
    )
