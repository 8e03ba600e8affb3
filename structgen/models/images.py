"""Images in prompts: from pictures to placeholder tokens and pixel arrays. This is front-end work."""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from PIL.Image import Image

from structgen.models.hub import explained, read_json

# The families whose decoder treats image tokens like text: causal attention, and one position each.
IMAGE_FAMILIES = frozenset({"idefics3", "llava", "smolvlm"})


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


class ImageEncoder:
    """Expands each image placeholder of a prompt as the model's own processor does. Thread-safe."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._lock = threading.Lock()  # A processor reconfigures its tokenizer on each call.
        self.chat_template: str | None = processor.chat_template  # It takes {"type": "image"} content parts.
        self.placeholder: str = str(processor.image_token)
        self.placeholder_id: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)

    def expand(self, prompt_ids: Sequence[int], images: Sequence[Image]) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Return the ids to run and their images, for a prompt with one placeholder for each image.

        Raises ValueError if the counts differ or an image cannot be used.
        """
        if (count := prompt_ids.count(self.placeholder_id)) != len(images):
            raise ValueError(f"the prompt has {count} {self.placeholder} placeholders for {len(images)} images")
        ids: list[int] = []
        placed: list[PromptImage] = []
        for token in prompt_ids:
            if token != self.placeholder_id:
                ids.append(token)
                continue
            image = _upright_rgb(images[len(placed)])
            run, pixels = self._process(image)
            positions = [len(ids) + offset for offset, own in enumerate(run) if own == self.placeholder_id]
            placed.append(PromptImage(_digest(image), positions, pixels))
            ids += run
        return ids, tuple(placed)

    def _process(self, image: Image) -> tuple[list[int], dict[str, np.ndarray]]:
        try:
            with self._lock:
                output = self._processor(text=[self.placeholder], images=[image], add_special_tokens=False)
        except Exception as error:  # Processors fail in many ways on odd sizes.
            raise ValueError(f"the model cannot take a {image.width}x{image.height} image: {error}") from error
        pixels = {"pixel_values": np.asarray(output["pixel_values"], np.float32)}
        if "pixel_attention_mask" in output:
            pixels["pixel_attention_mask"] = np.asarray(output["pixel_attention_mask"]).astype(bool)
        return list(output["input_ids"][0]), pixels


def load_image_encoder(
    path: str, *, revision: str | None = None, trust_remote_code: bool = False
) -> ImageEncoder | None:
    """Return the model's image encoder, or None if it takes no images."""
    with explained("the image processor", path):
        family = (read_json(path, "config.json", revision) or {}).get("model_type")
        if family not in IMAGE_FAMILIES:
            return None
        import transformers

        # SmolVLM2's own processor is Idefics3's plus video, for which it demands further packages.
        processor = transformers.Idefics3Processor if family == "smolvlm" else transformers.AutoProcessor
        return ImageEncoder(processor.from_pretrained(path, revision=revision, trust_remote_code=trust_remote_code))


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
