"""Runs sequences through a PagedModel as the engine would, in steps that the test chooses."""

from itertools import accumulate

import torch

from structgen.models.batch import ForwardBatch
from structgen_kernels.layouts import AttentionBatch, StateBatch
from tests.models.tiny import VOCAB

PAGE_SIZE = 4
_generator = torch.Generator().manual_seed(0)
SEQUENCES = [torch.randint(3, VOCAB - 10, (length,), generator=_generator).tolist() for length in (37, 21, 12)]
# Tokens of each sequence in each step: prompts in chunks, prompts beside decoding, then decoding together.
MIXED_STEPS = [(13, 0, 0), (11, 5, 1), (8, 12, 1), (1, 1, 7), (1, 1, 1), (2, 1, 1), (1, 1, 1)]


class Driver:
    def __init__(self, model, sequences=SEQUENCES, adapters=None):
        self.model = model
        self.sequences = sequences
        self.adapters = adapters
        self.done = [0] * len(sequences)
        width = max(map(len, sequences)) // PAGE_SIZE + 1
        pages = torch.randperm(width * len(sequences), generator=torch.Generator().manual_seed(1)) + 1
        self.pages = pages.view(len(sequences), width).tolist()
        model.allocate_kv(len(pages) + 1, PAGE_SIZE)
        model.allocate_states(len(sequences) + 1)

    def batch(self, counts, pad_to=0):
        """The next `counts[i]` tokens of each sequence i, padded as for a CUDA graph if `pad_to` is given."""
        active = [i for i, count in enumerate(counts) if count]
        places = [(i, self.done[i] + offset) for i in active for offset in range(counts[i])]
        sources = [i + 1 if self.done[i] else 0 for i in active]
        self.done = [done + count for done, count in zip(self.done, counts, strict=True)]
        padding = [0] * (pad_to - len(places))
        idle = [0] * (len(counts) + 1 - len(active) if pad_to else 0)
        query_start = self._tensor([0, *accumulate([counts[i] for i in active] + idle)])
        targets = [i + 1 for i in active]
        return ForwardBatch(
            input_ids=self._tensor([self.sequences[i][at] for i, at in places] + padding),
            positions=self._tensor([at for _, at in places] + padding),
            kv_rows=self._tensor(
                [self.pages[i][at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for i, at in places] + padding
            ),
            attention=AttentionBatch(
                query_start=query_start,
                seq_lens=self._tensor([self.done[i] for i in active] + idle),
                slots=self._tensor(active + idle),
                page_table=self._tensor(self.pages),
            ),
            adapters=self.adapters and self._tensor([self.adapters[i] for i, _ in places] + [-1] * len(padding)),
            states=StateBatch(query_start, *map(self._tensor, (sources + idle, targets + idle)), query_start.diff()),
        )

    @torch.inference_mode()
    def run(self, steps=MIXED_STEPS, pad_to=0, execute=None):
        """Return each sequence's logits at every position."""
        rows = [[] for _ in self.sequences]
        for counts in steps:
            batch = self.batch(counts, pad_to)
            logits = execute(batch) if execute else self.model.logits(self.model.forward(batch))
            for own, part in zip(rows, logits[: sum(counts)].float().cpu().clone().split(counts), strict=True):
                own.append(part)
        return [torch.cat(own) for own in rows]

    def _tensor(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)


class Graph:
    """Captures a pass on the first batch, and replays it on that one and all later ones."""

    def __init__(self, model):
        self.model = model
        self.static = None

    def __call__(self, batch):
        if self.static is None:
            self.static = batch
            self.model.logits(self.model.forward(batch))
            batch.clear_memos()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.model.logits(self.model.forward(batch))
        for static, new in (
            (self.static, batch),
            (self.static.attention, batch.attention),
            (self.static.states, batch.states),
        ):
            for name, value in vars(new).items():
                if torch.is_tensor(value):
                    getattr(static, name).copy_(value)
        self.graph.replay()
        return self.logits


@torch.no_grad()
def reference_logits(reference, sequences=SEQUENCES):
    return [reference(torch.tensor([sequence]), use_cache=False).logits[0] for sequence in sequences]


def assert_close(found, expected, tolerance=2e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def typical_error(found, expected):
    """The median over positions of the error relative to the logits' size, which forgives a changed expert."""
    found, expected = torch.cat(found), torch.cat(expected)
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
