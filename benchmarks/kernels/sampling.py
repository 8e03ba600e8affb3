"""The mask kernel against xgrammar's, and the fused sampler against a chain of torch operations. Needs an NVIDIA GPU.

python -m benchmarks.kernels.sampling
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from xgrammar.kernels.apply_token_bitmask_inplace_triton import apply_token_bitmask_inplace_triton as xgrammar_mask

from benchmarks.kernels.timing import Timer, cold_microseconds, copies_to_stay_cold, graph_microseconds
from structgen_kernels import SamplerTables, apply_token_bitmask, sample_tokens

VOCAB = 128_256
BATCHES = (1, 64, 256)
# Allowed tokens are scattered evenly, which leaves the fewest blocks to skip.
ALLOWED_SHARES = {"mostly allowed": 0.99, "mostly masked": 0.01}
TEMPERATURE, FREQUENCY, PRESENCE, REPETITION = 0.8, 0.2, 0.1, 1.1
FILTERS = {"none": (0, 1.0), "top-p 0.9": (0, 0.9), "top-k 50, top-p 0.9": (50, 0.9)}


def random_masks(batch: int, share: float) -> Tensor:
    allowed = (torch.rand(batch, VOCAB, device="cuda") < share).cpu().numpy()
    return torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32)).cuda()


def random_logits(batch: int, dtype: torch.dtype) -> list[Tensor]:
    copies = copies_to_stay_cold(batch * VOCAB * dtype.itemsize)
    return [(2 * torch.randn(batch, VOCAB, device="cuda")).to(dtype) for _ in range(copies)]


def time_masks(timer: Timer, batch: int, share: float, dtype: torch.dtype) -> tuple[float, float]:
    masks, slots = random_masks(batch, share), torch.arange(batch, dtype=torch.int32, device="cuda")
    inputs = random_logits(batch, dtype)
    ours, theirs = inputs[0].clone(), inputs[0].clone()
    apply_token_bitmask(ours, masks, slots)
    xgrammar_mask(theirs, masks)
    assert torch.equal(ours, theirs)
    return (
        timer([partial(apply_token_bitmask, logits, masks, slots) for logits in inputs]),
        timer([partial(xgrammar_mask, logits, masks) for logits in inputs]),
    )


def torch_probabilities(logits: Tensor, tables: SamplerTables) -> Tensor:
    seen = tables.counts > 0
    lowered = torch.sub(logits.float(), tables.counts, alpha=FREQUENCY).add_(seen, alpha=-PRESENCE)
    adjusted = torch.where(seen, torch.where(lowered < 0, lowered * REPETITION, lowered / REPETITION), lowered)
    xgrammar_mask(adjusted, tables.masks)
    return adjusted.div_(TEMPERATURE).softmax(-1)


def torch_chain(logits: Tensor, tables: SamplerTables, top_k: int, top_p: float) -> Tensor:
    probabilities, order = torch_probabilities(logits, tables), None
    if top_k or top_p < 1:
        probabilities, order = probabilities.sort(descending=True)
        probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities > top_p, 0)
        probabilities[:, top_k or VOCAB :] = 0
    drawn = probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1, keepdim=True)
    return drawn if order is None else order.gather(1, drawn)


def check_draws(drawn: Tensor, probabilities: Tensor, top_k: int, top_p: float) -> None:
    chosen = probabilities.gather(1, drawn.long().view(-1, 1))
    above = probabilities > chosen * (1 + 1e-5)
    assert (chosen > 0).all() and (above.sum(-1) < (top_k or VOCAB)).all()
    assert ((probabilities * above).sum(-1) <= top_p + 1e-4).all()


def time_samplers(timer: Timer, batch: int, share: float, top_k: int, top_p: float) -> tuple[float, float]:
    tables = SamplerTables(
        params=torch.tensor([[TEMPERATURE, top_k, top_p, 0, FREQUENCY, PRESENCE, REPETITION, 0]] * batch).cuda(),
        seeds=torch.arange(batch, device="cuda"),
        counts=(torch.rand(batch, VOCAB, device="cuda") < 0.001).int(),
        bias=torch.zeros(batch, VOCAB, device="cuda"),
        masks=random_masks(batch, share),
    )
    slots, inputs = torch.arange(batch, dtype=torch.int32, device="cuda"), random_logits(batch, torch.bfloat16)
    ours = [partial(sample_tokens, logits, tables, slots, slots, slots + at) for at, logits in enumerate(inputs)]
    theirs = [partial(torch_chain, logits, tables, top_k, top_p) for logits in inputs[:16]]
    for sampler in (ours[0], theirs[0]):
        check_draws(sampler(), torch_probabilities(inputs[0], tables), top_k, top_p)
    return timer(ours), timer(theirs)


def print_row(labels: list[str], times: list[tuple[float, float]]) -> None:
    cells = [f"{ours:.1f} / {theirs:.1f} ({theirs / ours:.2f}×)" for ours, theirs in times]
    print("| " + " | ".join(labels + cells) + " |", flush=True)


def report(timer: Timer) -> None:
    print(f"\n{timer.__name__}: apply_token_bitmask against xgrammar's Triton kernel")
    for dtype in (torch.bfloat16, torch.float32):
        for name, share in ALLOWED_SHARES.items():
            print_row([str(dtype), name], [time_masks(timer, batch, share, dtype) for batch in BATCHES])
    print(f"\n{timer.__name__}: sample_tokens against the torch chain")
    for filter_name, filters in FILTERS.items():
        for name, share in ALLOWED_SHARES.items():
            print_row([filter_name, name], [time_samplers(timer, batch, share, *filters) for batch in BATCHES])


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; µs, ours / the peer's (speed-up), at batch {BATCHES}")
    report(graph_microseconds)
    report(cold_microseconds)


if __name__ == "__main__":
    main()
