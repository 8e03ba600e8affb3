"""Where the weights of a model's linear layers are kept. Fused layers, the head and sharding reach them only here.

On a GPU each weight stays in its module. On a CPU a product needs a packed copy, so weights are *taken over*: the
module keeps a placeholder of the right shape, and a stand-in for its `forward`, and the packed copy is the only one.
"""

import weakref
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from structgen.models.devices import require_memory
from structgen.models.edits import StandIn
from structgen.models.lora_files import adaptable_layers
from structgen.models.matrices import DenseMatrix, Int8Matrix, Matrix, Product

ALL = slice(None)


class Projections:
    """The linear layers of one model, or of one rank's share."""

    def __init__(self, model: Any, dtype: torch.dtype, quantization: str | None, *, invariant: bool) -> None:
        self.dtype = dtype
        self._model = model
        self._quantization = quantization
        self._invariant = invariant
        self._unpacked: dict[Any, Matrix] = {}  # Of the layers that were taken over.
        self._packed: list[tuple[Sequence[Any], Product]] = []
        self._emptied = False  # Whether those layers hold placeholders.

    def take_over(self) -> None:
        """Move the decoder's weights out of a model that may be in its checkpoint's type, one at a time.

        The embeddings and the head stay in that type, and all else gets the type that is computed in. Nothing that
        stays is a view of the checkpoint's files, which leave memory with their last packed weight.
        """
        self._hold_layers()
        for linear in self._unpacked:
            # NaN, so that a family which computes with a weight behind its module's back fails the trial at start.
            linear.weight.data = torch.tensor(torch.nan, dtype=self.dtype).expand(linear.weight.shape)
        self._emptied = True
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        tables = set()
        if type(head) is nn.Linear and isinstance(embedding, nn.Embedding):
            tables = {embedding.weight, head.weight}
            # The reference is weak, since a cycle would outlive `close`.
            vars(embedding)["forward"] = StandIn(_look_up, weakref.ref(embedding), self.dtype)
            vars(head)["forward"] = StandIn(_multiply_unpacked, DenseMatrix(head.weight), head.bias)
        placeholders = {linear.weight for linear in self._unpacked}
        for tensor in {*self._model.parameters(), *self._model.buffers()} - placeholders:
            widens = tensor.is_floating_point() and tensor not in tables
            tensor.data = tensor.to(self.dtype if widens else tensor.dtype, copy=True)

    def give_back(self) -> None:
        """Leave a plain transformers model, with dense weights of the type that is computed in, for good."""
        if self._emptied:
            size = sum(parameter.numel() for parameter in self._model.parameters()) * self.dtype.itemsize
            require_memory("the model's dense weights", size, torch.device("cpu"), "Use a smaller model.")
            for linears, product in self._packed:
                weights = product.unpack().split([self.shape(linear)[0] for linear in linears])
                for linear, weight in zip(linears, weights, strict=True):
                    _set_weight(linear, weight)
            for parameter in self._model.parameters():
                if parameter.is_floating_point():
                    parameter.data = parameter.to(self.dtype)
            self._emptied = False
        self._packed.clear()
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
        """Keep only a part of a layer's weight."""
        part = self.matrix(linear).shard(rows, columns)
        if linear in self._unpacked:
            self._hold(linear, part)
            _set_weight(linear, _weight(linear)[rows, columns])
        else:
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

    def pack_the_rest(self) -> None:
        """Pack each layer that was taken over and that no fused layer has merged."""
        for linear in list(self._unpacked):
            self.pack([linear])

    def pack_head(self, head: Any) -> Product:
        """A product for the head, whose own weight stays for `matrix`."""
        return self._stored(_weight(head)).pack(head.bias, self.dtype, invariant=self._invariant)

    def _hold_layers(self) -> None:
        for linear in adaptable_layers(self._model).values():
            if type(linear) in (nn.Linear, Conv1D) and "forward" not in vars(linear):
                self._hold(linear, self._stored(_weight(linear)))

    def _hold(self, linear: Any, matrix: Matrix) -> None:
        self._unpacked[linear] = matrix
        linear.forward = StandIn(_multiply_unpacked, matrix, linear.bias)

    def _stored(self, weight: Tensor) -> Matrix:
        return Int8Matrix.of(weight) if self._quantization == "int8" else DenseMatrix(weight)


def _look_up(embedding: weakref.ref[Any], dtype: torch.dtype, ids: Tensor) -> Tensor:
    module: Any = embedding()
    return type(module).forward(module, ids).to(dtype)


def _multiply_unpacked(matrix: Matrix, bias: Tensor | None, x: Tensor) -> Tensor:
    """Slow, and only for the passes at start."""
    return F.linear(x, matrix.dense(x.dtype), bias)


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
