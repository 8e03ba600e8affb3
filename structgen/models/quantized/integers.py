"""AWQ and GPTQ: whole numbers packed into 32-bit words."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from structgen.models.matrices import Matrix
from structgen.models.quantized.grouped import GroupedMatrix
from structgen.models.quantized.scheme import (
    Json,
    Layout,
    Stored,
    Tensors,
    TensorScheme,
    UnknownFormat,
    in_order,
    is_listed,
    prefixes,
    spread,
    take,
)
from structgen_kernels.grouped import GroupedWeight, join_nibbles, split_nibbles

KINDS: dict[int, str] = {4: "int4", 8: "int8"}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Of each of eight outputs in its word.
_ONES = {4: 0x11111111, 8: 0x01010101}


class Awq(TensorScheme):
    name = "AWQ"

    def __init__(self, config: Json) -> None:
        version = str(config.get("version") or config.get("checkpoint_format") or config.get("format") or "gemm")
        if version.lower() != "gemm" or config.get("backend") == "llm-awq":
            raise UnknownFormat(f"AWQ in the {'llm-awq' if version.lower() == 'gemm' else version} layout")
        if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
            raise UnknownFormat(f"{bits}-bit AWQ")
        self._group = _group_size(config.get("group_size", config.get("q_group_size", 128)))
        self._left_out = config.get("modules_to_not_convert")

    def layout(self, layer: str) -> Layout | None:
        return None if is_listed(layer, self._left_out) else Layout("int4", self._group)

    def claim(self, tensors: Tensors) -> dict[str, Stored]:
        found = {
            f"{prefix}weight": Stored(take(tensors, prefix, ("qweight", "qzeros", "scales")), self._decode)
            for prefix in prefixes(tensors, "qweight")
        }
        if scaled := prefixes(tensors, ".act.scales"):  # AutoAWQ's, in MLPs without a gate, such as GPT-NeoX's.
            raise ValueError(
                f"{scaled[0]}.act.scales scales an activation, which is not supported. "
                "Use a GPTQ checkpoint or the original one."
            )
        return found

    def _decode(self, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Matrix:
        codes, zeros = (
            unpack_words(words, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T for words in (qweight, qzeros)
        )
        return integer_matrix(4, codes, scales.T, zeros, [self._group])


class Gptq(TensorScheme):
    name = "GPTQ"

    def __init__(self, config: Json) -> None:
        version = config.get("checkpoint_format") or config.get("format") or "gptq"
        if version not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise UnknownFormat(f"GPTQ in the {'marlin' if version == 'gptq' else version} layout")
        for setting in ("rotation", "adapter"):
            if config.get(setting):
                raise UnknownFormat(f"GPTQ with {setting!r}")
        if (word := str(config.get("pack_dtype", "int32"))).removeprefix("torch.") != "int32":
            raise UnknownFormat(f"GPTQ packed into {word}")
        self._config, self._zeros_less_one = config, version == "gptq"
        self._overrides: dict[str, Json] = config.get("dynamic") or {}
        settings = [config, *(config | (own or {}) for own in self._overrides.values())]
        for own in settings:
            if own.get("bits") not in KINDS:
                raise UnknownFormat(f"{own.get('bits')}-bit GPTQ")
        self._groups = [_group_size(own.get("group_size", 128)) for own in settings]
        self.reorders = bool(config.get("desc_act") and self._groups[0] and not config.get("static_groups"))

    def layout(self, layer: str) -> Layout | None:
        settings = self._config
        for pattern, own in self._overrides.items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), layer):
                if pattern.startswith("-:"):
                    return None
                settings = settings | own
                break
        if is_listed(layer, settings.get("modules_to_not_convert")):
            return None
        return Layout(KINDS[settings["bits"]], _group_size(settings.get("group_size", 128)))

    def claim(self, tensors: Tensors) -> dict[str, Stored]:
        return {
            f"{prefix}weight": Stored(take(tensors, prefix, ("qweight", "qzeros", "scales"), ["g_idx"]), self._decode)
            for prefix in prefixes(tensors, "qweight")
        }

    def _decode(self, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None) -> Matrix:
        bits = 32 * qzeros.shape[1] // scales.shape[1]  # A layer may have another width than the config's.
        if bits not in KINDS:
            raise UnknownFormat(f"{bits}-bit GPTQ")
        zeros = unpack_words(qzeros + _ONES[bits] if self._zeros_less_one else qzeros, bits)
        # A symmetric zero is the middle code. Qwen3.5's files store it as it is, and their config does not say so.
        if self._config.get("sym", True) and zeros.min() == zeros.max():
            zeros = torch.full_like(zeros, 2 ** (bits - 1))
        return integer_matrix(bits, unpack_words(qweight.T, bits), scales.T, zeros.T, self._groups, g_idx)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """[rows, n] int32 -> [rows, n * 32 / bits] uint8, each word from its low end."""
    if words.dtype != torch.int32:
        raise UnknownFormat(f"weights packed into {words.dtype}")
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return split_nibbles(octets) if bits == 4 else octets


def integer_matrix(
    bits: int,
    codes: Tensor,  # [out, in] uint8
    scales: Tensor,  # for each group of a row, each row or the whole
    zeros: Tensor,  # like the scales, uint8
    groups: Iterable[int | None],  # the sizes that the config names
    group_of: Tensor | None = None,  # [in], each input's group
) -> Matrix:
    shape, order = (len(codes), codes.shape[1]), None
    if group_of is not None and scales.ndim == 2 and scales.shape[1] > 1:
        ranked, order = group_of.sort(stable=True)
        groups = [size := max(1, int((group_of == 0).sum()))]
        if not torch.equal(ranked.long(), torch.arange(shape[1], device=codes.device) // size):
            raise UnknownFormat("groups of unequal sizes")
        codes, order = (codes, None) if torch.equal(ranked, group_of) else (codes[:, order], order)
    blocks = [(1, group) for group in groups if group]
    packed = join_nibbles(codes) if bits == 4 else codes.contiguous()
    weight = GroupedWeight(KINDS[bits], packed, spread(scales, shape, blocks), spread(zeros, shape, blocks))
    return in_order(GroupedMatrix(weight), order)


def _group_size(stated: int | None) -> int | None:
    return stated if stated and stated > 0 else None
