import pytest
import torch
import torch.nn.functional as F

from structgen_kernels import rms_norm, silu_and_mul
from structgen_kernels.fp8 import gate_rounded, rms_norm_rounded, round_rows
from structgen_kernels.layers import gelu_and_mul
from structgen_kernels.linear_fp8 import Fp8Linear
from tests.kernels.closeness import assert_near


def assert_rounded(rows, exact):
    """Each number is within half a place of e4m3's three, or of its smallest step, and each row uses the range."""
    exact = exact.double()
    assert (rows.values.float().abs().amax(1) == 448).all()
    allowed = exact.abs() * (1 / 16 + 0.02) + rows.scales[:, None] * 2**-9
    assert ((rows.widen(torch.float64) - exact).abs() <= allowed).all()


def test_rows_of_any_size_round_to_the_nearest(randn, device):
    x = randn(3, 300) * torch.tensor([[1e-3], [1], [1e3]], device=device).to(randn(1).dtype)
    rows = round_rows(x)
    assert_rounded(rows, x)
    nearest = (x.float() / rows.scales[:, None]).to(torch.float8_e4m3fn)
    assert (rows.values.float() != nearest.float()).float().mean() < 0.01  # Ties can go either way.


def test_a_row_of_zeros_stays_zero(device):
    assert round_rows(torch.zeros(1, 8, device=device)).widen(torch.float32).tolist() == [[0] * 8]


def test_the_norm_rounds_its_result_and_not_the_residual(randn):
    x, residual, weight = randn(3, 576), randn(3, 576), randn(576)
    total = x + residual
    assert_rounded(rms_norm_rounded(x, weight, 1e-5, residual), rms_norm(total, weight, 1e-5))
    assert torch.equal(residual, total)


@pytest.mark.parametrize("gelu", [False, True])
def test_the_activation_rounds_its_result(randn, gelu):
    gate_up = randn(3, 2 * 1100)
    assert_rounded(gate_rounded(gate_up, gelu=gelu), (gelu_and_mul if gelu else silu_and_mul)(gate_up))


@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 70, 1100), (40, 33, 64), (150, 32, 1024)])
def test_the_product_is_that_of_the_rounded_numbers(randn, dtype, device, rows, width, depth):
    x, weight, bias = randn(1, rows, depth), round_rows(randn(width, depth)), randn(width)
    layer = Fp8Linear(weight, bias, dtype)
    exact = F.linear(round_rows(x[0]).widen(torch.float64), weight.widen(torch.float64), bias.double())
    # A GPU sums 8-bit products in fewer bits than float32 has.
    assert_near(layer(x)[0].to(torch.bfloat16 if device == "cuda" else dtype), exact)
    assert layer(x[:, :0]).shape == (1, 0, width)
    assert torch.equal(layer.unpack(), weight.widen(dtype))


def test_the_invariant_product_ignores_the_batch(device):
    torch.manual_seed(0)
    shape, counts = ((4096, 4096), [1, 17, 65, 130, 300]) if device == "cuda" else ((60, 1024), [1, 17])
    weight, x = round_rows(torch.randn(shape, device=device)), torch.randn(400, shape[1], device=device).half()
    layer = Fp8Linear(weight, None, torch.float16, invariant=True)
    whole = layer(x if device == "cuda" else x[:40])
    for count in counts:
        assert torch.equal(layer(x[5 : 5 + count]), whole[5 : 5 + count])
