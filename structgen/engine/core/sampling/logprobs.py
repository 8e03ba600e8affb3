"""Reads logprobs and confidence from rows of logits."""

from itertools import islice

import torch
from torch import Tensor

from structgen.engine.core.sample import LOWEST
from structgen.engine.ipc.messages import LogprobOptions, TokenConfidence, TokenLogprobs
from structgen_kernels import apply_token_bitmask


def read_logprobs(
    logits: Tensor,  # [R, vocab] float32
    tokens: list[int],
    options: list[LogprobOptions],
) -> list[TokenLogprobs]:
    """Each row's logprob of its token, with the alternatives that its options ask for."""
    logprobs = logits.log_softmax(-1).nan_to_num_(nan=LOWEST, neginf=LOWEST)
    width = max(len(option.token_ids) for option in options)
    wanted = [
        [token, *option.token_ids, *[0] * (width - len(option.token_ids))]
        for token, option in zip(tokens, options, strict=True)
    ]
    picked = logprobs.gather(1, torch.tensor(wanted, device=logits.device)).tolist()
    best = logprobs.topk(min(max(option.top for option in options), logits.shape[1]))
    rows = zip(tokens, options, picked, best.values.tolist(), best.indices.tolist(), strict=True)
    return [
        TokenLogprobs(
            token,
            own,
            list(islice(zip(top_values, top_ids, strict=True), option.top)),
            list(zip(chosen, option.token_ids, strict=False)),
        )
        for token, option, (own, *chosen), top_values, top_ids in rows
    ]


def read_confidence(
    logits: Tensor,  # [R, vocab], the model's own
    tokens: list[int],
    masks: Tensor,  # [max_slots, words] int32
    mask_rows: Tensor,  # [R] int32
) -> list[TokenConfidence]:
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    apply_token_bitmask(logprobs, masks, mask_rows)
    allowed = logprobs.logsumexp(-1)
    pairs = torch.stack([own - allowed, allowed], 1).exp().nan_to_num_(0.0).clamp_(0.0, 1.0)
    return [TokenConfidence(*pair) for pair in pairs.tolist()]
