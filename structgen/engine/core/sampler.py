"""Turns the hidden states of a step into one drawn token for each sequence."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.logprobs import read_confidence, read_logprobs
from structgen.engine.core.mask_builder import needs_mask
from structgen.engine.core.mask_table import NO_MASK, MaskTable
from structgen.engine.core.processors import LogitProcessors
from structgen.engine.core.sampler_state import SamplerState, truncates
from structgen.engine.core.sequence import Sequence
from structgen.engine.core.transfer import upload
from structgen.engine.messages import Finish
from structgen.models.paged import PagedModel
from structgen_kernels import adjust_logits, apply_token_bitmask, layouts, sample_tokens

_FEW_TOKENS = 256  # Up to here, gathering the head's rows beats multiplying by all of them.
_PROMPT_ROWS = 256  # Prompt logprobs are read in blocks, to bound the memory of their logits.
_NOTHING_TO_DRAW = Finish("error", "no token can be drawn: every allowed logit is -inf, or one is NaN", 500)

Draw = tuple[Sequence, int]


@dataclass(frozen=True)
class _Rows:
    """The sequences behind some rows of logits, and their [R] int32 kernel arguments."""

    sequences: list[Sequence]
    slots: Tensor
    mask_rows: Tensor
    positions: Tensor


class Sampler:
    """Applies masks, penalties, bias and processors, draws, and records what a job asked to know of the draw."""

    def __init__(
        self, model: PagedModel, masks: MaskTable, processors: LogitProcessors, vocab_size: int, deterministic: bool
    ) -> None:
        self.state = SamplerState(masks.rows, vocab_size)
        self._model = model
        self._masks = masks
        self._processors = processors
        self._vocab_size = vocab_size
        # The gathered columns depend on the batch, so their product could round differently.
        self._gathers_columns = model.device.type == "cpu" and not deterministic

    def draw(self, hidden: Tensor, row_of: dict[Sequence, int]) -> list[Draw]:
        """Draw for each sequence from its row of `hidden`. One that fails gets a finish and no draw."""
        sequences = list(row_of)
        self.state.count_new_tokens(sequences)
        plain: list[Sequence] = []
        detailed: list[Sequence] = []
        for sequence in sequences:
            if sequence.finish is None:
                job = sequence.job
                (detailed if job.logprobs or job.confidence or job.sampling.processor else plain).append(sequence)

        draws: list[Draw] = []
        if narrow := self._with_few_choices(plain):
            plain = [sequence for sequence in plain if sequence not in narrow]
            draws += self._draw_narrow(self._select(hidden, row_of, narrow), self._rows(narrow))
        if plain or detailed:
            # Columns past the tokenizer's end spell nothing.
            logits = self._model.logits(self._select(hidden, row_of, plain + detailed))[:, : self._vocab_size]
            if plain:
                draws += self._sample(logits[: len(plain)], self._rows(plain))
            if detailed:
                draws += self._draw_detailed(logits[len(plain) :], self._rows(detailed))
        return [draw for draw in draws if draw[0].finish is None]

    def score_prompt(self, sequence: Sequence, hidden: Tensor, start: int) -> None:
        """Record the prompt logprobs that a chunk's `hidden`, beginning at position `start`, holds."""
        options, entries = sequence.job.logprobs, sequence.prompt_logprobs
        assert options is not None and entries is not None
        end = min(start + len(hidden), sequence.num_prompt - 1)
        while (first := sequence.next_scored) is not None and first < end:
            last = min(first + _PROMPT_ROWS, end)
            logits = self._model.logits(hidden[first - start : last - start])[:, : self._vocab_size].float()
            entries += read_logprobs(logits, sequence.tokens[first + 1 : last + 1], [options] * (last - first))

    def _with_few_choices(self, sequences: list[Sequence]) -> list[Sequence]:
        if not self._gathers_columns:
            return []
        guided = [sequence for sequence in sequences if sequence.matcher is not None]
        counts = self._masks.count_allowed([sequence.slot for sequence in guided])
        return [sequence for sequence, count in zip(guided, counts, strict=True) if 0 < count <= _FEW_TOKENS]

    def _draw_narrow(self, hidden: Tensor, rows: _Rows) -> list[Draw]:
        token_ids = torch.from_numpy(self._masks.allowed_by_any([sequence.slot for sequence in rows.sequences]))
        return self._sample(self._model.logits(hidden, token_ids), rows, token_ids=token_ids)

    def _draw_detailed(self, logits: Tensor, rows: _Rows) -> list[Draw]:
        tables = self.state.tables
        adjusted = adjust_logits(logits, tables, rows.slots, rows.mask_rows)
        if any(sequence.sampling.processor for sequence in rows.sequences):
            for sequence, row in zip(rows.sequences, adjusted, strict=True):
                self._processors.apply(sequence, row)
            apply_token_bitmask(adjusted, tables.masks, rows.mask_rows)  # A processor cannot unmask.
        draws = self._sample(adjusted, rows, adjusted=True)

        drawn = [(index, *draw) for index, draw in enumerate(draws) if draw[0].finish is None]
        if wanted := [(index, seq, token, seq.job.logprobs) for index, seq, token in drawn if seq.job.logprobs]:
            indices, sequences, tokens, options = map(list, zip(*wanted, strict=True))
            scaled = adjusted[indices]
            scaled -= scaled.amax(-1, keepdim=True)  # A huge bias over a small temperature would overflow.
            scaled /= tables.params[rows.slots[indices], layouts.TEMPERATURE, None]
            for sequence, entry in zip(sequences, read_logprobs(scaled, tokens, options), strict=True):
                sequence.logprobs.append(entry)
        if asked := [(index, seq, token) for index, seq, token in drawn if seq.job.confidence]:
            indices, sequences, tokens = map(list, zip(*asked, strict=True))
            found = read_confidence(logits[indices], tokens, tables.masks, rows.mask_rows[indices])
            for sequence, confidence in zip(sequences, found, strict=True):
                sequence.confidence.append(confidence)
        return draws

    def _sample(
        self, logits: Tensor, rows: _Rows, *, adjusted: bool = False, token_ids: Tensor | None = None
    ) -> list[Draw]:
        tokens = sample_tokens(
            logits,
            self.state.tables,
            rows.slots,
            rows.mask_rows,
            rows.positions,
            truncate=any(truncates(sequence.sampling) for sequence in rows.sequences),
            adjusted=adjusted,
            token_ids=token_ids,
        ).tolist()
        draws = list(zip(rows.sequences, tokens, strict=True))
        if min(tokens) < 0:
            for sequence, token in draws:
                if token < 0 and sequence.finish is None:
                    sequence.finish = _NOTHING_TO_DRAW
        return draws

    def _rows(self, sequences: list[Sequence]) -> _Rows:
        size = len(sequences)
        # Rows of a multiple of 16 bytes keep the kernels to one compiled alignment.
        packed = np.zeros((3, -(-size // 4) * 4), np.int32)
        packed[0, :size] = [sequence.slot for sequence in sequences]
        packed[1, :size] = [sequence.slot if needs_mask(sequence) else NO_MASK for sequence in sequences]
        packed[2, :size] = [sequence.num_output for sequence in sequences]
        return _Rows(sequences, *upload(packed, np.int32, self._model.device)[:, :size])

    def _select(self, hidden: Tensor, row_of: dict[Sequence, int], sequences: list[Sequence]) -> Tensor:
        rows = [row_of[sequence] for sequence in sequences]
        if rows == list(range(len(rows))):
            return hidden[: len(rows)]
        return hidden.index_select(0, upload(rows, np.int64, hidden.device))
