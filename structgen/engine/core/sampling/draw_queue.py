"""Pairs each sample's last hidden state with its mask, in the same step or, for a slow mask, a later one."""

import torch
from torch import Tensor

from structgen.engine.core.decoding import within_budget
from structgen.engine.core.masks.builder import MaskBuilder, needs_mask
from structgen.engine.core.masks.table import MaskTable
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.sampling.sampler import Draws, Sampler
from structgen.engine.ipc.messages import Finish


class DrawQueue:
    """Holds the samples that have been through the model and not yet through the sampler."""

    def __init__(self, sampler: Sampler, builder: MaskBuilder, table: MaskTable, clock: PassClock) -> None:
        self._sampler = sampler
        self._builder = builder
        self._table = table
        self._clock = clock
        self._late: dict[CoreSample, Tensor] = {}  # [1, hidden]

    def request_masks(self, row_of: dict[CoreSample, int]) -> None:
        """Start on the masks for the next `draw`."""
        # A sample that was preempted meanwhile comes back by way of the model.
        self._late = {sample: row for sample, row in self._late.items() if sample.awaits_draw and sample not in row_of}
        self._builder.request([*row_of, *self._late])  # A late one's mask is under way, unless its draw was taken back.

    def draw(self, hidden: Tensor | None, row_of: dict[CoreSample, int]) -> dict[CoreSample, int | list[int] | Finish]:
        """The next token, forced tokens or ending of each of these samples, and earlier ones, that is not late."""
        late = self._late
        candidates = row_of | {sample: row for row, sample in enumerate(late, 0 if hidden is None else len(hidden))}
        if late:
            hidden = torch.cat([*([] if hidden is None else [hidden]), *late.values()])
        prepared = [] if hidden is None else self._sampler.prepare(hidden, candidates)

        ready = {sample for sample in row_of if not needs_mask(sample)}
        built = self._builder.collect(self._clock, len(ready))
        # A matcher is past the forced tokens that it gave, so they count even for a sample that was preempted.
        settled = {
            sample: result
            for sample, result in built.items()
            if not isinstance(result, bytes) and sample.finish is None
        }
        masks = {
            sample: result for sample, result in built.items() if sample in candidates and isinstance(result, bytes)
        }
        self._table.write({sample.slot: mask for sample, mask in masks.items()})
        ready.update(masks)

        draws = self._sampler.draw(prepared, ready)
        _take_back_over_budget(draws)

        self._late = {}
        if hidden is not None and (missed := candidates.keys() - draws.keys() - settled.keys()):
            kept = hidden.clone()  # The next graph replay overwrites `hidden`.
            self._late = {sample: kept[row : row + 1] for sample, row in candidates.items() if sample in missed}
        return {**settled, **draws}


def _take_back_over_budget(draws: Draws) -> None:
    """Remove the draws that `finish_within_budget` wants repeated under another mask."""
    for sample in [sample for sample in draws if sample.budget]:
        if (draw := within_budget(sample, draws.pop(sample))) is not None:
            draws[sample] = draw
