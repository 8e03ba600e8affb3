from dataclasses import replace

import pytest
import torch

from structgen_kernels import dispatch
from tests.kernels.recurrent_cases import Conv, Delta, check, exact, state_batch
from tests.kernels.test_gpu_only import captured

DECODING = [(1, 1, 1, 1), (1, 1, 0, 2), (1, 1, 3, 4), (0, 1, 5, 5)]
DRAFTS = [(4, 1, 1, 1), (0, 1, 6, 6), (2, 2, 3, 2), (5, 3, 3, 4)]
PROMPTS = [(1, 1, 2, 2), (131, 129, 0, 1), (0, 40, 6, 6), (64, 64, 3, 4), (33, 32, 3, 5)]
PADDING = 3


@pytest.fixture
def quick_on_prompts(dtype):
    if dtype == torch.float32 and dispatch.uses_triton(torch.empty(0)):
        pytest.skip("float32 goes token by token, which takes the interpreter too long")


def padded(mix):
    return sum(length for length, *_ in mix) + PADDING


@pytest.mark.parametrize("mix", [DECODING, DRAFTS], ids=["decoding", "drafts"])
@pytest.mark.parametrize("kind", [Conv, Delta])
def test_short_sequences_follow_the_recurrence(randn, kind, mix):
    check(kind(randn, padded(mix)), mix)


@pytest.mark.parametrize("kind", [Conv, Delta])
def test_prompts_follow_the_recurrence(randn, quick_on_prompts, kind):
    check(kind(randn, padded(PROMPTS)), PROMPTS)


def test_guesses_that_fill_several_chunks_leave_no_trace():
    check(Delta(torch.randn, 140), [(140, 3, 1, 1)])


@pytest.mark.parametrize("kind", [Conv, Delta])
def test_a_step_of_padding_touches_no_state(randn, device, kind):
    layer = kind(randn, 33)
    before = layer.states.clone()
    assert layer.run(layer.inputs, layer.states, state_batch([(0, 1, 1, 2)], device)).isfinite().all()
    assert torch.equal(layer.states, before)


def test_a_wide_convolution_with_three_taps_a_bias_and_no_activation(randn):
    check(Conv(randn, padded(DRAFTS), channels=600, width=3, silu=False), DRAFTS)


def test_several_key_heads_and_wide_values(randn, quick_on_prompts):
    check(Delta(randn, 34, key_heads=2, value_dim=36), [(33, 33, 1, 2), (1, 1, 3, 3)])


def test_programs_take_sequences_by_turns(randn, quick_on_prompts, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("structgen_kernels.recurrent_triton.STEP_SEQS", 2)
    monkeypatch.setattr("structgen_kernels.recurrent_chunks_triton.SCAN_SEQS", 1)
    mix = [(32, 32, 1, 1), (1, 1, 2, 2), (40, 39, 3, 3), (2, 1, 4, 4)]
    check(Delta(randn, padded(mix)), mix)


def test_a_prompt_of_one_repeated_key_is_solved_stably(randn, quick_on_prompts, device, dtype):
    """Each write undoes the last, so a chunk's rounding errors add up; but they must not multiply."""
    layer, mix = Delta(randn, 70), [(70, 70, 1, 1)]
    q, k, _, a, b = layer.inputs
    q[:], k[:], a[:], b[:] = k[0].clone(), k[0].clone(), -9, 9
    expected, _ = exact(layer, mix)
    out = layer.run(layer.inputs, layer.states, state_batch(mix, device)).flatten(1)
    assert (out - expected).norm() < 32 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("kind", [Conv, Delta])
def test_invariant_results_are_the_same_in_any_batch_and_chunking(randn, quick_on_prompts, device, kind):
    layer = kind(randn, 32)
    layer.inputs = [x.contiguous() for x in layer.inputs]
    whole, done = check(layer, [(32, 32, 1, 2)], invariant=True), 0
    for others, length, kept in [(0, 1, 1), (3, 4, 2), (1, 26, 26), (2, 3, 3)]:
        inputs = [torch.cat([x[:others], x[done : done + length]]) for x in layer.inputs]
        batch = state_batch([(others, 1, 3, 3), (length, kept, 1, 1)], device)
        assert torch.equal(layer.run(inputs, layer.states, batch, invariant=True)[others:], whole[done : done + length])
        done += kept
    assert torch.equal(layer.states[1], layer.states[2])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape"), [(Conv, {"channels": 8192}), (Delta, {"key_heads": 16, "key_dim": 128, "value_dim": 128})]
)
def test_one_graph_serves_any_mix_at_a_real_shape(kind, shape, invariant):
    layer = kind(lambda *size: torch.randn(size, device="cuda", dtype=torch.bfloat16), 256, **shape)
    idle = [(0, 1, 0, 0)] * 64
    batch = state_batch(idle, "cuda")
    graph, out = captured(lambda: layer.run(layer.inputs, layer.states, replace(batch, memo={}), invariant=invariant))
    for mix in (DECODING, PROMPTS, DRAFTS, [(256, 256, 1, 1)]):
        fresh = state_batch(mix + idle[len(mix) :], "cuda")
        for name in ("query_start", "sources", "targets", "kept"):
            getattr(batch, name).copy_(getattr(fresh, name))
        out.fill_(torch.nan)
        check(layer, mix, lambda: graph.replay() or out)
