"""Gumbel noise as a pure function of (seed, position, token id). noise_triton.py computes the same."""

import numpy as np
import torch
from numpy.typing import NDArray

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIX64 = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's finaliser
MIX32 = (0x85EBCA6B, 0xC2B2AE35)  # MurmurHash3's finaliser
BELOW_ONE = 1 - 2**-24
NOISE_SPAN = 26.0  # The noise lies in (-2.9, 22.9), so a token this far below the best cannot win.
_WORD64 = 2**64 - 1


def _mix64(z: int) -> int:
    z &= _WORD64
    z = (z ^ z >> 30) * MIX64[0] & _WORD64
    z = (z ^ z >> 27) * MIX64[1] & _WORD64
    return z ^ z >> 31


def _mix32(h: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """In place."""
    for shift, factor in zip((16, 13), MIX32, strict=True):
        h ^= h >> shift
        h *= np.uint32(factor)
    h ^= h >> 16
    return h


def gumbel_from_bits(bits: NDArray[np.uint32]) -> NDArray[np.float32]:
    """Always finite. Small `bits` give the large values that decide a draw, and there float32 keeps every bit."""
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2**-32, BELOW_ONE)
    return -np.log(-torch.from_numpy(-uniform).log1p_().numpy())  # numpy's log1p is not vectorised.


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.integer]) -> NDArray[np.float32]:
    key = _mix64(_mix64(seed) + (position + 1) * GOLDEN_GAMMA)
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    return gumbel_from_bits(_mix32(_mix32(tokens.astype(np.uint32) + low) ^ high))
