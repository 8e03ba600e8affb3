"""Where the weights of a model's linear layers are kept. Fused layers, the head and sharding reach them only here.

Where a product needs a rounded or packed copy, as on a CPU, weights are *taken over*: the module keeps a placeholder
of the right shape, and a stand-in for its `forward`, and that copy is the only one. Otherwise each stays in its module.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from structgen.models import forwards
from structgen.models.devices import require_memory
from structgen.models.edits import StandIn
from structgen.models.experts import Experts, has_stacked_experts, set_stack, stack_rows, stack_shape, stacks
from structgen.models.lora_files import adaptable_layers
from structgen.models.matrices import DenseMatrix, Fp8Matrix, Int8Matrix, Matrix, Product, own_copy, placeholder
from structgen.models.quantized.composite import join, pieces
from structgen.models.quantized.unread import Unread

ALL = slice(None)
_ROUNDINGS: dict[str | None, Callable[[Tensor], Matrix]] = {
    None: DenseMatrix,
    "int8": Int8Matrix.of,
    "fp8": Fp8Matrix.of,
}


class Projections:
    """The linear layers of one model, or of one rank's share."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        quantization: str | None,
        *,
        invariant: bool,
        unread: Unread | None = None,
    ) -> None:
        self.dtype = dtype
        self._device = device
        self._model = model
        self._quantization = quantization
        self.rounding = quantization  # The coarsest rounding that a product gives its input: None, "int8" or "fp8".
        self._invariant = invariant
        self._unread = unread or Unread({}, "", dtype, device)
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
        self._unread.report()
        placeholders = {linear.weight for linear in self._unpacked}.union(*map(stacks, self._unpacked_experts))
        for weight in placeholders:
            weight.data = placeholder(weight.shape, self.dtype, self._device)
        self._emptied = True
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        tables = set()
        if type(head) is nn.Linear and isinstance(embedding, nn.Embedding):
            tables = {embedding.weight, head.weight}
            # The reference is weak, since a cycle would outlive `close`.
            vars(embedding)["forward"] = StandIn(forwards.look_up, weakref.ref(embedding), self.dtype)
            vars(head)["forward"] = StandIn(forwards.multiply_unpacked, DenseMatrix(head.weight), head.bias)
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
                for stack, routed in zip(stacks(module), (experts.gate_up, experts.down), strict=True):
                    set_stack(module, stack, routed.unpack())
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
        if linear.weight in self._unread:
            return self._unread.peek(linear.weight)
        return self._unpacked.get(linear) or DenseMatrix(_weight(linear))

    def shard(self, linear: Any, rows: slice = ALL, columns: slice = ALL) -> None:
        """Keep only a part of a layer's weight, before it is taken over."""
        part = _weight(linear)[rows, columns]
        if linear.weight in self._unread:
            self._unread.narrow(linear.weight, lambda matrix: matrix.shard(rows, columns))
        _set_weight(linear, part if linear.weight in self._unread else own_copy(part))
        linear.out_features, linear.in_features = part.shape

    def shard_experts(self, module: Any, stack: Tensor, rows: Tensor | None = None, columns: slice = ALL) -> None:
        """The same for one of a module's stacks. `rows` are those to keep of each expert, in rising order."""
        count, height, width = stack_shape(module, stack)
        kept = ALL if rows is None else (torch.arange(count)[:, None] * height + rows).flatten()

        def part(matrix: Matrix) -> Matrix:
            return matrix.select(kept).shard(ALL, columns)

        if stack in self._unread:
            self._unread.narrow(stack, part)
            shape = (count * (height if rows is None else len(rows)), len(range(width)[columns]))
            set_stack(module, stack, placeholder(shape, stack.dtype, stack.device))
        else:
            set_stack(module, stack, part(DenseMatrix(stack_rows(module, stack))).dense(stack.dtype))

    def pack(self, linears: Sequence[Any]) -> Product:
        """One product for layers that share an input, with their outputs side by side."""
        parts = [self.matrix(linear) for linear in linears]
        merged, ends = join(parts), accumulate((part.shape[0] for part in parts), initial=0)
        spans = {linear: slice(*span) for linear, span in zip(linears, pairwise(ends), strict=True)}
        product = merged.pack(_merge_biases(spans), self.dtype, invariant=self._invariant)
        if linears[0] in self._unpacked:
            self._packed.append((linears, product))
            for linear, rows in spans.items():
                del self._unpacked[linear]
                linear.forward = StandIn(forwards.multiply, product, rows)
        elif len(parts) > 1:  # The modules' weights become views of the merged one, so that none is held twice.
            for linear, rows in spans.items():
                _set_weight(linear, merged.select(rows).dense(self.dtype))
        return product

    def pack_experts(self, module: Any) -> Experts:
        """For a module that `has_stacked_experts`."""
        held, count = self._unpacked_experts.pop(module, None), len(module.down_proj)
        for stack in () if held else stacks(module):  # Laid out as our products want it, so that none is held twice.
            set_stack(module, stack, stack_rows(module, stack))
        matrices = held or [DenseMatrix(stack_rows(module, stack)) for stack in stacks(module)]
        gate_up, down = (matrix.pack_experts(count, self.dtype, invariant=self._invariant) for matrix in matrices)
        experts = Experts.of(module, gate_up, down, self._invariant)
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
                matrix = self._unpacked[linear] = self._take(linear.weight, partial(_weight, linear))
                linear.forward = StandIn(forwards.multiply_unpacked, matrix, linear.bias)
        for module in self._model.get_decoder().modules():
            if has_stacked_experts(module) and "forward" not in vars(module):
                self._unpacked_experts[module] = [
                    self._take(stack, partial(stack_rows, module, stack)) for stack in stacks(module)
                ]
                module.forward = StandIn(forwards.skip_experts)

    def _take(self, parameter: Tensor, weight: Callable[[], Tensor]) -> Matrix:
        if parameter not in self._unread:
            return self._stored(weight())
        matrix = self._unread.take(parameter, self._quantization, self._stored)
        kinds = {part.kind for part in pieces(matrix)}
        if "fp8" in kinds:
            self.rounding = "fp8"
        elif "int4" in kinds and self._device.type == "cpu":  # Int4Linear rounds to bfloat16's eight bits.
            self.rounding = self.rounding or "int8"
        return matrix

    def _stored(self, weight: Tensor) -> Matrix:
        return _ROUNDINGS[self._quantization](weight.to(self._device))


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
