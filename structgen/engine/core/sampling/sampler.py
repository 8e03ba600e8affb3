"""Turns the hidden states of a step into one drawn token for each sample."""

from bisect import bisect_left
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.masks.builder import needs_mask
from structgen.engine.core.masks.table import NO_MASK, MaskTable
from structgen.engine.core.run.transfer import upload
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.sampling.logprobs import read_confidence, read_logprobs
from structgen.engine.core.sampling.processors import LogitProcessors
from structgen.engine.core.sampling.state import SamplerState, truncates
from structgen.engine.ipc.messages import Finish
from structgen.models.paged import PagedModel
from structgen_kernels import adjust_logits, apply_token_bitmask, layouts, sample_tokens

_FEW_TOKENS = 256  # Up to here, gathering the head's rows beats multiplying by all of them.
_PROMPT_ROWS = 256  # Prompt logprobs are read in blocks, to bound the memory of their logits.
_NOTHING_TO_DRAW = Finish("error", "no token can be drawn: every allowed logit is -inf, or one is NaN", 500)

Draws = dict[CoreSample, int | Finish]  # The next token, or why there is none.


@dataclass(frozen=True)
class Rows:
    """Sequences that are sampled alike, with a row of each tensor for each."""

    samples: list[CoreSample]
    detailed: bool  # Whether they need a processor, logprobs or confidence.
    hidden: Tensor
    logits: Tensor | None
    slots: Tensor
    mask_rows: Tensor
    positions: Tensor

    def only(self, wanted: Container[CoreSample]) -> "Rows":
        indices = [index for index, sample in enumerate(self.samples) if sample in wanted]
        if len(indices) == len(self.samples):
            return self
        rows = upload(indices, np.int64, self.slots.device)
        logits = None if self.logits is None else self.logits[rows]
        arguments = (tensor[rows] for tensor in (self.slots, self.mask_rows, self.positions))
        return Rows([self.samples[index] for index in indices], self.detailed, self.hidden[rows], logits, *arguments)


class Sampler:
    """Applies masks, penalties, bias and processors, draws, and records what a sample asked to know of the draw."""

    def __init__(
        self, model: PagedModel, masks: MaskTable, processors: LogitProcessors, vocab_size: int, deterministic: bool
    ) -> None:
        self.state = SamplerState(masks.rows, vocab_size)
        self._model = model
        self._masks = masks
        self._processors = processors
        self._vocab_size = vocab_size
        # The gathered columns depend on the batch, so their product could round differently.
        self._gathers_columns = not deterministic

    def prepare(self, hidden: Tensor, row_of: dict[CoreSample, int]) -> list[Rows]:
        """Start all that drawing from these rows of `hidden` needs, short of the masks."""
        if not row_of:
            return []
        self.state.count_new_tokens(list(row_of))
        ordered = sorted(row_of, key=_is_detailed)
        rows = [row_of[sample] for sample in ordered]
        if rows == list(range(len(rows))):
            hidden = hidden[: len(rows)]
        else:
            hidden = hidden.index_select(0, upload(rows, np.int64, hidden.device))
        # A CPU has no idle time to fill, and once it knows the masks it may need only a few columns.
        logits = None if self._model.device.type == "cpu" else self._logits(hidden)
        num_plain = bisect_left(ordered, True, key=_is_detailed)
        parts = (part for part in (slice(num_plain), slice(num_plain, None)) if ordered[part])
        return [self._rows(ordered[part], hidden[part], None if logits is None else logits[part]) for part in parts]

    def draw(self, prepared: list[Rows], ready: set[CoreSample]) -> Draws:
        """Draw for the `ready` samples, whose masks are in the table."""
        draws: Draws = {}
        for rows in prepared:
            if ready.isdisjoint(rows.samples):
                continue
            if rows.detailed:
                draws |= self._draw_detailed(rows.only(ready))
            elif rows.logits is None:
                draws |= self._draw_on_demand(rows.only(ready))
            else:  # Drawing for a few rows in vain is cheaper than leaving them out.
                draws |= {sample: draw for sample, draw in self._sample(rows.logits, rows).items() if sample in ready}
        return draws

    def score_prompt(self, sample: CoreSample, hidden: Tensor, start: int) -> None:
        """Record the prompt logprobs that a chunk's `hidden`, beginning at position `start`, holds."""
        options, entries = sample.spec.logprobs, sample.prompt_logprobs
        assert options is not None and entries is not None
        end = min(start + len(hidden), sample.num_prompt - 1)
        while (first := sample.next_scored) is not None and first < end:
            last = min(first + _PROMPT_ROWS, end)
            logits = self._logits(hidden[first - start : last - start]).float()
            entries += read_logprobs(logits, sample.tokens[first + 1 : last + 1], [options] * (last - first))

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)[:, : self._vocab_size]  # Columns past the tokenizer's end spell nothing.

    def _has_few_choices(self, sample: CoreSample) -> bool:
        return sample.matcher is not None and 0 < self._masks.count_allowed(sample.slot) <= _FEW_TOKENS

    def _draw_on_demand(self, rows: Rows) -> Draws:
        """Compute logits only for the allowed tokens of those rows that allow few."""
        few = set(filter(self._has_few_choices, rows.samples)) if self._gathers_columns else set()
        draws: Draws = {}
        if few:
            narrow = rows.only(few)
            token_ids = torch.from_numpy(self._masks.allowed_by_any([sample.slot for sample in few]))
            draws |= self._sample(self._model.logits(narrow.hidden, token_ids), narrow, token_ids=token_ids)
        if len(few) < len(rows.samples):
            wide = rows.only(set(rows.samples) - few)
            draws |= self._sample(self._logits(wide.hidden), wide)
        return draws

    def _draw_detailed(self, rows: Rows) -> Draws:
        tables = self.state.tables
        logits = self._logits(rows.hidden) if rows.logits is None else rows.logits
        adjusted = adjust_logits(logits, tables, rows.slots, rows.mask_rows)
        failures: Draws = {}
        if any(sample.sampling.processor for sample in rows.samples):
            pairs = zip(rows.samples, adjusted, strict=True)
            failures = {sample: finish for sample, row in pairs if (finish := self._processors.apply(sample, row))}
            apply_token_bitmask(adjusted, tables.masks, rows.mask_rows)  # A processor cannot unmask.
        draws = self._sample(adjusted, rows, adjusted=True) | failures

        drawn = [
            (index, sample, token) for index, (sample, token) in enumerate(draws.items()) if isinstance(token, int)
        ]
        if wanted := [
            (index, sample, token, sample.spec.logprobs) for index, sample, token in drawn if sample.spec.logprobs
        ]:
            indices, samples, tokens, options = map(list, zip(*wanted, strict=True))
            scaled = adjusted[indices]
            scaled -= scaled.amax(-1, keepdim=True)  # A huge bias over a small temperature would overflow.
            scaled /= tables.params[rows.slots[indices], layouts.TEMPERATURE, None]
            for sample, entry in zip(samples, read_logprobs(scaled, tokens, options), strict=True):
                sample.logprobs.append(entry)
        if asked := [(index, sample, token) for index, sample, token in drawn if sample.spec.confidence]:
            indices, samples, tokens = map(list, zip(*asked, strict=True))
            found = read_confidence(logits[indices], tokens, tables.masks, rows.mask_rows[indices])
            for sample, confidence in zip(samples, found, strict=True):
                sample.confidence.append(confidence)
        return draws

    def _sample(self, logits: Tensor, rows: Rows, *, adjusted: bool = False, token_ids: Tensor | None = None) -> Draws:
        tokens = sample_tokens(
            logits,
            self.state.tables,
            rows.slots,
            rows.mask_rows,
            rows.positions,
            truncate=any(truncates(sample.sampling) for sample in rows.samples),
            adjusted=adjusted,
            token_ids=token_ids,
        ).tolist()
        pairs = zip(rows.samples, tokens, strict=True)
        return {sample: token if token >= 0 else _NOTHING_TO_DRAW for sample, token in pairs}

    def _rows(self, samples: list[CoreSample], hidden: Tensor, logits: Tensor | None) -> Rows:
        arguments = [
            [sample.slot for sample in samples],
            [sample.slot if needs_mask(sample) else NO_MASK for sample in samples],
            [sample.num_output for sample in samples],
        ]
        return Rows(samples, _is_detailed(samples[0]), hidden, logits, *upload(arguments, np.int32, hidden.device))


def _is_detailed(sample: CoreSample) -> bool:
    spec = sample.spec
    return bool(spec.logprobs or spec.confidence or spec.sampling.processor)
