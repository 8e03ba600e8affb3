"""Random recurrent layers, each with its recurrence for one token in float64.

A *mix* lists each sequence's number of tokens, how many of them are kept, its source and its target.
"""

from itertools import accumulate

import torch
import torch.nn.functional as F

from structgen_kernels import StateBatch, causal_conv, gated_delta
from tests.kernels.closeness import assert_near

ROWS = 7


def state_batch(mix, device):
    lengths, kept, sources, targets = zip(*mix, strict=True)
    columns = [0, *accumulate(lengths)], sources, targets, kept
    return StateBatch(*(torch.tensor(column, dtype=torch.int32, device=device) for column in columns))


class Conv:
    def __init__(self, randn, tokens, channels=40, width=4, silu=True):
        self.inputs = [randn(tokens, channels + 32)[:, 16:-16]]
        self.weight, self.bias, self.silu = randn(channels, width), None if silu else randn(channels), silu
        self.states = randn(ROWS, width - 1, channels)

    def run(self, inputs, states, batch, **options):
        return causal_conv(*inputs, self.weight, self.bias, states, batch, silu=self.silu, **options)

    def exact_step(self, state, x):
        window = torch.cat([state, x[None]])
        y = (window * self.weight.T).sum(0)
        return window[1:], F.silu(y) if self.silu else y + self.bias


class Delta:
    def __init__(self, randn, tokens, key_heads=1, key_dim=24, value_dim=12):
        heads = 2 * key_heads
        q, k = randn(tokens, 2, key_heads, key_dim).unbind(1)
        self.inputs = [q, k, randn(tokens, heads, 2, value_dim)[:, :, 1], *randn(tokens, 2, heads).unbind(1)]
        # The first head remembers long, and the last forgets soon.
        self.a_log, self.dt_bias = torch.linspace(-4, 0.5, heads).to(q), randn(heads)
        self.states = randn(ROWS, heads, key_dim, value_dim).float()

    def run(self, inputs, states, batch, **options):
        return gated_delta(*inputs, self.a_log, self.dt_bias, states, batch, **options)

    def exact_step(self, state, q, k, v, a, b):
        q, k = ((x / (x.square().sum(1, True) + 1e-6).sqrt()).repeat_interleave(2, 0)[:, None] for x in (q, k))
        state = state * torch.exp(-self.a_log.double().exp() * F.softplus(a + self.dt_bias))[:, None, None]
        state = state + k.mT * b.sigmoid()[:, None, None] * (v[:, None] - k @ state)
        return state, q @ state / q.shape[-1] ** 0.5


def exact(layer, mix):
    """The sequences' outputs, [tokens, n], and the pool after the step."""
    states, outputs = layer.states.double(), []
    for length, kept, source, target in mix:
        state = layer.states[source].double()
        for done in range(1, length + 1):
            state, y = layer.exact_step(state, *(x[len(outputs)].double() for x in layer.inputs))
            outputs.append(y.flatten())
            if done == kept:
                states[target] = state
    return torch.stack(outputs), states


def check(layer, mix, run=None, **options):
    expected, states = exact(layer, mix)
    out = run() if run else layer.run(layer.inputs, layer.states, state_batch(mix, states.device), **options)
    assert out.isfinite().all()
    assert_near(out[: len(expected)].flatten(1), expected)
    assert_near(layer.states.flatten(1).to(out.dtype), states.flatten(1))
    untouched = sorted(set(range(ROWS)) - {target for length, _, _, target in mix if length})
    assert torch.equal(layer.states[untouched].double(), states[untouched])
    return out
