"""Images in prompts: from pictures to placeholder tokens and pixel arrays. This is front-end work."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps
from PIL.Image import Image

from structgen.models.hub import described_in, explained, find_file, read_json
from structgen.models.image_formats import (
    Gemma3Format,
    Gemma4Format,
    ImageFormat,
    ImageRun,
    ProcessorFormat,
    QwenFormat,
)

logger = logging.getLogger(__name__)

# transformers' classes. SmolVLM2's own processor is Idefics3's plus video, for which it demands further packages.
_WHOLE_PROCESSORS = {"idefics3": "AutoProcessor", "llava": "AutoProcessor", "smolvlm": "Idefics3Processor"}
_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_IMAGE_PROCESSORS = {
    "gemma3": "Gemma3ImageProcessorPil",
    "gemma4": "Gemma4ImageProcessorPil",
    **dict.fromkeys(_QWEN, "Qwen2VLImageProcessorPil"),
}
IMAGE_FAMILIES = frozenset(_WHOLE_PROCESSORS | _IMAGE_PROCESSORS)


@dataclass(frozen=True)
class PromptImage:
    """One image of a prompt, ready for the vision encoder."""

    digest: str  # Of the content; equal digests give equal embeddings.
    positions: list[int]  # Its placeholder tokens in the prompt.
    pixels: dict[str, np.ndarray] = field(compare=False, repr=False)  # By the vision encoder's argument names.
    both_ways: bool = False  # Its tokens see its later ones in some layers, so no chunk may end inside it.
    # [3, len(positions)] int32: each placeholder's time, row and column for RoPE, less the position of the first.
    rope_offsets: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def rope_shift(self) -> int:
        """What the image adds to the RoPE position of each later token, beyond one for each of its own."""
        return 0 if self.rope_offsets is None else int(self.rope_offsets.max()) + 1 - len(self.positions)


class ProcessedImage(NamedTuple):
    """An image that has no place in a prompt yet."""

    digest: str
    run: ImageRun


class ImageEncoder:
    """Expands each image placeholder of a prompt as the model's own processor does. Thread-safe."""

    def __init__(self, image_format: ImageFormat, tokenizer: Any, chat_template: str | None) -> None:
        self._format = image_format
        self.chat_template = chat_template  # It takes {"type": "image"} content parts.
        self.placeholder_id = image_format.placeholder_id
        self.placeholder: str = tokenizer.convert_ids_to_tokens(self.placeholder_id)

    def process(self, image: Image) -> ProcessedImage:
        """Raises ValueError if the image cannot be used."""
        image = _upright_rgb(image)
        try:
            return ProcessedImage(_digest(image), self._format.process(image))
        except Exception as error:  # Processors fail in many ways on odd sizes.
            raise ValueError(f"the model cannot take a {image.width}x{image.height} image: {error}") from error

    def expand(
        self, prompt_ids: Sequence[int], images: Sequence[ProcessedImage]
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Return the ids to run and their images. Raises ValueError unless each image has one placeholder."""
        places = [at for at, token in enumerate(prompt_ids) if token == self.placeholder_id]
        if len(places) != len(images):
            raise ValueError(f"the prompt has {len(places)} {self.placeholder} placeholders for {len(images)} images")
        ids, *texts = (list(prompt_ids[last + 1 : at]) for last, at in pairwise([-1, *places, len(prompt_ids)]))
        placed = []
        for (digest, run), text in zip(images, texts, strict=True):
            ids, after = self._format.frame(ids, text)
            positions = [at for at, token in enumerate(run.ids, len(ids)) if token == self._format.feature_id]
            placed.append(PromptImage(digest, positions, run.pixels, self._format.both_ways, run.rope_offsets))
            ids += run.ids + after
        return ids, tuple(placed)


def load_image_encoder(
    path: str, tokenizer: Any, max_tokens: int, *, revision: str | None = None, trust_remote_code: bool = False
) -> ImageEncoder | None:
    """Return the model's image encoder, or None if it takes no images. See QwenFormat for `max_tokens`."""
    with explained("the image processor", path):
        family = (read_json(path, "config.json", revision) or {}).get("model_type")
        if family not in IMAGE_FAMILIES:
            return None
        import transformers

        folder = described_in(path, revision)
        if family in _WHOLE_PROCESSORS:
            loader = getattr(transformers, _WHOLE_PROCESSORS[family])
            whole = loader.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
            return ImageEncoder(ProcessorFormat(whole), whole.tokenizer, whole.chat_template)
        config = transformers.AutoConfig.from_pretrained(folder, revision=revision)
        settings, _ = transformers.ProcessorMixin.get_processor_dict(folder, revision=revision)
        if lack := _lack(config, tokenizer, settings, find_file(path, "preprocessor_config.json", revision)):
            logger.warning("%r serves text only, since %s.", path, lack)
            return None
        processor = getattr(transformers, _IMAGE_PROCESSORS[family]).from_pretrained(folder, revision=revision)
        return ImageEncoder(
            _format_of(config, processor, tokenizer, max_tokens), tokenizer, settings.get("chat_template")
        )


def _lack(config: Any, tokenizer: Any, settings: dict[str, Any], preprocessor_file: Path | None) -> str | None:
    """A checkpoint that was tuned on text is often saved without what images need."""
    if config.vision_config is None:
        return "it has no vision encoder"
    if preprocessor_file is None and "image_processor" not in settings:
        return "it has no preprocessor_config.json; for images, copy that file from its base model"
    if config.image_token_id not in tokenizer.added_tokens_decoder:
        return "the tokenizer lacks its image tokens"
    return None


def _format_of(config: Any, processor: Any, tokenizer: Any, max_tokens: int) -> ImageFormat:
    match config.model_type:
        case "gemma3":
            return Gemma3Format(processor, config, tokenizer)
        case "gemma4":
            return Gemma4Format(processor, config)
    return QwenFormat(processor, config, max_tokens)


def _upright_rgb(image: Image) -> Image:
    """Turn a photograph as its camera meant, and put what is transparent on white, as a viewer shows it."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise ValueError("a TIFF file has several pages; send each page as an image of its own")
    with suppress(Exception):  # Damaged EXIF data fails in many ways, and the pixels are still good.
        image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip a 16-bit scan to white.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _digest(image: Image) -> str:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
