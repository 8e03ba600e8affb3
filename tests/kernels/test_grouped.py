import pytest
import torch

from structgen.models.quantized.composite import ReorderedMatrix, join
from structgen.models.quantized.grouped import GroupedMatrix
from structgen_kernels import dispatch
from structgen_kernels.experts import Routes
from structgen_kernels.fp8 import round_rows
from structgen_kernels.grouped import BITS, GroupedWeight, grouped_product, widen
from structgen_kernels.linear_int4 import Int4Linear
from tests.kernels.closeness import assert_near

# Kind, inputs, group, and whether zeros are floats. A step of the kernel takes part of a group, one, or several.
CASES = [
    ("int4", 256, 128, False),
    ("int4", 192, 32, True),
    ("int8", 96, 96, False),
    ("int8", 128, 16, False),
    ("fp4", 192, 32, False),
    ("fp8", 256, 128, False),
]
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))


def make(height, kind, width, group, float_zeros, device="cpu"):
    """A random weight, and its numbers by the format's definition."""
    torch.manual_seed(height)
    codes, terms = torch.randint(2 ** BITS[kind], (height, width)), (height, width // group)
    scales, zeros = (torch.rand(terms) / 2 ** BITS[kind] + 0.01).half(), None
    steps = scales.double().repeat_interleave(group, 1)
    if kind == "fp8":
        codes = torch.randn(height, width).to(torch.float8_e4m3fn)
        exact = codes.double() * steps
    elif kind == "fp4":
        scales, exponent, fraction = torch.randint(120, 128, terms, dtype=torch.uint8), codes >> 1 & 3, (codes & 1) / 2
        sizes = torch.where(exponent == 0, fraction, (1 + fraction) * 2.0 ** (exponent - 1))
        exact = sizes * (-1) ** (codes >> 3) * 2 ** (scales.double() - 127).repeat_interleave(group, 1)
    else:
        zeros = torch.rand(terms).half() if float_zeros else torch.randint(2 ** BITS[kind], terms, dtype=torch.uint8)
        exact = codes * steps - zeros.double().repeat_interleave(group, 1) * (1 if float_zeros else steps)
    if kind != "fp8":
        codes = (codes[:, ::2] + 16 * codes[:, 1::2] if BITS[kind] == 4 else codes).to(torch.uint8)
    tensors = (None if tensor is None else tensor.to(device) for tensor in (codes, scales, zeros))
    return GroupedWeight(kind, *tensors), exact.to(device)


def multiply(x, weight, bias, **options):
    """The product, and x as it saw it."""
    if weight.kind != "fp8":
        return grouped_product(x, weight, bias, x.dtype, **options), x.double()
    rounded = round_rows(x)
    y = grouped_product(rounded.values, weight, bias, x.dtype, rounded.scales, **options)
    return y.bfloat16() if x.is_cuda else y, rounded.widen(torch.float64)  # FP8's tensor cores sum coarsely.


@cases
@pytest.mark.parametrize("rows", [3, 260])
def test_the_product_is_that_of_the_formats_numbers(randn, device, case, rows):
    (weight, exact), x, bias = make(70, *case, device), randn(rows, case[1]), randn(70)
    assert_near(widen(weight, torch.float32), exact)
    y, seen = multiply(x, weight, bias)
    assert_near(y, seen @ exact.T + bias)


def test_parts_of_a_long_row_add_up_alike_in_any_batch(ordered_dot, device):
    (weight, exact), x = make(20, "int4", 1152, 128, False, device), torch.randn(20, 1152, device=device).half()
    y, seen = multiply(x, weight, x[0, :20], invariant=True)
    assert_near(y, seen @ exact.T + x[0, :20])
    if dispatch.uses_triton(x):
        assert torch.equal(multiply(x[17:18], weight, x[0, :20], invariant=True)[0], y[17:18])


@pytest.mark.parametrize(("tokens", "reorders"), [(1, False), (9, False), (9, True)])
@pytest.mark.parametrize("case", [CASES[0], *CASES[-2:]], ids=lambda case: case[0])
def test_each_token_meets_its_own_experts(device, case, tokens, reorders):
    weight, exact = make(3 * 20, *case, device)
    matrix, exact = GroupedMatrix(weight), exact.view(3, 20, -1)
    if not matrix.has_product:
        pytest.skip("A CPU widens these")
    if reorders:  # The last expert's inputs are in order.
        orders = [torch.randperm(case[1], device=device) for _ in range(2)]
        parts = [ReorderedMatrix(matrix.select(slice(20 * i, 20 * i + 20)), order) for i, order in enumerate(orders)]
        matrix = join([*parts, matrix.select(slice(40, 60))])
        for own, order in zip(exact, orders, strict=False):
            own[:, order] = own.clone()
    x, chosen = torch.randn(tokens, case[1], device=device), torch.rand(tokens, 3, device=device).argsort()[:, :2].int()
    product, routes = matrix.pack_experts(3, torch.float32, invariant=False), Routes(chosen, 3)
    seen = round_rows(x).widen(torch.float64) if case[0] == "fp8" else x.double()
    outputs, coarse = product(x, routes), not dispatch.uses_triton(x) or (x.is_cuda and case[0] == "fp8")
    expected = torch.einsum("tkoi,ti->tko", exact[chosen.long()], seen).flatten(0, 1)
    assert_near(outputs.bfloat16() if coarse else outputs, expected)
    assert torch.equal(product(x.repeat_interleave(2, 0), routes), outputs)
    assert_near(product.unpack(), exact.flatten(0, 1))


@pytest.mark.parametrize("case", [*CASES[:2], ("int4", 96, 96, False)], ids=str)
@pytest.mark.parametrize("height", [1, 64, 170])
def test_a_cpus_4_bit_product_is_near_and_invariant_and_gives_its_weight_back(case, height):
    (weight, exact), x, bias = make(height, *case), torch.randn(11, case[1]), torch.randn(height)
    linear = Int4Linear(weight, bias, torch.float32)
    y = linear(x)
    assert_near(y.flatten().bfloat16(), (x.double() @ exact.T + bias).flatten())
    assert torch.equal(torch.cat([linear(rows) for rows in x.split([1, 7, 3])]), y)
    assert torch.equal(linear.unpack(), widen(weight, torch.float32))
    assert linear(x[:0]).shape == (0, height)


@cases
def test_a_shard_holds_the_same_numbers(case):
    weight, _ = make(8, *case)
    for columns in (slice(0, case[1] // 2), slice(case[1] // 4, None), slice(None)):
        part = GroupedMatrix(weight).shard(slice(2, 6), columns)
        assert torch.equal(part.dense(torch.float32), widen(weight, torch.float32)[2:6, columns])
