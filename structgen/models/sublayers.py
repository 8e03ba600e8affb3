"""The parts of a fused layer: norms, projections with their adapters, and the two kinds of MLP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from structgen.models.invariant import sigmoid
from structgen.models.lora import Adapters
from structgen.models.parallel.sharding import Shard
from structgen.models.projections import Projections
from structgen_kernels import PackedLinear, rms_norm, silu_and_mul
from structgen_kernels.experts import choose_experts
from structgen_kernels.fp8 import Fp8Rows, gate_rounded, rms_norm_rounded, round_rows
from structgen_kernels.layers import gelu_and_mul, sigmoid_gate
from structgen_kernels.linear_fp8 import Fp8Linear


@dataclass(frozen=True)
class Parts:
    """What a model's sublayers are built from."""

    projections: Projections
    adapters: Adapters
    shard: Shard | None
    invariant: bool
    is_gemma: bool  # Its norms' weights are stored less one, and its activation is GELU.
    is_hybrid_qwen: bool  # Its norms' weights are stored so too, and its attention has a gate.

    def norm(self, module: Any) -> "Norm":
        weight = module.weight.detach()
        if self.is_gemma or self.is_hybrid_qwen:
            return Norm(1 + weight.float(), module.eps)
        return Norm(weight, module.variance_epsilon)

    def whole(self, module: nn.Module, output: Tensor) -> Tensor:
        """A module's output, summed over the ranks if each has a part of it."""
        return self.shard.group.sum(output) if self.shard and module in self.shard.summed else output


class Norm(NamedTuple):
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None = None, rounded: bool = False) -> Any:
        """As `rms_norm`. The result is Fp8Rows if it is to be `rounded`."""
        return (rms_norm_rounded if rounded else rms_norm)(x, self.weight, self.eps, residual)


class Projection:
    """Linear layers that share an input, as one matrix product."""

    def __init__(self, linears: Sequence[Any], parts: Parts) -> None:
        self._product: Any = parts.projections.pack(linears)
        self._low_rank = parts.adapters.stack(linears)
        self._parts, self._module = parts, linears[0]
        self.takes_rounded = isinstance(self._product, Fp8Linear) and self._low_rank is None

    def __call__(self, x: Tensor | Fp8Rows, adapters: Tensor | None) -> Tensor:
        y = self._product(x)
        if adapters is not None and self._low_rank is not None:
            assert isinstance(x, Tensor)
            y += self._low_rank(x, adapters)
        return self._parts.whole(self._module, y)

    def gated(self, x: Tensor | Fp8Rows, gelu: bool) -> Tensor | None:
        """Its result through an MLP's gate, where one kernel does both."""
        may_fuse = self._low_rank is None and isinstance(self._product, PackedLinear | Fp8Linear)
        return self._product.gated(x, gelu) if may_fuse else None


class GatedMlp:
    def __init__(self, mlp: Any, parts: Parts) -> None:
        self._gate_up = Projection(children(mlp, "gate_up_proj", "gate_proj", "up_proj", "w1", "w3"), parts)
        self._down = Projection([child(mlp, "down_proj", "w2")], parts)
        self._gelu, self._invariant = parts.is_gemma, parts.invariant
        self.takes_rounded = self._gate_up.takes_rounded

    def __call__(self, x: Tensor | Fp8Rows, adapters: Tensor | None) -> Tensor:
        if self.takes_rounded and isinstance(x, Tensor):  # A shared expert's, since the router needs it whole.
            x = round_rows(x)
        if (inner := self._gate_up.gated(x, self._gelu)) is not None:
            return self._down(inner, adapters)
        gate_up = self._gate_up(x, adapters)
        if self._down.takes_rounded:
            return self._down(gate_rounded(gate_up, gelu=self._gelu), adapters)
        return self._down((gelu_and_mul if self._gelu else silu_and_mul)(gate_up, invariant=self._invariant), adapters)


class MixtureMlp:
    """A router with its experts, and perhaps a shared one that all tokens take behind a gate."""

    takes_rounded = False  # A rounded input would change which experts are chosen.

    def __init__(self, mlp: Any, parts: Parts) -> None:
        self._router = PackedLinear(mlp.gate.weight, invariant=parts.invariant)
        self._count, self._renormalise = mlp.gate.top_k, getattr(mlp.gate, "norm_topk_prob", True)
        self._sigmoid_scale = getattr(mlp.gate, "routed_scaling_factor", None)
        self._choice_bias = getattr(mlp, "expert_bias", None)
        self._experts = parts.projections.pack_experts(mlp.experts)
        self._parts, self._module = parts, mlp.experts
        self._shared: tuple[GatedMlp, Projection] | None = None
        if hasattr(mlp, "shared_expert"):
            self._shared = GatedMlp(mlp.shared_expert, parts), Projection([mlp.shared_expert_gate], parts)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        y = self._parts.whole(self._module, self._experts(x, *self._route(self._router(x))))
        if self._shared:
            shared, gate = self._shared
            y += sigmoid_gate(shared(x, adapters)[:, None], gate(x, adapters)[:, None])[:, 0]
        return y

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self._sigmoid_scale is None:
            return choose_experts(logits, self._count, renormalise=self._renormalise)
        # LFM2 scores each expert apart. A bias sways which are chosen, but not their weights.
        scores = sigmoid(logits.float())
        swayed = scores if self._choice_bias is None else scores + self._choice_bias
        chosen, _ = choose_experts(swayed, self._count, renormalise=False)
        weights = scores.gather(1, chosen.long())
        if self._renormalise:
            weights /= weights.sum(1, keepdim=True) + 1e-6
        return chosen, weights.mul_(self._sigmoid_scale)


def children(module: nn.Module, *names: str) -> list[Any]:
    """Those of these that the module has."""
    return [getattr(module, name) for name in names if hasattr(module, name)]


def child(module: nn.Module, *names: str) -> Any:
    """The first of these that the module has, since families name one part differently."""
    return children(module, *names)[0]
