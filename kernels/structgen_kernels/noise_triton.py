"""The noise of noise.py, as Triton device functions."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from structgen_kernels import noise
from structgen_kernels.launch_triton import HAS_PTX

GOLDEN_GAMMA = tl.constexpr(noise.GOLDEN_GAMMA)
MIX64_A, MIX64_B = map(tl.constexpr, noise.MIX64)
MIX32_A, MIX32_B = map(tl.constexpr, noise.MIX32)
BELOW_ONE = tl.constexpr(noise.BELOW_ONE)


@triton.jit
def _mix64(z):
    z = (z ^ (z >> 30)) * tl.full((), MIX64_A, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), MIX64_B, tl.uint64)
    return z ^ (z >> 31)


@triton.jit
def _mix32(h):
    h = (h ^ (h >> 16)) * tl.full((), MIX32_A, tl.uint32)
    h = (h ^ (h >> 13)) * tl.full((), MIX32_B, tl.uint32)
    return h ^ (h >> 16)


@triton.jit
def _log(x):
    return libdevice.fast_logf(x) if HAS_PTX else tl.log(x)


@triton.jit
def noise_key(seed, position):
    step = (position.to(tl.int64) + 1).to(tl.uint64, bitcast=True)
    return _mix64(_mix64(seed.to(tl.uint64, bitcast=True)) + step * tl.full((), GOLDEN_GAMMA, tl.uint64))


@triton.jit
def gumbel_from_bits(bits):
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, BELOW_ONE)
    # -log(1 - u), by its series where the subtraction would lose u's low bits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -_log(tl.where(u < 1 / 32, series, -_log(1 - u)))


@triton.jit
def gumbel_noise(key, tokens):
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    return gumbel_from_bits(_mix32(_mix32(tokens.to(tl.uint32) + low) ^ high))
