"""Whether a model will fit, judged from its modules' shapes before any weight is fetched."""

from dataclasses import dataclass
from typing import Any

import torch

from structgen.models.devices import NARROW_DTYPES, in_words, require_memory
from structgen.models.options import ModelOptions
from structgen.models.quantized.assembly import holdable
from structgen.models.quantized.grouped import has_products
from structgen.models.quantized.scheme import Layout
from structgen_kernels.linear_fp8 import has_fp8_products

_LEAST_TOKENS = 1024  # A smaller KV pool would not hold one document with its schema.
_GPU_RESERVE = 2**30  # The core leaves at least this much out of the pool, for a step's activations and graphs.
_FOUR_BITS = Layout("int4", 128)


@dataclass(frozen=True)
class Footprint:
    skeleton: Any
    options: ModelOptions
    layouts: dict[str, Layout]  # Of the quantised weights that Projections will take, by name.
    dtype: torch.dtype
    stored_dtype: torch.dtype | None
    device: torch.device
    as_stored: bool  # As for `Checkpoint.load_packed`.

    def require(self) -> None:
        """Raise ModelError, with the ways out, unless the weights fit beside the least that serving needs."""
        what, needed = f"the weights of {self.options.model_path!r}", self.weight_bytes()
        if not (self.options.is_embedding or self.options.pool_is_sized):
            what += f" ({in_words(needed)}) and a KV pool of {_LEAST_TOKENS} tokens"
            needed += _LEAST_TOKENS * self._kv_bytes_a_token() + (_GPU_RESERVE if self.device.type == "cuda" else 0)
        require_memory(what, needed, self.device, f"Use {' or '.join(self._ways_out())}.")

    def weight_bytes(self) -> int:
        """The most that this rank holds of them."""
        options, on_gpu = self.options, self.device.type == "cuda"
        dummy, held = options.load_format == "dummy", set(holdable(self.skeleton) if options.quantization else ())
        packs = self.as_stored and (not dummy or bool(self.layouts))
        stored = 2 if self.stored_dtype in NARROW_DTYPES else 4
        if packs:
            plain = 1 if options.quantization == "int8" else 4 if options.deterministic else stored
        else:  # On a CPU, PackedLinear may keep a second copy of each weight, mostly in float16.
            plain = 6 if self.dtype == torch.float32 and not on_gpu else self.dtype.itemsize
        size = float(self.skeleton.get_input_embeddings().weight.numel() * stored if packs else 0)
        for name, parameter in self.skeleton.named_parameters():
            if name in self.layouts:
                size += parameter.numel() * self._held_bytes(self.layouts[name])
            elif on_gpu and name in held:
                size += parameter.numel() * (1 + plain * dummy)  # Dummy ones are made whole first.
            else:
                size += parameter.numel() * plain
        return int(size / options.tp_size if on_gpu and (self.layouts or not dummy) else size)

    def _held_bytes(self, layout: Layout) -> float:
        if self.options.quantization == "int8" or (self.options.quantization and self.device.type == "cuda"):
            return 1
        if has_products(layout.kind, self.device) and not self.options.quantization:
            return layout.bytes_a_number
        return 2 if self.device.type == "cpu" and not self.options.deterministic else self.dtype.itemsize

    def _kv_bytes_a_token(self) -> int:
        numbers = 0
        for name, module in self.skeleton.get_decoder().named_modules():
            if name.endswith(("k_proj", "v_proj", "kv_a_proj_with_mqa")) and hasattr(module, "weight"):
                numbers += len(module.weight) - (module.weight.shape[1] if name.endswith("qkv_proj") else 0)
            elif name.endswith(("c_attn", "query_key_value", "Wqkv")):
                numbers += max(module.weight.shape) - min(module.weight.shape)
        width = self.dtype.itemsize if self.options.kv_cache_dtype == "auto" else 1
        return numbers * width // self.options.tp_size

    def _ways_out(self) -> list[str]:
        options, ways = self.options, ["a smaller model"]
        kept_in_4_bits = any(self._held_bytes(layout) < 1 for layout in self.layouts.values())
        if not kept_in_4_bits and not options.is_embedding:
            layers = sum(self.skeleton.get_parameter(name).numel() for name in holdable(self.skeleton))
            rest = sum(parameter.numel() for parameter in self.skeleton.parameters()) - layers
            size = in_words(layers * _FOUR_BITS.bytes_a_number + 2 * rest)
            ways.append(f"an AWQ or GPTQ checkpoint of it (about {size})")
        if not kept_in_4_bits and not options.quantization:
            if self.dtype == torch.float32:
                ways.append("--quantization int8" if self.as_stored else "--dtype bfloat16")
            elif self.device.type == "cuda" and has_fp8_products(self.device) and not self.layouts:
                ways.append("--quantization fp8")
        if self.device.type == "cuda" and not options.is_embedding and torch.cuda.device_count() > options.tp_size:
            ways.append("more GPUs with --tp-size")
        return ways
