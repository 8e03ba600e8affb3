"""The Triton twin of bitmask.py."""

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.bitmask import check_bitmask_arguments
from structgen_kernels.launch_triton import ceil_div

CONFIG = dict(OCTETS=256, MODE=0, num_warps=4)


@triton.jit
def load_octets(mask_row, octets, num_words, word_stride):
    """The mask bits of tokens 8 * octets to 8 * octets + 7; zero past the mask's end."""
    words = tl.load(mask_row + (octets // 4) * word_stride, mask=octets // 4 < num_words, other=0)
    return (words >> (octets % 4 * 8)) & 255


@triton.jit
def unpack_octets(bits):
    return ((bits[:, None] >> tl.arange(0, 8)[None, :]) & 1) != 0


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _mask_kernel(
    logits, masks, slots, width, num_words, row_stride, column_stride, mask_stride, word_stride, slot_stride,
    OCTETS: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    octets = tl.program_id(1) * OCTETS + tl.arange(0, OCTETS)
    columns = octets[:, None] * 8 + tl.arange(0, 8)[None, :]
    pointers = logits + row * row_stride + columns.to(tl.int64) * column_stride
    inside = columns < width
    slot = tl.load(slots + row * slot_stride).to(tl.int64)
    if MODE == 1:
        old = tl.load(pointers, mask=inside)
    bits = load_octets(masks + slot * mask_stride, octets, tl.where(slot < 0, 0, num_words), word_stride)
    bits = tl.where(slot < 0, 255, bits)
    # Eight logits move as one vector: written without being read if all are forbidden, untouched if none is.
    if MODE == 2:
        tl.store(pointers, float("-inf"), mask=inside & (bits == 0)[:, None])
        tl.store(pointers, float("-inf"), mask=inside & (bits != 0)[:, None] & ~unpack_octets(bits))
    else:
        if MODE == 0:
            old = tl.load(pointers, mask=inside & ((bits != 0) & (bits != 255))[:, None])
        tl.store(pointers, tl.where(unpack_octets(bits), old, float("-inf")), mask=inside & (bits != 255)[:, None])


def apply_token_bitmask(logits: Tensor, masks: Tensor, slots: Tensor) -> None:
    check_bitmask_arguments(logits, masks, slots)
    rows, width = logits.shape
    _mask_kernel[rows, ceil_div(width, 8 * CONFIG["OCTETS"])](
        logits, masks, slots, width, masks.shape[1], *logits.stride(), *masks.stride(), slots.stride(0), **CONFIG
    )
