"""An MLP's first product with its activation in one launch."""

import pytest
import torch

from structgen_kernels import PackedLinear, dispatch
from structgen_kernels.fp8 import round_rows
from structgen_kernels.layers import gelu_and_mul, silu_and_mul
from structgen_kernels.linear_fp8 import Fp8Linear


@pytest.fixture
def operands(device, monkeypatch):
    """Gives x and a weight. The interpreter counts as a Hopper GPU of two multiprocessors."""
    if not dispatch.uses_triton(torch.empty(0, device=device)):
        pytest.skip("only a GPU fuses the two")
    from structgen_kernels import gated_triton, launch_triton

    if device == "cpu":
        monkeypatch.setattr(gated_triton, "gpu_of", lambda _: launch_triton.Gpu(2, is_hopper=True))
    elif not launch_triton.gpu_of(torch.device(device)).is_hopper:
        pytest.skip("only Hopper fuses the two")
    monkeypatch.setattr(gated_triton, "_MANY_ROWS", 130)
    torch.manual_seed(0)
    height, dtype = (8960, torch.bfloat16) if device == "cuda" else (512, torch.float16)
    return lambda rows: (
        torch.randn(rows, 256, device=device, dtype=dtype),
        torch.randn(height, 256, device=device, dtype=dtype) / 8,
    )


def assert_gated(found, x, weight, gelu):
    expected = (gelu_and_mul if gelu else silu_and_mul).__wrapped__(x.float() @ weight.float().T)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0.01)


@pytest.mark.parametrize(("rows", "gelu"), [(1, False), (19, True), (64, False), (131, True), (2100, False)])
def test_it_equals_the_product_and_then_the_gate(operands, rows, gelu):
    x, weight = operands(rows)
    assert_gated(PackedLinear(weight).gated(x, gelu), x, weight, gelu)


def test_rounded_operands_are_scaled_before_the_gate(operands):
    x, weight = operands(140)
    rounded, rounded_weight = round_rows(x * torch.linspace(0.1, 1, 140, device=x.device)[:, None]), round_rows(weight)
    found = Fp8Linear(rounded_weight, None, x.dtype).gated(rounded, False)
    assert_gated(found, rounded.widen(torch.float32), rounded_weight.widen(torch.float32), False)


def test_rows_that_are_not_rounded_yet_are_taken_too(operands):
    x, weight = operands(140)
    product = Fp8Linear(round_rows(weight), None, x.dtype)
    assert torch.equal(product.gated(x, False), product.gated(round_rows(x), False))


def test_what_it_cannot_take_is_left_to_two_kernels(operands):
    x, weight = operands(8)
    assert PackedLinear(weight, weight[:, 0].clone()).gated(x, False) is None
    assert PackedLinear(weight, invariant=True).gated(x, False) is None
    assert PackedLinear(weight[:-2]).gated(x, False) is None
    assert PackedLinear(weight.float()).gated(x.float(), False) is None
