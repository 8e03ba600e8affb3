"""Keeps each slot's row of the sampler's tables in step with the sample that owns it."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.run.transfer import upload
from structgen.engine.core.sample import CoreSample, is_greedy
from structgen.engine.ipc.messages import Sampling
from structgen_kernels import layouts

_FLOAT32 = np.finfo(np.float32)


class SamplerState:
    """The owner of the SamplerTables."""

    def __init__(self, num_slots: int, masks: Tensor, vocab_size: int) -> None:
        self._device = masks.device
        self._vocab_size = vocab_size
        self.tables = layouts.SamplerTables(
            params=torch.zeros(num_slots, layouts.NUM_PARAMS, dtype=torch.float32, device=self._device),
            seeds=torch.zeros(num_slots, dtype=torch.int64, device=self._device),
            # Left unwritten, so that on a CPU only the rows in use take memory.
            counts=torch.empty(num_slots, vocab_size, dtype=torch.int32, device=self._device),
            bias=torch.empty(num_slots, vocab_size, dtype=torch.float32, device=self._device),
            masks=masks,
        )

    def admit(self, samples: Sequence[CoreSample]) -> None:
        """Overwrite whatever the slots' last owners left."""
        if not samples:
            return
        tables, device = self.tables, self._device
        slots = upload([sample.slot for sample in samples], np.int64, device)
        params = [self._params(sample.sampling) for sample in samples]
        tables.params.index_copy_(0, slots, upload(params, np.float32, device))
        tables.seeds.index_copy_(0, slots, upload([sample.sampling.seed for sample in samples], np.int64, device))
        for sample in samples:
            sample.num_counted = sample.num_prompt
            if sample.is_penalised:
                tables.counts[sample.slot].zero_()
        if biases := {sample.slot: bias for sample in samples if (bias := sample.sampling.logit_bias)}:
            cells = np.concatenate([np.array(list(bias)) + slot * self._vocab_size for slot, bias in biases.items()])
            values = list(chain.from_iterable(bias.values() for bias in biases.values()))
            tables.bias.index_fill_(0, upload(list(biases), np.int64, device), 0.0)
            tables.bias.view(-1).index_copy_(0, upload(cells, np.int64, device), upload(values, np.float32, device))

    def count_new_tokens(self, samples: list[CoreSample]) -> None:
        """Add each penalised sample's latest output, sampled or forced, to its counts."""
        cells: list[int] = []
        for sample in samples:
            if sample.is_penalised:
                row_start = sample.slot * self._vocab_size
                cells += [row_start + token for token in sample.tokens[sample.num_counted :]]
                sample.num_counted = len(sample.tokens)
        if cells:
            ones = torch.ones(len(cells), dtype=torch.int32, device=self._device)
            self.tables.counts.view(-1).index_add_(0, upload(cells, np.int64, self._device), ones)

    def _params(self, sampling: Sampling) -> list[float]:
        greedy = is_greedy(sampling)
        row = [0.0] * layouts.NUM_PARAMS
        # The bounds keep a valid double from turning into 0 or infinity in float32.
        row[layouts.TEMPERATURE] = 1.0 if greedy else min(sampling.temperature, 1e30)
        row[layouts.TOP_K] = 1 if greedy else sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        row[layouts.TOP_P] = max(sampling.top_p, float(_FLOAT32.tiny))
        row[layouts.MIN_P] = sampling.min_p
        row[layouts.FREQUENCY] = sampling.frequency_penalty
        row[layouts.PRESENCE] = sampling.presence_penalty
        row[layouts.REPETITION] = max(sampling.repetition_penalty, 1e-20)
        row[layouts.HAS_BIAS] = bool(sampling.logit_bias)
        return row
