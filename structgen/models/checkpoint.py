"""From a folder or Hub id to a transformers model."""

import copy
from contextlib import suppress
from typing import Any

import torch
import transformers

from structgen.models.converters import BUILT_IN
from structgen.models.devices import choose_dtype, require_memory
from structgen.models.errors import ModelError
from structgen.models.hub import explained, read_json, read_tensors
from structgen.models.lora_files import adaptable_layers
from structgen.models.options import ModelOptions
from structgen.models.precision import check_quantization, check_stored_format
from structgen.models.registry import find_converter
from structgen.models.support import check_config, check_skeleton, refusal
from structgen_kernels.linear_fp8 import has_fp8_products

_LOAD_FORMATS = ("auto", "safetensors", "dummy")
_NARROW = {torch.bfloat16, torch.float16}


class Checkpoint:
    """A model whose config has been read and found servable. No weight is fetched until `load`."""

    def __init__(self, options: ModelOptions, device: torch.device) -> None:
        if options.load_format not in _LOAD_FORMATS:
            raise ModelError(f"--load-format must be one of {', '.join(_LOAD_FORMATS)}; got {options.load_format!r}.")
        self._options = options
        self._path = options.model_path
        self._source = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
        self.device = device
        with explained("the model", self._path):
            self._raw = read_json(self._path, "config.json", options.revision)
            if self._raw is None:
                raise ValueError("no config.json was found. Check the name, and that you have access to the model.")
            self.model_type = self._raw.get("model_type", "")
            self.converter = find_converter(self.model_type) or BUILT_IN.get(self.model_type)
            self.config = self._read_config()
            check_stored_format(self.config)
            check_config(self.config, generates=not options.is_embedding)
            self.dtype = choose_dtype(options.dtype, self.config.dtype, device)
            self._auto_class = self._choose_auto_class()
            self.skeleton = self._build(torch.device("meta"))
        if not options.is_embedding:
            check_skeleton(self.skeleton)
        check_quantization(options, self.skeleton, self.dtype, device)

    def load(self, *, as_stored: bool = False) -> Any:
        """Return the whole model: dummy weights on the device, and real ones mapped into the CPU's memory.

        `as_stored` is for `Projections.take_over`. It leaves 16-bit weights in their type, and so in their files.
        """
        dummy = self._options.load_format == "dummy"
        remedy = "Use a smaller model."
        if self.dtype == torch.float32 and not self._options.quantization:
            remedy = f"Use a smaller model or {'--quantization int8' if as_stored else '--dtype bfloat16'}."
        elif self.device.type == "cuda" and not self._options.quantization and has_fp8_products(self.device):
            remedy = "Use a smaller model or --quantization fp8."
        require_memory(f"the weights of {self._path!r}", self._bytes_needed(dummy, as_stored), self.device, remedy)
        with explained("the weights", self._path):
            if dummy:
                model = self._build_random()
            else:
                model = self._read_weights(self._stored_dtype() if as_stored else self.dtype)
            if (dummy or self.converter) and not self._options.is_embedding:
                self._read_generation_config(model)
        return model.eval().requires_grad_(False)

    def _bytes_needed(self, dummy: bool, as_stored: bool) -> int:
        size = sum(parameter.nbytes for parameter in self.skeleton.parameters())
        if self.device.type == "cuda":
            if self._options.quantization:
                layers = sum(layer.weight.numel() for layer in adaptable_layers(self.skeleton).values())
                layers += sum(parameter.numel() for parameter in self.skeleton.parameters() if parameter.ndim == 3)
                size += layers if dummy else layers * (1 - self.dtype.itemsize)  # Dummy ones are made whole first.
            return size if dummy else size // self._options.tp_size
        if as_stored and not dummy:
            width = 2 if self.config.dtype in _NARROW else 4
            packed = 1 if self._options.quantization == "int8" else 4 if self._options.deterministic else width
            return size // 4 * packed + self.skeleton.get_input_embeddings().weight.numel() * width
        # PackedLinear may keep a second copy of each weight, mostly in float16.
        return size + size // 2 if self.dtype == torch.float32 else size

    def _stored_dtype(self) -> torch.dtype:
        """The one 16-bit type that all weights have, if any. The files say, since a config may be wrong."""
        if self.converter is None:  # A converter may compute with the weights.
            with suppress(ValueError):  # They are not in safetensors files.
                tensors = read_tensors(self._path, self._options.revision, safe_only=True).values()
                types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
                if len(types) == 1 and types <= _NARROW:
                    return types.pop()
        return self.dtype

    def _read_config(self) -> Any:
        if self.converter is None:
            return transformers.AutoConfig.from_pretrained(self._path, **self._source)
        try:
            config = self.converter.config(self._raw)
        except KeyError as error:
            raise ValueError(f"its config.json lacks {error}") from error
        config.name_or_path = self._path
        return config

    def _choose_auto_class(self) -> Any:
        kind = type(self.config)
        if self._options.is_embedding:
            if kind in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
                return transformers.AutoModelForTextEncoding
            return transformers.AutoModel
        if hasattr(self.config, "vision_config") and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in self._raw.get("auto_map", ()):
            return transformers.AutoModelForCausalLM
        raise refusal(self.config, "it is not a causal language model; an encoder needs --is-embedding")

    def _model_arguments(self) -> dict[str, Any]:
        # Of transformers' ways to run experts, only "eager" uses products that InvariantMode can replace.
        return {"dtype": self.dtype} | ({"experts_implementation": "eager"} if self._options.deterministic else {})

    def _build(self, device: torch.device) -> Any:
        trusted = self._options.trust_remote_code
        with device:
            config = copy.deepcopy(self.config)
            return self._auto_class.from_config(config, trust_remote_code=trusted, **self._model_arguments())

    def _build_random(self) -> Any:
        gpus = [self.device] if self.device.type == "cuda" else []
        seed = (self._options.random_seed or 0) % 2**64
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            return self._build(self.device)

    def _read_weights(self, dtype: torch.dtype) -> Any:
        arguments = {"config": self.config, "output_loading_info": True, **self._model_arguments(), "dtype": dtype}
        safe_only = self._options.load_format == "safetensors"
        if self.converter is None:
            model, report = self._auto_class.from_pretrained(
                self._path, use_safetensors=safe_only or None, **self._source, **arguments
            )
        else:
            tensors = self.converter.weights(
                self._raw, read_tensors(self._path, self._options.revision, safe_only=safe_only)
            )
            model, report = type(self.skeleton).from_pretrained(None, state_dict=tensors, **arguments)
        # transformers fills what is missing with random numbers. Embeddings never use an encoder's pooler.
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
            raise ValueError(f"{len(missing)} tensors are missing, among them {missing[0]}")
        model.config.dtype = self.dtype
        return model

    def _read_generation_config(self, model: Any) -> None:
        if settings := read_json(self._path, "generation_config.json", self._options.revision):
            model.generation_config.eos_token_id = settings.get("eos_token_id")
