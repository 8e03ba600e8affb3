"""The quantised weights of a model that holds only placeholders for them."""

import logging
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from structgen.models.devices import in_words
from structgen.models.hub import explained
from structgen.models.matrices import DenseMatrix, Matrix
from structgen.models.quantized.assembly import Reader
from structgen.models.quantized.composite import join, pieces

logger = logging.getLogger(__name__)

_WORDS = {"int4": "4-bit", "int8": "5- to 8-bit", "fp4": "MXFP4", "fp8": "FP8"}


def widened_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, PackedLinear multiplies in float32 by weights that it keeps in float16, if they fit."""
    return torch.float16 if device.type == "cpu" and dtype == torch.float32 else dtype


class Unread:
    """Each is read when it is taken, so the device never holds more than a layer beside this rank's share."""

    def __init__(self, readers: dict[Tensor, Reader], path: str, dtype: torch.dtype, device: torch.device) -> None:
        self._readers, self._path, self._device = readers, path, device
        self._wide = widened_type(dtype, device)
        self._widened: Counter[str] = Counter()  # Numbers, by their kind.

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._readers

    def narrow(self, parameter: Tensor, part: Callable[[Matrix], Matrix]) -> None:
        whole = self._readers[parameter]
        self._readers[parameter] = lambda device: part(whole(device))

    def peek(self, parameter: Tensor) -> Matrix:
        with explained("the weights", self._path):
            return self._readers[parameter](self._device)

    def take(self, parameter: Tensor, quantization: str | None, rounding: Callable[[Tensor], Matrix]) -> Matrix:
        """As it is stored if the device can multiply by that, else widened; or as --quantization rounds it."""
        matrix = self.peek(parameter)
        del self._readers[parameter]
        if quantization:
            keeps = quantization == "fp8" and all(part.kind == "fp8" for part in pieces(matrix))
            if keeps and (matrix.has_product or self._device.type == "cpu"):
                return matrix
            return rounding(matrix.dense(self._wide))
        return join([part if part.has_product else self._widen(part) for part in pieces(matrix)])

    def report(self) -> None:
        """Say what was widened."""
        if numbers := self._widened.total():
            logger.warning(
                "%s has no kernel for these %s weights, so they were widened to %d bits and take %s.%s",
                self._device,
                " or ".join(_WORDS.get(kind, kind) for kind in self._widened),
                8 * self._wide.itemsize,
                in_words(numbers * self._wide.itemsize),
                " --quantization int8 would halve that." if self._device.type == "cpu" else "",
            )
        self._widened.clear()

    def _widen(self, matrix: Matrix) -> Matrix:
        self._widened[matrix.kind] += matrix.shape[0] * matrix.shape[1]
        return DenseMatrix(matrix.dense(self._wide))
