"""The Triton twin of bitmask.py."""

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.bitmask import check_bitmask_arguments
from structgen_kernels.launch_triton import await_inputs, ceil_div, gpu_of

FEW_ROWS = 8


@triton.jit
def load_bits(masks, row, groups, num_words, row_stride, word_stride, GROUP: tl.constexpr):
    """The bits of each group of GROUP tokens: all set where `row` is negative, else clear past the mask's end."""
    index = groups // (32 // GROUP)
    pointers = masks + row.to(tl.int64) * row_stride + index * word_stride
    words = tl.load(pointers, mask=index < tl.where(row < 0, 0, num_words), other=0)
    return (tl.where(row < 0, -1, words) >> (groups % (32 // GROUP) * GROUP)) & (2**GROUP - 1)


@triton.jit
def unpack_bits(bits, GROUP: tl.constexpr):
    return ((bits[:, None] >> tl.arange(0, GROUP)[None, :]) & 1) != 0


@triton.jit(do_not_specialize=["num_masks"], do_not_specialize_on_alignment=["slots"])
def _mask_kernel(
    logits, masks, slots, width, num_masks, num_words, row_stride, column_stride, mask_stride, word_stride, slot_stride,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, EAGER: tl.constexpr, GUESS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A group of logits moves as one vector: written without being read if all are forbidden, untouched if none is."""
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    pointers = logits + row * row_stride + columns.to(tl.int64) * column_stride
    slot = tl.load(slots + row * slot_stride)
    if EAGER:
        old = tl.load(pointers, mask=columns < width)
    if GUESS:
        guess = tl.minimum(row, num_masks - 1)
        bits = load_bits(masks, guess, groups, num_words, mask_stride, word_stride, GROUP)
        again = load_bits(masks, slot, groups, tl.where(slot == guess, 0, num_words), mask_stride, word_stride, GROUP)
        bits = tl.where(slot == guess, bits, again)
    else:
        bits = load_bits(masks, slot, groups, num_words, mask_stride, word_stride, GROUP)
    changed = (columns < width) & (bits != 2**GROUP - 1)[:, None]
    if not EAGER:
        old = tl.load(pointers, mask=changed & (bits != 0)[:, None])
    tl.store(pointers, tl.where(unpack_bits(bits, GROUP), old, float("-inf")), mask=changed, cache_modifier=".cs")


SMALL = (256, True, True, 4)


def apply_token_bitmask(logits: Tensor, masks: Tensor, slots: Tensor) -> None:
    check_bitmask_arguments(logits, masks, slots)
    rows, width = logits.shape
    group = 16 // logits.element_size()
    groups, eager, guess, warps = SMALL if rows <= FEW_ROWS else (128 * group, False, False, 4)
    _mask_kernel[rows, ceil_div(width, groups * group)](
        logits, masks, slots, width, *masks.shape, *logits.stride(), *masks.stride(), slots.stride(0),
        GROUPS=groups, GROUP=group, EAGER=eager, GUESS=guess, num_warps=warps, **gpu_of(logits.device).overlap,
    )  # fmt: skip
