"""Where the weights of a model's linear layers are kept. Fused layers, the head and sharding reach them only here.

Where a product needs a rounded or packed copy, as on a CPU, weights are *taken over*: the module keeps a placeholder
of the right shape, and a stand-in for its `forward`, and that copy is the only one. Otherwise each stays in its module.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from structgen.models.devices import require_memory
from structgen.models.edits import StandIn
from structgen.models.experts import Experts, has_plain_experts
from structgen.models.lora_files import adaptable_layers
from structgen.models.matrices import DenseMatrix, Fp8Matrix, Int8Matrix, Matrix, Product

ALL = slice(None)
_ROUNDINGS: dict[str | None, Callable[[Tensor], Matrix]] = {
    None: DenseMatrix,
    "int8": Int8Matrix.of,
    "fp8": Fp8Matrix.of,
}


class Projections:
    """The linear layers of one model, or of one rank's share."""

    def __init__(
        self, model: Any, dtype: torch.dtype, device: torch.device, quantization: str | None, *, invariant: bool
    ) -> None:
        self.dtype = dtype
        self._device = device
        self._model = model
        self._quantization = quantization
        self.rounding = quantization  # The coarsest rounding that a product gives its input: None, "int8" or "fp8".
        self._invariant = invariant
        self._unpacked: dict[Any, Matrix] = {}  # Of the layers that were taken over.
        self._packed: list[tuple[Sequence[Any], Product]] = []
        self._unpacked_experts: dict[Any, list[Matrix]] = {}
        self._packed_experts: dict[Any, Experts] = {}
        self._emptied = False  # Whether those layers hold placeholders.

    def take_over(self) -> None:
        """Move the decoder's weights out of a model that may be in its checkpoint's type, one at a time.

        The embeddings and the head stay in that type, and all else is widened to the type that is computed in. Nothing
        that stays is a view of the checkpoint's files, which leave memory with their last packed weight.
        """
        self._hold_layers()
        placeholders = {linear.weight for linear in self._unpacked}.union(*map(_stacks, self._unpacked_experts))
        for weight in placeholders:
            # NaN, so that a family which computes with a weight behind its module's back fails the trial at start.
            weight.data = torch.tensor(torch.nan, dtype=self.dtype, device=self._device).expand(weight.shape)
        self._emptied = True
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        tables = set()
        if type(head) is nn.Linear and isinstance(embedding, nn.Embedding):
            tables = {embedding.weight, head.weight}
            # The reference is weak, since a cycle would outlive `close`.
            vars(embedding)["forward"] = StandIn(_look_up, weakref.ref(embedding), self.dtype)
            vars(head)["forward"] = StandIn(_multiply_unpacked, DenseMatrix(head.weight), head.bias)
        for tensor in {*self._model.parameters(), *self._model.buffers()} - placeholders:
            widens = tensor.is_floating_point() and tensor not in tables
            dtype = torch.promote_types(tensor.dtype, self.dtype) if widens else tensor.dtype
            tensor.data = tensor.to(self._device, dtype, copy=True)
        if hasattr(embedding, "scalar_embed_scale"):  # Gemma's, which loading rounded to the checkpoint's type.
            embedding.embed_scale.fill_(embedding.scalar_embed_scale)

    def give_back(self) -> None:
        """Leave a plain transformers model, with dense weights of the type that is computed in, for good."""
        if self._emptied:
            size = sum(parameter.numel() for parameter in self._model.parameters()) * self.dtype.itemsize
            require_memory("the model's dense weights", size, self._device, "Lower --mem-fraction-static.")
            for linears, product in self._packed:
                weights = product.unpack().split([self.shape(linear)[0] for linear in linears])
                for linear, weight in zip(linears, weights, strict=True):
                    _set_weight(linear, weight)
            for module, experts in self._packed_experts.items():
                for stack, routed in zip(_stacks(module), (experts.gate_up, experts.down), strict=True):
                    stack.data = routed.unpack().view(stack.shape)
            for parameter in self._model.parameters():
                if parameter.is_floating_point():
                    parameter.data = parameter.to(torch.promote_types(parameter.dtype, self.dtype))
            self._emptied = False
        self._packed.clear()
        self._packed_experts.clear()
        for module in self._model.modules():
            if isinstance(vars(module).get("forward"), StandIn):
                del module.forward

    def quantize_again(self) -> None:
        """After `give_back`, round the weights as they now are, if the model is quantised. The dense ones stay."""
        if self._quantization and not self._emptied:
            self._hold_layers()

    @staticmethod
    def shape(linear: Any) -> tuple[int, ...]:
        """[out, in], wherever the weight is."""
        return tuple(_weight(linear).shape)

    def matrix(self, linear: Any) -> Matrix:
        """The weight of a layer that has not been packed."""
        return self._unpacked.get(linear) or DenseMatrix(_weight(linear))

    def shard(self, linear: Any, rows: slice = ALL, columns: slice = ALL) -> None:
        """Keep only a part of a layer's weight, before it is taken over."""
        part = self.matrix(linear).shard(rows, columns)
        _set_weight(linear, part.dense(linear.weight.dtype))
        linear.out_features, linear.in_features = part.shape

    def pack(self, linears: Sequence[Any]) -> Product:
        """One product for layers that share an input, with their outputs side by side."""
        first, *others = map(self.matrix, linears)
        merged = first.merge(others) if others else first
        ends = accumulate((part.shape[0] for part in (first, *others)), initial=0)
        spans = {linear: slice(*span) for linear, span in zip(linears, pairwise(ends), strict=True)}
        product = merged.pack(_merge_biases(spans), self.dtype, invariant=self._invariant)
        if linears[0] in self._unpacked:
            self._packed.append((linears, product))
            for linear, rows in spans.items():
                del self._unpacked[linear]
                linear.forward = StandIn(_multiply, product, rows)
        elif others:  # The modules' weights become views of the merged one, so that none is held twice.
            for linear, rows in spans.items():
                _set_weight(linear, merged.select(rows).dense(self.dtype))
        return product

    def pack_experts(self, module: Any) -> Experts:
        """For a module that `has_plain_experts`."""
        held, count = self._unpacked_experts.pop(module, None), len(module.down_proj)
        matrices = held or [DenseMatrix(stack.detach().flatten(0, 1)) for stack in _stacks(module)]
        gate_up, down = (matrix.pack_experts(count, self.dtype, invariant=self._invariant) for matrix in matrices)
        experts = Experts(gate_up, down, count, self._invariant)
        if held:
            self._packed_experts[module] = experts
            module.forward = StandIn(experts)
        return experts

    def pack_the_rest(self) -> None:
        """Pack each layer that was taken over and that no fused layer has merged."""
        for linear in list(self._unpacked):
            self.pack([linear])
        for module in list(self._unpacked_experts):
            self.pack_experts(module)

    def pack_head(self, head: Any) -> Product:
        """A product for the head, whose own weight stays for `matrix`. FP8 is too coarse for logits."""
        matrix = DenseMatrix(_weight(head)) if self._quantization == "fp8" else self._stored(_weight(head))
        return matrix.pack(head.bias, self.dtype, invariant=self._invariant)

    def _hold_layers(self) -> None:
        for linear in adaptable_layers(self._model).values():
            if type(linear) in (nn.Linear, Conv1D) and "forward" not in vars(linear):
                matrix = self._unpacked[linear] = self._stored(_weight(linear))
                linear.forward = StandIn(_multiply_unpacked, matrix, linear.bias)
        for module in self._model.get_decoder().modules():
            if has_plain_experts(module) and "forward" not in vars(module):
                self._unpacked_experts[module] = [
                    self._stored(stack.detach().flatten(0, 1)) for stack in _stacks(module)
                ]
                module.forward = StandIn(_skip_experts)

    def _stored(self, weight: Tensor) -> Matrix:
        return _ROUNDINGS[self._quantization](weight.to(self._device))


def _look_up(embedding: weakref.ref[Any], dtype: torch.dtype, ids: Tensor) -> Tensor:
    module: Any = embedding()
    if hasattr(module, "scalar_embed_scale"):  # Its own method would scale in the table's type.
        return F.embedding(ids, module.weight).to(dtype) * module.embed_scale.to(dtype)
    return type(module).forward(module, ids).to(dtype)


def _multiply_unpacked(matrix: Matrix, bias: Tensor | None, x: Tensor) -> Tensor:
    """Slow, and only for the passes at start."""
    return F.linear(x, matrix.dense(x.dtype), bias)


def _skip_experts(x: Tensor, *_routes: Tensor) -> Tensor:
    """For the survey at start, which reads only shapes."""
    return torch.zeros_like(x)


def _stacks(experts: Any) -> tuple[Tensor, Tensor]:
    return experts.gate_up_proj, experts.down_proj


def _multiply(product: Product, rows: slice, x: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():  # Bypass InvariantMode: our kernels have their own invariant form.
        return product(x)[..., rows].contiguous()


def _weight(linear: Any) -> Tensor:
    weight = linear.weight.detach()
    return weight.T if isinstance(linear, Conv1D) else weight


def _set_weight(linear: Any, weight: Tensor) -> None:
    linear.weight.data = weight.T.contiguous() if isinstance(linear, Conv1D) else weight


def _merge_biases(spans: dict[Any, slice]) -> Tensor | None:
    """Join the layers' biases, and make each a view of the result."""
    biases = [linear.bias for linear in spans]
    if biases[0] is None or len(biases) == 1:
        return biases[0]
    merged = torch.cat(biases)
    for bias, rows in zip(biases, spans.values(), strict=True):
        bias.data = merged[rows]
    return merged
