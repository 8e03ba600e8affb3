"""How near a kernel must come to the same computation in float64."""

import torch

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}  # tf32 would be near 3e-4


def assert_near(actual, exact):
    assert actual.shape == exact.shape
    error = (actual.double() - exact).norm(dim=-1)
    assert (error <= TOLERANCE[actual.dtype] * exact.norm(dim=-1)).all(), f"largest error {error.max()}"
