from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from structgen_kernels import StateBatch, causal_conv, gated_delta
from tests.kernels.closeness import assert_near

# Each sequence's tokens, how many of them are kept, its source and its target.
MIXES = {
    "decoding": [(1, 1, 1, 1), (1, 1, 0, 2), (1, 1, 3, 4), (0, 1, 5, 5)],
    "drafts": [(4, 1, 1, 1), (0, 1, 6, 6), (2, 2, 3, 2), (5, 3, 3, 4)],
    "prompts": [(1, 1, 2, 2), (150, 150, 0, 1), (0, 1, 6, 6), (64, 64, 3, 4), (2, 2, 3, 5)],
    "long guesses": [(140, 70, 1, 1), (30, 1, 2, 3), (40, 37, 4, 4)],
    "nothing": [(0, 1, 1, 1)],
}
ROWS, PADDING = 7, 3


def state_batch(mix, device):
    lengths, kept, sources, targets = zip(*mix, strict=True)
    columns = [0, *accumulate(lengths)], sources, targets, kept
    return StateBatch(*(torch.tensor(column, dtype=torch.int32, device=device) for column in columns))


class Conv:
    def __init__(self, randn, tokens, width=4, silu=True):
        self.inputs = [randn(tokens, 50)[:, 6:46]]
        self.weight, self.bias, self.silu = randn(40, width), None if silu else randn(40), silu
        self.states = randn(ROWS, width - 1, 40)

    def run(self, inputs, states, batch, **options):
        return causal_conv(*inputs, self.weight, self.bias, states, batch, silu=self.silu, **options)

    def exact_step(self, state, x):
        window = torch.cat([state, x[None]])
        y = (window * self.weight.T).sum(0)
        return window[1:], F.silu(y) if self.silu else y + self.bias


class Delta:
    def __init__(self, randn, tokens, key_dim=24, value_dim=20):
        q, k, v, a, b = randn(tokens, 2 * key_dim + 2 * value_dim + 4).split([key_dim, key_dim, 2 * value_dim, 2, 2], 1)
        self.inputs = [q[:, None], k[:, None], v.unflatten(1, (2, -1)), a, b]
        self.a_log, self.dt_bias = q.new_tensor([-4, 0.5]), randn(2)  # One head remembers long, and one forgets soon.
        self.states = randn(ROWS, 2, key_dim, value_dim).float()

    def run(self, inputs, states, batch, **options):
        return gated_delta(*inputs, self.a_log, self.dt_bias, states, batch, **options)

    def exact_step(self, state, q, k, v, a, b):
        q, k = (x[0] / (x.square().sum() + 1e-6).sqrt() for x in (q, k))
        state = state * torch.exp(-self.a_log.double().exp() * F.softplus(a + self.dt_bias))[:, None, None]
        state = state + k[:, None] * (b.sigmoid()[:, None] * (v - k @ state))[:, None]
        return state, q @ state / len(q) ** 0.5


def check(layer, mix, device, **options):
    before, expected_states, expected, start = layer.states.double(), layer.states.double(), [], 0
    out = layer.run(layer.inputs, layer.states, state_batch(mix, device), **options)
    for length, kept, source, target in mix:
        state = before[source]
        for done in range(1, length + 1):
            state, y = layer.exact_step(state, *(x[start + done - 1].double() for x in layer.inputs))
            expected.append(y.flatten())
            if done == kept:
                expected_states[target] = state
        start += length
    assert out.isfinite().all()
    if expected:
        assert_near(out[:start].flatten(1), torch.stack(expected))
    assert_near(layer.states.flatten(1).to(out.dtype), expected_states.flatten(1))
    untouched = sorted(set(range(ROWS)) - {target for length, _, _, target in mix if length})
    assert torch.equal(layer.states[untouched].double(), before[untouched])


def tokens_of(mix):
    return sum(length for length, *_ in mix) + PADDING


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
@pytest.mark.parametrize("kind", [Conv, Delta])
def test_outputs_and_states_follow_the_recurrence(randn, device, kind, mix):
    check(kind(randn, tokens_of(mix)), mix, device)


def test_a_narrow_convolution_with_a_bias_and_no_activation(randn, device):
    check(Conv(randn, tokens_of(MIXES["drafts"]), width=3, silu=False), MIXES["drafts"], device)


def test_a_prompt_of_one_repeated_key_is_solved_stably(randn, device):
    layer = Delta(randn, 70)
    _, k, _, a, b = layer.inputs
    k[:], a[:], b[:] = k[0].clone(), -9, 9
    check(layer, [(70, 70, 1, 1)], device)


@pytest.mark.parametrize("kind", [Conv, Delta])
def test_invariant_results_are_the_same_in_any_batch_and_chunking(randn, device, kind):
    layer = kind(randn, 24)
    states = layer.states.clone()
    whole = layer.run(layer.inputs, states, state_batch([(24, 24, 1, 2)], device), invariant=True)
    done = 0
    for others, length, kept in [(0, 1, 1), (3, 6, 2), (1, 18, 18), (2, 3, 3)]:
        inputs = [torch.cat([x[:others], x[done : done + length]]) for x in layer.inputs]
        batch = state_batch([(others, 1, 3, 3), (length, kept, 1, 1)], device)
        assert torch.equal(layer.run(inputs, layer.states, batch, invariant=True)[others:], whole[done : done + length])
        done += kept
    assert torch.equal(layer.states[1], states[2])
    check(kind(randn, tokens_of(MIXES["drafts"])), MIXES["drafts"], device, invariant=True)
