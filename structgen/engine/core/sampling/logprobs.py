"""Reads logprobs and confidence from rows of logits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from structgen.engine.ipc.messages import LogprobOptions, TokenConfidence, TokenLogprobs
from structgen.engine.ipc.packed_logprobs import LOWEST, PAIRS
from structgen_kernels import apply_token_bitmask


def read_logprobs(
    logits: Tensor,  # [R, vocab] float32
    tokens: list[int],
    options: list[LogprobOptions],
) -> list[TokenLogprobs]:
    """Each row's logprob of its token, with the alternatives that its options ask for."""
    logprobs = logits.log_softmax(-1).nan_to_num_(nan=LOWEST, neginf=LOWEST)
    rows_of: dict[LogprobOptions, list[int]] = {}
    for row, option in enumerate(options):
        rows_of.setdefault(option, []).append(row)
    wanted = np.zeros((len(tokens), 1 + max(len(option.token_ids) for option in rows_of)), np.int64)
    wanted[:, 0] = tokens
    for option, rows in rows_of.items():
        wanted[rows, 1 : 1 + len(option.token_ids)] = option.token_ids
    ids = torch.from_numpy(wanted)
    picked = _pairs(logprobs.gather(1, ids.to(logits.device)), ids)
    best = _pairs(*logprobs.topk(min(max(option.top for option in rows_of), logits.shape[1])))
    return [
        own[:1].tobytes() + top[: option.top].tobytes() + own[1 : 1 + len(option.token_ids)].tobytes()
        for option, own, top in zip(options, picked, best, strict=True)
    ]


def _pairs(logprobs: Tensor, ids: Tensor) -> NDArray[np.void]:
    pairs = np.empty(logprobs.shape, PAIRS)
    pairs["logprob"], pairs["token"] = logprobs.cpu().numpy(), ids.cpu().numpy()
    return pairs


def read_confidence(
    logits: Tensor,  # [R, vocab], the model's own
    tokens: list[int],
    masks: Tensor,  # [max_slots, words] int32
    mask_rows: Tensor,  # [R] int32
) -> list[TokenConfidence]:
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    apply_token_bitmask(logprobs, masks, mask_rows)
    # This is `logsumexp`, but for the order of its sum, which on a GPU depends on the number of rows.
    allowed = logprobs.amax(-1) - logprobs.log_softmax(-1).amax(-1)
    pairs = torch.stack([own - allowed, allowed], 1).exp().nan_to_num_(0.0).clamp_(0.0, 1.0)
    return [TokenConfidence(*pair) for pair in pairs.tolist()]
