import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from structgen_kernels.linear_int8 import Int8Linear, has_int8_products, round_weight, widen_weight

pytestmark = pytest.mark.skipif(not has_int8_products(), reason="needs an x86 processor")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def row_errors(found, expected):
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 70, 1088), (40, 33, 88), (300, 50, 45)])
def test_each_row_is_near_whatever_its_size(invariant, rows, width, depth):
    x = torch.randn(1, rows, depth) * torch.logspace(-2, 8, rows)[:, None]
    weight, bias = torch.randn(width, depth).bfloat16(), torch.randn(width)
    rounded = round_weight(weight)
    layer = Int8Linear(*rounded, bias, invariant=invariant)
    assert row_errors(layer(x), F.linear(x, weight.float(), bias)).max() < 0.03
    assert layer(x[:, :0]).shape == (1, 0, width)
    assert torch.equal(layer.unpack(), widen_weight(*rounded))
    assert row_errors(layer.unpack(), weight.float()).max() < 0.025


def test_an_outsized_feature_does_not_drown_the_others():
    x, weight = torch.randn(8, 256), torch.randn(40, 256)
    x[:, 3], weight[:, 3] = 100, 0
    # Without the rotation, the error is 0.23.
    assert row_errors(Int8Linear(*round_weight(weight))(x), x @ weight.T).mean() < 0.12


@pytest.mark.parametrize("invariant", [False, True])
def test_zeros_stay_zero_and_a_nan_spoils_only_its_row(invariant):
    x, weight = torch.randn(4, 64), torch.randn(9, 64)
    x[0], x[1, 5], x[2, 5], weight[0] = 0, torch.nan, torch.inf, 0
    y = Int8Linear(*round_weight(weight), invariant=invariant)(x)
    assert y[0].abs().max() < 1e-20 and y[3, 0] == 0
    assert y.isfinite().all(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("depth", [1024, 88])
def test_an_invariant_product_ignores_the_batch(depth):
    x, layer = (
        torch.randn(300, depth),
        Int8Linear(*round_weight(torch.randn(61, depth)), torch.randn(61), invariant=True),
    )
    whole = layer(x)
    for count in (1, 2, 17, 130):
        assert torch.equal(layer(x[5 : 5 + count]), whole[5 : 5 + count])


def test_the_largest_products_do_not_saturate_without_vnni():
    program = """
import torch
from structgen_kernels.linear_int8 import Int8Linear, round_weight
x = torch.eye(64)[:1].expand(20, -1)  # Rotated, all its features are as large as can be.
layer = Int8Linear(*round_weight(x[:16]))
print(*(float(layer(x[:count]).min()) for count in (1, 20)))
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout
    assert list(map(float, printed.split())) == pytest.approx([1, 1], abs=1e-4)
