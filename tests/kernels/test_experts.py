import pytest
import torch

from structgen.models.matrices import DenseMatrix, Fp8Matrix
from structgen_kernels.experts import Routes, choose_experts, sum_pairs
from structgen_kernels.fp8 import round_rows
from tests.kernels.closeness import assert_near

EXPERTS, COUNT = 6, 3


@pytest.mark.parametrize("renormalise", [False, True])
def test_the_likeliest_experts_are_chosen_and_of_equals_the_first(device, renormalise):
    logits = torch.tensor([[0.0, 2, 1, 2, -1, 1], [-9, -8, -7, -6, -5, -4]], device=device)
    chosen, weights = choose_experts(logits, COUNT, renormalise=renormalise)
    assert chosen.tolist() == [[1, 3, 2], [5, 4, 3]]
    exact = logits.double().softmax(1).gather(1, chosen.long())
    assert_near(weights, exact / exact.sum(1, keepdim=True) if renormalise else exact)


def test_a_row_of_nan_still_chooses_experts_that_exist(device):
    chosen, _ = choose_experts(torch.full((1, EXPERTS), torch.nan, device=device), COUNT, renormalise=True)
    assert set(chosen[0].tolist()) <= set(range(EXPERTS))


@pytest.mark.parametrize("tokens", [1, 5, 40, 140])
@pytest.mark.parametrize("make", [DenseMatrix, Fp8Matrix.of], ids=["dense", "fp8"])
def test_each_token_meets_its_own_experts(randn, device, dtype, tokens, make):
    logits = randn(tokens, EXPERTS)
    logits[:, 2] = -9  # An expert that no token chooses.
    chosen, weights = choose_experts(logits, COUNT, renormalise=True)
    x, matrix = randn(tokens, 72), make(randn(EXPERTS * 70, 72))
    product, routes = matrix.pack_experts(EXPERTS, dtype, invariant=False), Routes(chosen, EXPERTS)
    outputs = product(x, routes)

    seen = x.double() if make is DenseMatrix else round_rows(x).widen(torch.float64)
    exact = torch.einsum("tkoi,ti->tko", matrix.dense(torch.float64).view(EXPERTS, 70, 72)[chosen.long()], seen)
    coarse = device == "cuda" and make is not DenseMatrix
    assert_near(outputs.bfloat16() if coarse else outputs, exact.flatten(0, 1))
    assert torch.equal(product(x.repeat_interleave(COUNT, 0), routes), outputs)
    assert_near(sum_pairs(outputs, weights), (outputs.double().view(exact.shape) * weights[:, :, None]).sum(1))
