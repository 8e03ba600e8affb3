"""Pairs each sequence's last hidden state with its mask, in the same step or, for a slow mask, a later one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.mask_builder import MaskBuilder, needs_mask
from structgen.engine.core.mask_table import MaskTable
from structgen.engine.core.sequence import Sequence
from structgen.engine.core.transfer import upload
from structgen.engine.messages import Finish


class DrawQueue:
    """Holds the sequences that have been through the model and not yet through the sampler."""

    def __init__(self, builder: MaskBuilder, table: MaskTable, device_is_busy: Callable[[], bool]) -> None:
        self._builder = builder
        self._table = table
        self._device_is_busy = device_is_busy
        self._late: dict[Sequence, Tensor] = {}  # [1, hidden]

    def take(self, hidden: Tensor | None, row_of: dict[Sequence, int]) -> tuple[Tensor | None, dict[Sequence, int]]:
        """Of this step's sequences and the late ones, those that can draw now, and their rows of hidden states.

        Their masks are in the table, unless that failed, which leaves them with a finish.
        """
        # A sequence that was preempted meanwhile comes back by way of the model.
        late = {seq: row for seq, row in self._late.items() if seq.awaits_draw and seq not in row_of}
        ready = {sequence: row for sequence, row in row_of.items() if not needs_mask(sequence)}
        built = self._builder.collect(self._device_is_busy, others_can_draw=bool(ready))
        ready.update({sequence: row for sequence, row in row_of.items() if sequence in built})
        overdue = {sequence: late.pop(sequence) for sequence in built if sequence in late}
        if hidden is not None and len(ready) < len(row_of):
            missed = [sequence for sequence in row_of if sequence not in ready]
            rows = upload([row_of[sequence] for sequence in missed], np.int64, hidden.device)
            late.update(zip(missed, hidden.index_select(0, rows).split(1), strict=True))
        self._late = late

        if overdue:
            first = 0 if hidden is None else len(hidden)
            hidden = torch.cat([*([] if hidden is None else [hidden]), *overdue.values()])
            ready.update({sequence: first + index for index, sequence in enumerate(overdue)})
        masks = {}
        for sequence, mask in built.items():
            if sequence not in ready:
                continue
            if isinstance(mask, Finish):
                sequence.finish = mask
            else:
                masks[sequence.slot] = mask
        self._table.write(masks)
        return hidden, ready
