"""Sampler tables from keyword settings, and the sampler's definition, with a sort and in float64."""

import numpy as np
import torch

from structgen_kernels import SamplerTables, sample_tokens

DEFAULTS = {
    "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "frequency": 0, "presence": 0, "repetition": 1, "has_bias": 0,
}  # fmt: skip


def pack(allowed):
    padded = np.pad(allowed.numpy(), [(0, 0), (0, -allowed.shape[1] % 32)])
    return torch.from_numpy(np.packbits(padded, axis=1, bitorder="little").view(np.int32))


def make_tables(settings, vocab, device, *, allowed=None, counts=None, bias=None, seeds=None):
    """One slot for each dict of `settings`. What a slot must not read is filled with junk."""
    rows = len(settings)
    return SamplerTables(
        params=torch.tensor([list((DEFAULTS | row).values()) for row in settings], dtype=torch.float32, device=device),
        seeds=torch.tensor(list(seeds or range(rows)), device=device),
        counts=(torch.full((rows, vocab), 7) if counts is None else counts).int().to(device),
        bias=(torch.full((rows, vocab), torch.nan) if bias is None else bias).to(device),
        masks=pack(torch.ones(rows, vocab, dtype=torch.bool) if allowed is None else allowed).to(device),
    )


def draw(logits, tables, *, slots=None, mask_rows=None, positions=None, **options):
    """By default row i has slot i and that slot's mask, at position 0."""
    device, slots = tables.params.device, range(len(logits)) if slots is None else slots
    columns = (slots, slots if mask_rows is None else mask_rows, positions or [0] * len(logits))
    columns = (torch.tensor(list(column), dtype=torch.int32, device=device) for column in columns)
    return sample_tokens(logits.to(device), tables, *columns, **options).tolist()


def exact_logits(logits, setting, allowed, counts, bias):
    setting = DEFAULTS | setting
    lowered = logits.double() - setting["frequency"] * counts - setting["presence"]
    repeated = torch.where(lowered < 0, lowered * setting["repetition"], lowered / setting["repetition"])
    masked = torch.where(counts > 0, repeated, logits.double()).masked_fill(~allowed, -torch.inf)
    return masked + bias if setting["has_bias"] else masked


def exact_distribution(adjusted, setting):
    setting = DEFAULTS | setting
    ranked, order = (adjusted / setting["temperature"]).softmax(0).sort(descending=True, stable=True)
    kept = (ranked.cumsum(0) - ranked <= setting["top_p"]) & (ranked >= setting["min_p"] * ranked[0])
    kept[setting["top_k"] or len(kept) :] = False
    return torch.zeros_like(ranked).scatter(0, order, ranked * kept) / ranked[kept].sum()
