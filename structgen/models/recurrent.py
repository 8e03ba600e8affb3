"""Recurrent layers over a flat batch: transformers' modules keep their weights, and our kernels mix the tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from structgen.models.attention import PagedStep
from structgen.models.edits import StandIn
from structgen.models.state_pool import StateShape
from structgen_kernels.recurrent import causal_conv, gated_delta


class RecurrentHook:
    """Switches a decoder's recurrent layers between the state pool and the `forward` that they came with.

    The stand-in that does so stays in place, so that a user's wrapper around it follows the switch.
    """

    def __init__(self, decoder: nn.Module) -> None:
        # Some layers do not pass keyword arguments on, so it is set here for the time of a pass. None in the survey.
        self.step: PagedStep | None = None
        self._decoder = decoder
        self._is_paged = False

    def shapes(self, dtype: torch.dtype) -> dict[int, list[StateShape]]:
        shapes: dict[int, list[StateShape]] = {}
        for module, mixer in self._mixers():
            channels, _, width = (module.conv if mixer is _short_conv else module.conv1d).weight.shape
            own = shapes[module.layer_idx] = [((width - 1, channels), dtype)]
            if mixer is _delta_net:
                own.append(((module.num_v_heads, module.head_k_dim, module.head_v_dim), torch.float32))
        return shapes

    def switch(self, *, paged: bool) -> None:
        self._is_paged, self.step = paged, None
        for module, mixer in self._mixers():
            vars(module).setdefault("forward", StandIn(self._forward, mixer, module))

    def _mixers(self) -> list[tuple[Any, Callable[..., Tensor]]]:
        kinds = {"GatedDeltaNet": _delta_net, "ShortConv": _short_conv}
        modules = self._decoder.modules()
        return [(each, mixer) for each in modules for end, mixer in kinds.items() if type(each).__name__.endswith(end)]

    def _forward(
        self, mixer: Callable[..., Tensor], module: Any, hidden_states: Tensor, *more: Any, **named: Any
    ) -> Any:
        if not self._is_paged:
            return type(module).forward(module, hidden_states, *more, **named)
        if self.step is None:
            return torch.zeros_like(hidden_states)
        return module.out_proj(mixer(module, hidden_states, self.step)[None])


def _short_conv(module: Any, x: Tensor, step: PagedStep) -> Tensor:
    """LFM2's: a convolution between two gates. [1, T, hidden] -> [T, hidden]"""
    before, after, values = module.in_proj(x)[0].chunk(3, dim=-1)
    return after * _convolve(module.conv, before * values, module.layer_idx, step, silu=False)


def _delta_net(module: Any, x: Tensor, step: PagedStep) -> Tensor:
    """Qwen's. [1, T, hidden] -> [T, value_dim]"""
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next interleaves the parts by head.
        *parts, gate, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
        mixed = torch.cat([part.flatten(2) for part in parts], dim=-1)
    else:
        mixed, gate, b, a = module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    mixed = _convolve(module.conv1d, mixed[0], module.layer_idx, step, silu=True)
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    q, k = (part.unflatten(1, (-1, module.head_k_dim)) for part in (q, k))
    v, states = v.unflatten(1, (-1, module.head_v_dim)), step.states.layers[module.layer_idx][1]
    assert step.batch.states is not None
    with torch._C.DisableTorchFunction():  # Bypass InvariantMode: our kernels have their own invariant form.
        mixed = gated_delta(
            q, k, v, a[0], b[0], module.A_log, module.dt_bias, states, step.batch.states, invariant=step.is_invariant
        )
    return module.norm(mixed.flatten(0, 1), gate.reshape(-1, module.head_v_dim)).view(len(mixed), -1)


def _convolve(conv: Any, x: Tensor, index: int, step: PagedStep, *, silu: bool) -> Tensor:
    states, batch = step.states.layers[index][0], step.batch.states
    assert batch is not None
    with torch._C.DisableTorchFunction():
        return causal_conv(x, conv.weight[:, 0], conv.bias, states, batch, silu=silu, invariant=step.is_invariant)
