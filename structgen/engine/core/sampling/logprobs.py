"""Reads logprobs and confidence from rows of logits."""

from itertools import count, islice

import torch
from torch import Tensor

from structgen.engine.ipc.messages import LogprobOptions, TokenConfidence, TokenLogprobs
from structgen_kernels import apply_token_bitmask

LOWEST = torch.finfo(torch.float32).min  # Stands for -inf, which JSON cannot spell.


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


def certain_logprobs(token: int, options: LogprobOptions) -> TokenLogprobs:
    """The entry of a forced token, shaped as if the mask had allowed it alone."""
    others = ((LOWEST, other) for other in count() if other != token)
    top = [(0.0, token), *islice(others, options.top - 1)] if options.top else []
    return TokenLogprobs(token, 0.0, top, [(0.0 if other == token else LOWEST, other) for other in options.token_ids])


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
