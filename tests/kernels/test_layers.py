import pytest
import torch
import torch.nn.functional as F

from structgen_kernels import PackedLinear, rms_norm, rope_and_store, silu_and_mul, store_kv
from structgen_kernels.layers import gated_rms_norm, gelu_and_mul, sigmoid_gate
from structgen_kernels.pools import HeadNorms
from tests.kernels.closeness import assert_near


def exact_norm(x, weight):
    return F.rms_norm(x.double(), weight.shape, weight.double(), 1e-5)


def test_silu_with_invariance_waived(randn):
    gate, up = randn(2, 3, 70)
    assert_near(silu_and_mul(torch.cat([gate, up], 1), invariant=False), F.silu(gate.double()) * up.double())


def test_rms_norm_of_heads_cut_from_a_wider_projection(randn):
    x, weight = randn(3, 200)[:, 8:128].view(3, 5, 24), randn(24)
    assert_near(rms_norm(x, weight, 1e-5), exact_norm(x, weight))


@pytest.mark.parametrize("leading", [(3,), (1, 3)])
def test_rms_norm_adds_to_the_residual_in_place(randn, leading):
    x, residual, weight = randn(*leading, 576), randn(*leading, 576), randn(576)
    total = x + residual
    assert_near(rms_norm(x, weight, 1e-5, residual), exact_norm(total, weight))
    assert torch.equal(residual, total)


def test_silu_and_mul(randn):
    gate_up = randn(1, 3, 2 * 1100) * 4
    gate_up[..., 0] = -200
    gate, up = gate_up.double().chunk(2, -1)
    assert_near(silu_and_mul(gate_up), F.silu(gate) * up)


@pytest.mark.parametrize("invariant", [False, True])
def test_gelu_and_mul(randn, invariant):
    gate_up = randn(3, 2 * 1100) * 4
    gate_up[..., 0] = -200
    gate, up = gate_up.double().chunk(2, -1)
    assert_near(gelu_and_mul(gate_up, invariant=invariant), F.gelu(gate, approximate="tanh") * up)


def test_gates_on_heads_cut_from_a_wider_projection(randn):
    (x, gate), weight = (randn(3, 11, 2, 100) * 4).unbind(2), randn(100)
    gate[..., 0] = -200
    assert_near(sigmoid_gate(x, gate), x.double() * gate.double().sigmoid())
    assert_near(sigmoid_gate(x, gate[..., 1:2]), x.double() * gate[..., 1:2].double().sigmoid())
    assert_near(gated_rms_norm(x, gate, weight, 1e-5), exact_norm(x, weight) * F.silu(gate.double()))


def rotated(x, cos, sin):
    x, half = x.double().clone(), cos.shape[1] // 2
    turned = torch.cat([-x[..., half : 2 * half], x[..., :half]], -1)
    x[..., : 2 * half] = x[..., : 2 * half] * cos[:, None] + turned * sin[:, None]
    return x


@pytest.mark.parametrize("rotary_dim", [24, 8])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_store(randn, device, rotary_dim, normed):
    qkv, cos, sin = randn(3, 15, 24), randn(3, rotary_dim), randn(3, rotary_dim)
    pools, rows = randn(2, 4, 4, 3, 24), torch.tensor([13, 2, 7], dtype=torch.int32, device=device)
    q, k, v = qkv.split([9, 3, 3], dim=1)
    expected_qkv, expected_pools = qkv.double(), pools.double().flatten(1, 2)
    norms = HeadNorms(randn(24), randn(24), 1e-5) if normed else None
    expected_qkv[:, :9] = rotated(exact_norm(q, norms.q_weight) if normed else q, cos, sin)
    expected_pools[0, rows] = rotated(exact_norm(k, norms.k_weight) if normed else k, cos, sin)
    expected_pools[1, rows] = v.double()
    rope_and_store(q, k, v, cos, sin, *pools, rows, norms)
    assert_near(qkv, expected_qkv)
    assert_near(pools.flatten(1, 2), expected_pools)


def test_store_kv_into_interleaved_pools_of_unequal_width(randn, device):
    k, v, pages = randn(2, 9, 20), randn(2, 9, 12), randn(3, 2, 4, 9, 20)
    expected = pages.clone()
    expected[[2, 0], 0, [1, 3]], expected[[2, 0], 1, [1, 3], :, :12] = k, v
    store_kv(k, v, pages[:, 0], pages[:, 1, ..., :12], torch.tensor([9, 3], dtype=torch.int32, device=device))
    assert torch.equal(pages, expected)


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float8_e5m2, 57344), (torch.float8_e4m3fn, 448)], ids=str)
def test_fp8_pools_saturate(device, dtype, largest):
    k = torch.tensor([[[1e6, -1e6, 0.75, -3.0]]], device=device)
    pools = torch.zeros(2, 1, 1, 1, 4, device=device).to(dtype)
    store_kv(k, k, *pools, torch.zeros(1, dtype=torch.int32, device=device))
    assert pools.float().flatten().tolist() == [largest, -largest, 0.75, -3] * 2


def test_a_row_never_depends_on_its_neighbours(device):
    """Widths that are no multiple of a vector put the same element now in a loop's body, now in its tail."""
    torch.manual_seed(0)
    x, weight, cos, sin = (torch.randn(*shape, device=device) for shape in [(9, 74), (74,), (9, 74), (9, 74)])

    def layers(rows):
        q, pools = x[rows, None].clone(), torch.zeros(2, 1, 9, 1, 74, device=device)
        rope_and_store(q, q.clone(), q.clone(), cos[rows], sin[rows], *pools, torch.arange(len(q), device=device).int())
        return torch.cat([rms_norm(x[rows].clone(), weight, 1e-5), silu_and_mul(x[rows].clone()), q[:, 0]], dim=1)

    assert torch.equal(torch.cat([layers(slice(i, i + 1)) for i in range(9)]), layers(slice(9)))


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 70, 1100), (40, 33, 64), (300, 20, 1024)])
def test_packed_linear(randn, invariant, rows, width, depth):
    x, weight, bias = randn(1, rows, depth), randn(width, depth), randn(width)
    layer = PackedLinear(weight, bias, invariant=invariant)
    assert_near(layer(x), F.linear(x.double(), weight.double(), bias.double()))
    assert layer(x[:, :0]).shape == (1, 0, width)


@pytest.mark.parametrize("scale", [1, 1e-7, 1e6])
def test_weights_from_a_16_bit_checkpoint_keep_float32_accuracy(scale):
    torch.manual_seed(0)
    x, weight = torch.randn(10, 200), (torch.randn(50, 200) * scale).bfloat16().float()
    assert_near(PackedLinear(weight)(x), x.double() @ weight.double().T)


def test_invariant_linear_ignores_the_batch(randn, device, ordered_dot):
    shapes = [(100, 72), (4096, 4096), (28672, 512)] if device == "cuda" else [(60, 1024)]
    counts = [1, 2, 7, 17, 33, 65, 130, 257] if device == "cuda" else [1, 2, 17]
    for width, depth in shapes:
        x, layer = randn(counts[-1] + 250, depth), PackedLinear(randn(width, depth), randn(width), invariant=True)
        whole = layer(x)
        for count in counts:
            assert torch.equal(layer(x[5 : 5 + count]), whole[5 : 5 + count])
