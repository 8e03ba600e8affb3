"""Grammar masks, one bit a token, applied to logits."""

import torch
from torch import Tensor

from structgen_kernels.dispatch import with_triton_twin


def check_bitmask_arguments(logits: Tensor, masks: Tensor, slots: Tensor) -> None:
    if logits.ndim != 2 or not logits.is_floating_point():
        raise ValueError(f"logits: expected floats of shape [batch, vocab], got {logits.dtype} {list(logits.shape)}")
    if masks.ndim != 2 or masks.dtype != torch.int32:
        raise ValueError(f"masks: expected int32 of shape [rows, words], got {masks.dtype} {list(masks.shape)}")
    if slots.shape != logits.shape[:1] or slots.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"slots: expected an integer for each of {len(logits)} rows, got {slots.dtype} {list(slots.shape)}"
        )
    if not logits.device == masks.device == slots.device:
        raise ValueError(f"logits, masks and slots are on {logits.device}, {masks.device} and {slots.device}")


@with_triton_twin
def apply_token_bitmask(
    logits: Tensor,  # [batch, padded_vocab] float, modified in place
    masks: Tensor,  # [max_slots, ceil(vocab_size / 32)] int32
    slots: Tensor,  # [batch] int32; mask row per logits row, -1 = unconstrained
) -> None:
    """Set the logits of forbidden tokens to -inf. Any of the tensors may be a strided view.

    Token t is allowed when bit t % 32 of word t // 32 is set. Columns past the mask's width are forbidden in
    constrained rows, because they decode to nothing. On a GPU this never allocates or syncs with the host.
    """
    check_bitmask_arguments(logits, masks, slots)
    if bool((slots < 0).all()):
        return
    width = min(logits.shape[1], 32 * masks.shape[1])
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    octets = masks[slots.clamp(min=0)].contiguous().view(torch.uint8)
    forbidden = torch.ones_like(logits, dtype=torch.bool)
    forbidden[:, :width] = ((octets[:, :, None] & bits) == 0).flatten(1)[:, :width]
    forbidden[slots < 0] = False
    logits.masked_fill_(forbidden, -torch.inf)
