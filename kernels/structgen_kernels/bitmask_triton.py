"""The Triton twin of bitmask.py."""

import triton
import triton.language as tl
from torch import Tensor

from structgen_kernels.bitmask import check_bitmask_arguments
from structgen_kernels.launch_triton import await_inputs, ceil_div, gpu_of

FEW_ROWS = 4  # Up to this many rows, writing logits one by one (BLIND) is faster than reading them first.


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


@triton.jit(do_not_specialize_on_alignment=["slots"], do_not_specialize=["num_masks"])
def _mask_kernel(
    logits, masks, slots, width, num_words, row_stride, column_stride, mask_stride, word_stride, slot_stride,
    num_masks, GROUPS: tl.constexpr, GROUP: tl.constexpr, BLIND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A group of logits moves as one vector: written without being read if all are forbidden, untouched if none is.

    A mixed group is read, changed and written back, or if BLIND has its logits written one by one.
    """
    await_inputs(OVERLAP)
    if BLIND:
        row, block = tl.program_id(1).to(tl.int64), tl.program_id(0)
    else:  # Neighbouring programs write neighbouring memory. One grid axis, since the others end at 65,535.
        blocks = tl.cdiv(width, GROUPS * GROUP)
        row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    groups = block * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    pointers = logits + row * row_stride + columns.to(tl.int64) * column_stride
    slot = tl.load(slots + row * slot_stride)
    # A small batch mostly has the first slots, in order. Reading on that guess saves waiting for `slot`.
    guess = tl.minimum(row, num_masks - 1).to(slot.dtype) if BLIND else slot
    bits = load_bits(masks, guess, groups, num_words, mask_stride, word_stride, GROUP)
    if BLIND:  # noqa: SIM102 - this is settled when the kernel compiles
        if slot != guess:
            bits = load_bits(masks, slot, groups, num_words, mask_stride, word_stride, GROUP)
    inside, allowed = columns < width, unpack_bits(bits, GROUP)
    if BLIND:
        tl.store(pointers, float("-inf"), mask=inside & (bits == 0)[:, None])
        tl.store(pointers, float("-inf"), mask=inside & (bits != 0)[:, None] & ~allowed)
    else:
        changed = inside & (bits != 2**GROUP - 1)[:, None]
        old = tl.load(pointers, mask=changed & (bits != 0)[:, None])
        tl.store(pointers, tl.where(allowed, old, float("-inf")), mask=changed, cache_modifier=".cs")


def apply_token_bitmask(logits: Tensor, masks: Tensor, slots: Tensor) -> None:
    check_bitmask_arguments(logits, masks, slots)
    rows, width = logits.shape
    group = 16 // logits.element_size()
    blind = rows <= FEW_ROWS
    groups = 256 if blind else 128 * group
    blocks = ceil_div(width, groups * group)
    _mask_kernel[(blocks, rows) if blind else (rows * blocks,)](
        logits, masks, slots, width, masks.shape[1], *logits.stride(), *masks.stride(), slots.stride(0),
        len(masks), GROUPS=groups, GROUP=group, BLIND=blind, **gpu_of(logits.device).overlap,
    )  # fmt: skip
