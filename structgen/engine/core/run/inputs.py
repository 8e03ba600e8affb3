"""Lays a plan out as the tensors of a forward pass."""

from array import array
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, cycle, pairwise

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.run.transfer import upload
from structgen.engine.core.schedule.plan import Plan
from structgen.engine.core.schedule.snapshots import own_row
from structgen.models.batch import ForwardBatch
from structgen_kernels.layouts import AttentionBatch, StateBatch

_PAGE_ENTRIES = 512
_SPARE_CELLS = 4  # Before the page table, keeping it aligned. Unused entries set the first.


@lru_cache(256)
def _offsets(num_tokens: int, num_sequences: int) -> list[int]:
    """Where each input starts in the packed buffer, at a multiple of 16 bytes, and where the last one ends."""
    sizes = [_PAGE_ENTRIES] * 2 + [num_tokens] * 4 + [num_sequences + 1] * 6
    return [0, *accumulate(-(-size // 4) * 4 for size in sizes)]


def _sender(host: Tensor, packed: Tensor) -> Callable[[int], object]:
    """What copies the first so many cells. Slicing would take as long as the copy, so the views are kept."""
    if packed is host:
        return lambda size: None
    copier = lru_cache(256)(lambda size: partial(packed[:size].copy_, host[:size], non_blocking=True))
    return lambda size: copier(size)()


class StepInputs:
    """One packed buffer at a fixed address, so that a step costs one copy and a CUDA graph can read it."""

    def __init__(
        self,
        *,
        max_tokens: int,
        num_slots: int,
        context_length: int,
        page_size: int,
        adapter_names: tuple[str, ...],
        has_states: bool,
        device: torch.device,
    ) -> None:
        size = _offsets(max_tokens, num_slots)[-1]
        on_gpu = device.type == "cuda"
        # A GPU has two on the host, since a step may be written while the copy of the last is still queued.
        hosts = [torch.zeros(size, dtype=torch.int32, pin_memory=on_gpu) for _ in range(1 + on_gpu)]
        self._packed = hosts[0].to(device)
        self._hosts = cycle([(host.numpy().data, _sender(host, self._packed)) for host in hosts])
        num_cells = _SPARE_CELLS + num_slots * -(-context_length // page_size)
        self._cells = torch.zeros(num_cells, dtype=torch.int32, device=device)
        self._page_table = self._cells[_SPARE_CELLS:].view(num_slots, -1)
        self._page_size = page_size
        self._has_states = has_states
        self._adapter_index = {name: index for index, name in enumerate(adapter_names)}

    def batch(self, num_tokens: int, num_sequences: int) -> ForwardBatch:
        """Views of what `write` leaves for this shape."""
        _, _, input_ids, positions, kv_rows, adapters, query_start, seq_lens, slots, *state_rows = (
            self._packed[start:end] for start, end in pairwise(_offsets(num_tokens, num_sequences))
        )
        attention = AttentionBatch(
            query_start[: num_sequences + 1], seq_lens[:num_sequences], slots[:num_sequences], self._page_table
        )
        sources, targets, kept = (rows[:num_sequences] for rows in state_rows)
        return ForwardBatch(
            input_ids[:num_tokens],
            positions[:num_tokens],
            kv_rows[:num_tokens],
            attention,
            adapters[:num_tokens] if self._adapter_index else None,
            states=StateBatch(attention.query_start, sources, targets, kept) if self._has_states else None,
        )

    def write(self, plan: Plan, num_tokens: int, num_sequences: int) -> None:
        """Send a plan to the device, padded to this shape. The device must be done with all but the last one."""
        page_size = self._page_size
        input_ids: list[int] = []
        positions: list[int] = []
        kv_rows: list[int] = []
        for sample, start, end in plan.chunks:
            pages, offset = sample.pages, sample.position_offset + sample.rope_shift
            if end - start == 1:  # The common case, on the path that the device waits for.
                input_ids.append(sample.tokens[start])
                positions.append(start + offset)
                kv_rows.append(pages[start // page_size] * page_size + start % page_size)
            else:
                input_ids += sample.tokens[start:end]
                if end > len(sample.tokens):
                    input_ids += plan.drafts[sample].tokens
                positions += range(start + offset, end + offset)
                for first in range(start - start % page_size, end, page_size):
                    shift = pages[first // page_size] * page_size - first
                    last = first + page_size
                    kv_rows += range((first if first > start else start) + shift, (last if last < end else end) + shift)
        query_start = plan.first_rows + [len(input_ids)] * (num_sequences - len(plan.chunks))
        seq_lens = [end for _, _, end in plan.chunks]
        slots = [sample.slot for sample, _, _ in plan.chunks]
        adapters = self._adapters(plan, num_tokens)
        sections = [*self._page_entries(plan), input_ids, positions, kv_rows, adapters, query_start, seq_lens, slots]
        if self._has_states:
            sections += _state_rows(plan)

        (*starts, size), (cells, send) = _offsets(num_tokens, num_sequences), next(self._hosts)
        # Padding is token 0 at position 0, stored in the scratch page. numpy's own fill would give up the GIL.
        cells.cast("B")[: 4 * size] = bytes(4 * size)
        for offset, values in zip(starts, sections, strict=False):
            if values:
                cells[offset : offset + len(values)] = array("i", values)
        send(size)

    def update_page_table(self) -> None:
        """Set the entries that `write` sent. A graph captures this, which saves each step a launch."""
        self._cells.index_put_((self._packed[:_PAGE_ENTRIES],), self._packed[_PAGE_ENTRIES : 2 * _PAGE_ENTRIES])

    def _adapters(self, plan: Plan, num_tokens: int) -> list[int]:
        if not self._adapter_index:
            return []
        indices: list[int] = []
        for sample, start, end in plan.chunks:
            adapter = sample.spec.adapter
            indices += [-1 if adapter is None else self._adapter_index[adapter]] * (end - start)
        return indices + [-1] * (num_tokens - len(indices))

    def _page_entries(self, plan: Plan) -> tuple[list[int], list[int]]:
        """The cells of the page table that the plan sets, and their pages. Those past the buffer's room are set now."""
        width = self._page_table.shape[1]
        cells: list[int] = []
        pages: list[int] = []
        for slot, column, new_pages in plan.new_pages:
            first = _SPARE_CELLS + slot * width + column
            cells += range(first, first + len(new_pages))
            pages += new_pages
        if len(cells) > _PAGE_ENTRIES:
            rest = upload([cells[_PAGE_ENTRIES:], pages[_PAGE_ENTRIES:]], np.int32, self._cells.device)
            self._cells.index_put_((rest[0],), rest[1])
        return cells[:_PAGE_ENTRIES], pages[:_PAGE_ENTRIES]


def _state_rows(plan: Plan) -> list[list[int]]:
    """Each chunk's source and target, and how many of its tokens are not a draft's."""
    moves = [plan.state_moves.get(sample) or (own_row(sample.slot),) * 2 for sample, _, _ in plan.chunks]
    kept = [min(end, len(sample.tokens)) - start for sample, start, end in plan.chunks]
    return [[source for source, _ in moves], [target for _, target in moves], kept]
