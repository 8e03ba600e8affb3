"""From a folder or Hub id to a transformers model."""

import copy
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor

from structgen.models.converters import BUILT_IN
from structgen.models.devices import NARROW_DTYPES, choose_dtype, in_words
from structgen.models.errors import ModelError
from structgen.models.hub import described_in, explained, read_json, read_tensors
from structgen.models.images import IMAGE_FAMILIES
from structgen.models.memory import Footprint
from structgen.models.options import ModelOptions
from structgen.models.precision import check_quantization, read_scheme
from structgen.models.quantized.assembly import Reader, claim_readers, holdable, layouts, stand_ins
from structgen.models.quantized.dummy import fill_at_random, random_readers
from structgen.models.quantized.scheme import Layout, Scheme
from structgen.models.quantized.unread import Unread
from structgen.models.registry import find_converter
from structgen.models.support import check_config, check_skeleton, refusal

logger = logging.getLogger(__name__)

_LOAD_FORMATS = ("auto", "safetensors", "dummy")
_NO_CONFIG = (
    "no config.json was found. Check the name, and that you have access to the model. "
    "A GGUF file is named by its path, or as REPO:FILE.gguf."
)
_SCALES = re.compile(r"\.(weight_scale(_inv|_2)?|qweight|weight_packed|SCB|absmax)$")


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
                raise ValueError(_NO_CONFIG)
            self.model_type = self._raw.get("model_type", "")
            self.converter = find_converter(self.model_type) or BUILT_IN.get(self.model_type)
            self.config = self._read_config()
            self.scheme = read_scheme(self.config, options)
            check_config(self.config, generates=not options.is_embedding)
            unstated = torch.bfloat16 if self.scheme else None  # gpt-oss's config names no type.
            self._stated_dtype = self.config.dtype or self.config.get_text_config().dtype or unstated
            self.dtype = choose_dtype(options.dtype, self._stated_dtype, device)
            self._auto_class = self._choose_auto_class()
            self.skeleton = self._build_skeleton()
        if not options.is_embedding:
            check_skeleton(self.skeleton)
        check_quantization(options, self.skeleton, self.dtype, device)

    def load(self) -> Any:
        """Return the whole model: dummy weights on the device, and real ones mapped into the CPU's memory.

        Quantised weights are widened.
        """
        model = self._load(keeps_packed=False, as_stored=False)[0]
        if self.scheme:
            size = in_words(sum(parameter.nbytes for parameter in model.parameters()))
            logger.warning("Only generation keeps %s weights packed, so these take %s.", self.scheme.name, size)
        return model

    def load_packed(self, *, as_stored: bool) -> tuple[Any, Unread]:
        """As `load`, for Projections. The model has placeholders for the quantised weights, which come beside it.

        `as_stored` is for `Projections.take_over`. It leaves 16-bit weights in their type, and so in their files.
        """
        model, readers = self._load(keeps_packed=True, as_stored=as_stored)
        by_parameter = {model.get_parameter(name): reader for name, reader in readers.items()}
        return model, Unread(by_parameter, self._path, self.dtype, self.device)

    def _load(self, *, keeps_packed: bool, as_stored: bool) -> tuple[Any, dict[str, Reader]]:
        options, readers = self._options, dict[str, Reader]()
        dummy = options.load_format == "dummy"
        packed = layouts(self.skeleton, self.scheme) if self.scheme and keeps_packed else {}
        Footprint(self.skeleton, options, packed, self.dtype, self._stated_dtype, self.device, as_stored).require()
        with explained("the weights", self._path):
            if dummy:
                model, readers = self._build_random(packed)
            elif self.scheme:
                model, readers = self._read_quantized(self.scheme, keeps=keeps_packed, as_stored=as_stored)
            else:
                model = self._read_as_stored() if as_stored else self._read_weights(self.dtype)
            if (dummy or self.converter or self.scheme) and not options.is_embedding:
                self._read_generation_config(model)
        return model.eval().requires_grad_(False), readers

    def _read_as_stored(self) -> Any:
        tensors: dict[str, Tensor] = {}
        if self.converter is None:  # A converter may compute with the weights.
            with suppress(ValueError):  # They are not in safetensors files.
                tensors = read_tensors(self._path, self._options.revision, safe_only=True)
        dtype, wide = self._stored_types(tensors)
        model = self._read_weights(dtype)
        model.load_state_dict(wide, strict=False, assign=True)
        return model

    def _stored_types(self, tensors: dict[str, Tensor]) -> tuple[torch.dtype, dict[str, Tensor]]:
        """The one 16-bit type that all have, if any, except some vectors in float32, such as Qwen3.5's rates of decay.

        The files say, since a config may be wrong.
        """
        vectors = [name for name, tensor in self.skeleton.state_dict().items() if tensor.ndim == 1 and name in tensors]
        wide = {name: tensors[name] for name in vectors if tensors[name].dtype == torch.float32}
        return _narrow_type(tensor for name, tensor in tensors.items() if name not in wide) or self.dtype, wide

    def _read_config(self) -> Any:
        if self.converter is None:
            config = transformers.AutoConfig.from_pretrained(
                described_in(self._path, self._options.revision), **self._source
            )
            config.name_or_path = self._path
            return config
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

    def _build_skeleton(self) -> Any:
        try:
            return self._build(torch.device("meta"))
        except ImportError:  # A tower that we would never run may need a package, as Gemma 3n's needs timm.
            text = self.config.get_text_config()
            serves_text = not self._options.is_embedding and self.model_type not in IMAGE_FAMILIES
            if not serves_text or text is self.config or type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise
        text.name_or_path, text.eos_token_id = (
            self._path,
            getattr(self.config, "eos_token_id", None) or text.eos_token_id,
        )
        self.config, self._auto_class = text, transformers.AutoModelForCausalLM
        return self._build(torch.device("meta"))

    def _build(self, device: torch.device) -> Any:
        trusted = self._options.trust_remote_code
        with device:
            config = copy.deepcopy(self.config)
            return self._auto_class.from_config(config, trust_remote_code=trusted, **self._model_arguments())

    def _build_random(self, packed: dict[str, Layout]) -> tuple[Any, dict[str, Reader]]:
        gpus = [self.device] if self.device.type == "cuda" else []
        seed = (self._options.random_seed or 0) % 2**64
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            if not packed:
                return self._build(self.device), {}
            model = self._build(torch.device("meta"))
            fill_at_random(model, packed, self.device)
        return model, random_readers(self.skeleton, packed, seed)

    def _read_quantized(self, scheme: Scheme, *, keeps: bool, as_stored: bool) -> tuple[Any, dict[str, Reader]]:
        tensors, claimed = scheme.read(self._path, self._options.revision, self.skeleton)
        readers = claim_readers(self.skeleton, tensors, claimed)
        dtype, wide = self._stored_types(tensors) if as_stored else (self.dtype, {})
        kept = {name: readers[name] for name in holdable(self.skeleton) if name in readers} if keeps else {}
        tensors |= stand_ins(self.skeleton, readers, kept, dtype)
        model = self._from_pretrained(dtype, tensors)
        model.load_state_dict(wide, strict=False, assign=True)
        if as_stored and dtype == torch.float32:  # Tables that were widened need not take four bytes.
            widened = {model.get_parameter(name) for name in readers.keys() - kept.keys()}
            for table in widened & {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
                table.data = table.half()
        return model, kept

    def _read_weights(self, dtype: torch.dtype) -> Any:
        if self.converter is None:
            return self._from_pretrained(dtype)
        tensors = read_tensors(self._path, self._options.revision, safe_only=self._options.load_format == "safetensors")
        return self._from_pretrained(dtype, self.converter.weights(self._raw, tensors))

    def _from_pretrained(self, dtype: torch.dtype, tensors: dict[str, Tensor] | None = None) -> Any:
        """With these tensors, or else those in the files."""
        arguments = {"config": self.config, "output_loading_info": True, **self._model_arguments(), "dtype": dtype}
        if tensors is None:
            safe_only = self._options.load_format == "safetensors"
            model, report = self._auto_class.from_pretrained(
                self._path, use_safetensors=safe_only or None, **self._source, **arguments
            )
        else:
            model, report = type(self.skeleton).from_pretrained(None, state_dict=tensors, **arguments)
        if scales := sorted(name for name in report["unexpected_keys"] if _SCALES.search(name)):
            raise ValueError(f"{scales[0]} shows quantized weights, in a format that config.json does not name")
        # transformers fills what is missing with random numbers. Embeddings never use an encoder's pooler.
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
            raise ValueError(f"{len(missing)} tensors are missing, among them {missing[0]}")
        model.config.dtype, model.config.name_or_path = self.dtype, self._path
        return model

    def _read_generation_config(self, model: Any) -> None:
        if settings := read_json(self._path, "generation_config.json", self._options.revision):
            model.generation_config.eos_token_id = settings.get("eos_token_id")


def _narrow_type(tensors: Iterable[Tensor]) -> torch.dtype | None:
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return types.pop() if len(types) == 1 and types <= NARROW_DTYPES else None
