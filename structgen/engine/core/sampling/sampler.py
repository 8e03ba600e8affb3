"""Turns the hidden states of a step into drawn tokens."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.masks.table import NO_MASK, MaskTable
from structgen.engine.core.run.transfer import upload
from structgen.engine.core.sample import CoreSample, Draw
from structgen.engine.core.sampling.logprobs import read_confidence, read_logprobs
from structgen.engine.core.sampling.processors import LogitProcessors
from structgen.engine.core.sampling.state import SamplerState
from structgen.engine.core.schedule.plan import Plan
from structgen.engine.ipc.messages import Finish
from structgen.models.paged import PagedModel
from structgen_kernels import adjust_logits, apply_token_bitmask, layouts, sample_tokens

_FEW_TOKENS = 256  # Up to here, gathering the head's rows beats multiplying by all of them.
_PROMPT_ROWS = 256  # Prompt logprobs are read in blocks, to bound the memory of their logits.
_is_detailed, _truncates = attrgetter("sample.is_detailed"), attrgetter("sample.truncates")
_NOTHING_TO_DRAW = Finish("error", "no token can be drawn: every allowed logit is -inf, or one is NaN", 500)


@dataclass(slots=True, eq=False)
class DrawRow:
    """One draw to make. Its noise depends only on the sample's seed and on `position`."""

    sample: CoreSample
    index: int  # Among the hidden states.
    position: int  # In the output.
    mask_row: int

    @classmethod
    def next_of(cls, sample: CoreSample, index: int) -> "DrawRow":
        """The draw of a sample's next token, whose mask has the row of its slot."""
        mask_row = sample.slot if sample.needs_mask else NO_MASK
        return cls(sample, index, len(sample.tokens) - sample.num_prompt, mask_row)


Draws = dict[DrawRow, Draw | Finish]  # The token, or why there is none.


@dataclass(frozen=True)
class DrawBatch:
    """Rows that are drawn alike, with their tensors."""

    rows: list[DrawRow]
    hidden: Tensor
    logits: Tensor | None
    slots: Tensor
    mask_rows: Tensor
    positions: Tensor

    def only(self, wanted: set[DrawRow]) -> "DrawBatch":
        if wanted.issuperset(self.rows):
            return self
        indices = [index for index, row in enumerate(self.rows) if row in wanted]
        kept = upload(indices, np.int64, self.slots.device)
        logits = None if self.logits is None else self.logits[kept]
        arguments = (tensor[kept] for tensor in (self.slots, self.mask_rows, self.positions))
        return DrawBatch([self.rows[index] for index in indices], self.hidden[kept], logits, *arguments)


class Sampler:
    """Applies masks, penalties, bias and processors, and draws."""

    def __init__(
        self, model: PagedModel, masks: MaskTable, processors: LogitProcessors, vocab_size: int, deterministic: bool
    ) -> None:
        self.state = SamplerState(masks.num_slots, masks.rows, vocab_size)
        self._model = model
        self._masks = masks
        self._processors = processors
        self._vocab_size = vocab_size
        # The gathered columns depend on the batch, so their product could round differently.
        self._gathers_columns = not deterministic

    def prepare(self, hidden: Tensor, rows: list[DrawRow], in_turns: bool = False) -> list[DrawBatch]:
        """Start all that drawing these rows needs, short of the masks. `in_turns` announces `draw_late`."""
        if not rows:
            return []
        self.state.count_new_tokens([row.sample for row in rows])
        rows = sorted(rows, key=_is_detailed)
        indices = [row.index for row in rows]
        if indices == list(range(len(rows))):
            hidden = hidden[: len(rows)]
        else:
            hidden = hidden.index_select(0, upload(indices, np.int64, hidden.device))
        # A CPU has no idle time to fill, and once it knows the masks it may need only a few columns.
        logits = None if self._model.device.type == "cpu" and not in_turns else self._logits(hidden)
        num_plain = bisect_left(rows, True, key=_is_detailed)
        parts = (part for part in (slice(num_plain), slice(num_plain, None)) if rows[part])
        return [_batch(rows[part], hidden[part], None if logits is None else logits[part]) for part in parts]

    def draw(self, batches: list[DrawBatch], ready: set[DrawRow]) -> Draws:
        """Draw the `ready` rows, whose masks are in the table."""
        draws: Draws = {}
        for batch in batches:
            if ready.isdisjoint(batch.rows):
                continue
            if _is_detailed(batch.rows[0]):
                draws |= self._draw_detailed(batch.only(ready))
            elif batch.logits is None:
                draws |= self._draw_on_demand(batch.only(ready))
            elif ready.issuperset(batch.rows):
                draws |= self._draw(batch.logits, batch)
            else:  # Drawing a few rows in vain is cheaper than leaving them out.
                draws |= {row: draw for row, draw in self._draw(batch.logits, batch).items() if row in ready}
        return draws

    def draw_late(self, batches: list[DrawBatch], rows: set[DrawRow]) -> Draws:
        """Draw rows whose samples have got further tokens since `prepare`."""
        self.state.count_new_tokens([row.sample for row in rows])
        return self.draw([batch.only(rows) for batch in batches if not rows.isdisjoint(batch.rows)], rows)

    def score_prompts(self, plan: Plan, hidden: Tensor) -> set[CoreSample]:
        """Record the prompt logprobs that a step's hidden states hold. Gives the samples that wanted some."""
        scored = set()
        for (sample, start, end), row in zip(plan.chunks, plan.first_rows, strict=False):
            while sample.prompt_logprobs and (first := sample.next_scored) is not None and first < end:
                assert sample.spec.logprobs is not None
                last = min(first + _PROMPT_ROWS, end, sample.num_prompt - 1)
                logits = self._logits(hidden[row + first - start : row + last - start]).float()
                options = [sample.spec.logprobs] * (last - first)
                sample.prompt_logprobs += read_logprobs(logits, sample.tokens[first + 1 : last + 1], options)
                scored.add(sample)
        return scored

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)[:, : self._vocab_size]  # Columns past the tokenizer's end spell nothing.

    def _has_few_choices(self, row: DrawRow) -> bool:
        return row.mask_row != NO_MASK and 0 < self._masks.count_allowed(row.mask_row) <= _FEW_TOKENS

    def _draw_on_demand(self, batch: DrawBatch) -> Draws:
        """Compute logits only for the allowed tokens of those rows that allow few."""
        few = set(filter(self._has_few_choices, batch.rows)) if self._gathers_columns else set()
        draws: Draws = {}
        if few:
            narrow = batch.only(few)
            token_ids = torch.from_numpy(self._masks.allowed_by_any([row.mask_row for row in few]))
            draws |= self._draw(self._model.logits(narrow.hidden, token_ids), narrow, token_ids=token_ids)
        if len(few) < len(batch.rows):
            wide = batch.only(set(batch.rows) - few)
            draws |= self._draw(self._logits(wide.hidden), wide)
        return draws

    def _draw_detailed(self, batch: DrawBatch) -> Draws:
        tables, rows = self.state.tables, batch.rows
        logits = self._logits(batch.hidden) if batch.logits is None else batch.logits
        adjusted = adjust_logits(logits, tables, batch.slots, batch.mask_rows)
        failures: Draws = {}
        if any(row.sample.sampling.processor for row in rows):
            pairs = zip(rows, adjusted, strict=True)
            failures = {row: finish for row, values in pairs if (finish := self._processors.apply(row.sample, values))}
            apply_token_bitmask(adjusted, tables.masks, batch.mask_rows)  # A processor cannot unmask.
        draws = self._draw(adjusted, batch, adjusted=True) | failures

        drawn = {index: draw for index, draw in enumerate(draws.values()) if isinstance(draw, Draw)}
        if options := {index: wanted for index in drawn if (wanted := rows[index].sample.spec.logprobs)}:
            scaled = adjusted[list(options)]
            scaled -= scaled.amax(-1, keepdim=True)  # A huge bias over a small temperature would overflow.
            scaled /= tables.params[batch.slots[list(options)], layouts.TEMPERATURE, None]
            entries = read_logprobs(scaled, [drawn[index].token for index in options], list(options.values()))
            for index, entry in zip(options, entries, strict=True):
                draws[rows[index]] = drawn[index] = drawn[index]._replace(logprobs=entry)
        if asking := [index for index in drawn if rows[index].sample.spec.confidence]:
            tokens = [drawn[index].token for index in asking]
            found = read_confidence(logits[asking], tokens, tables.masks, batch.mask_rows[asking])
            for index, confidence in zip(asking, found, strict=True):
                draws[rows[index]] = drawn[index]._replace(confidence=confidence)
        return draws

    def _draw(
        self, logits: Tensor, batch: DrawBatch, *, adjusted: bool = False, token_ids: Tensor | None = None
    ) -> Draws:
        tokens = sample_tokens(
            logits,
            self.state.tables,
            batch.slots,
            batch.mask_rows,
            batch.positions,
            truncate=any(map(_truncates, batch.rows)),
            adjusted=adjusted,
            token_ids=token_ids,
        ).tolist()
        return dict(zip(batch.rows, map(_bare_draw, tokens), strict=True))


@cache
def _bare_draw(token: int) -> Draw | Finish:
    """One object for each token, since the device waits while a step's draws are made."""
    return Draw(token) if token >= 0 else _NOTHING_TO_DRAW


def _batch(rows: list[DrawRow], hidden: Tensor, logits: Tensor | None) -> DrawBatch:
    arguments = [[row.sample.slot for row in rows], [row.mask_row for row in rows], [row.position for row in rows]]
    return DrawBatch(rows, hidden, logits, *upload(arguments, np.int32, hidden.device))
