"""How each family writes an image into a prompt, and what its vision encoder takes.

The Qwen and Gemma families' own processors insist on video and audio parts, which need further packages. So only their
image processors are used here, in the form that needs nothing but Pillow, and the marks come from the model's config.
"""

import threading
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL.Image import Image


class ImageRun(NamedTuple):
    ids: list[int]  # What takes the placeholder's place.
    pixels: dict[str, np.ndarray]  # As in PromptImage, and so are the offsets.
    rope_offsets: np.ndarray | None = None


class ImageFormat(Protocol):
    placeholder_id: int  # A chat template writes one for each image.
    feature_id: int  # In a run, the token whose embedding is replaced.
    both_ways: bool

    def process(self, image: Image) -> ImageRun: ...

    def frame(self, before: list[int], after: list[int]) -> tuple[list[int], list[int]]:
        """The tokens on either side of an image, with the marks that belong there."""


class ProcessorFormat:
    """By the model's whole processor."""

    both_ways = False

    def __init__(self, processor: Any) -> None:
        self._processor, self._placeholder = processor, str(processor.image_token)
        self._lock = threading.Lock()  # A processor reconfigures its tokenizer on each call.
        self.placeholder_id = self.feature_id = processor.tokenizer.convert_tokens_to_ids(self._placeholder)

    def process(self, image: Image) -> ImageRun:
        with self._lock:
            output = self._processor(text=[self._placeholder], images=[image], add_special_tokens=False)
        pixels = _arrays(output)
        if "pixel_attention_mask" in output:
            pixels["pixel_attention_mask"] = np.asarray(output["pixel_attention_mask"]).astype(bool)
        return ImageRun(list(output["input_ids"][0]), pixels)

    def frame(self, before: list[int], after: list[int]) -> tuple[list[int], list[int]]:
        return before, after


class _Marked:
    """An image stands between two marks, which the prompt may have already."""

    _marks: tuple[int, int]

    def frame(self, before: list[int], after: list[int]) -> tuple[list[int], list[int]]:
        begin, end = self._marks
        return before if before[-1:] == [begin] else [*before, begin], after if after[:1] == [end] else [end, *after]


class QwenFormat(_Marked):
    """An image keeps its own size, up to `max_tokens`. Each token is a square of it, placed by its row and column."""

    both_ways = False

    def __init__(self, processor: Any, config: Any, max_tokens: int) -> None:
        self._processor = processor
        self.placeholder_id = self.feature_id = config.image_token_id
        self._marks = config.vision_start_token_id, config.vision_end_token_id
        most = max_tokens * (processor.patch_size * processor.merge_size) ** 2
        self._areas = {name: min(processor.size[name], most) for name in ("shortest_edge", "longest_edge")}

    def process(self, image: Image) -> ImageRun:
        pixels = _arrays(self._processor([image], size=self._areas), "image_grid_thw")
        frames, rows, columns = pixels["image_grid_thw"][0]
        merge = self._processor.merge_size
        offsets = np.indices((frames, rows // merge, columns // merge), np.int32).reshape(3, -1)
        return ImageRun([self.feature_id] * offsets.shape[1], pixels, offsets)


class Gemma3Format:
    """An image is squeezed into one square, and stands in a paragraph of its own."""

    both_ways = True

    def __init__(self, processor: Any, config: Any, tokenizer: Any) -> None:
        self._processor, self._tokenizer = processor, tokenizer
        self.placeholder_id, self.feature_id = config.boi_token_id, config.image_token_id
        self._ids = [self.placeholder_id, *[self.feature_id] * config.mm_tokens_per_image, config.eoi_token_id]

    def process(self, image: Image) -> ImageRun:
        return ImageRun(self._ids, _arrays(self._processor([image], do_pan_and_scan=False)))

    def frame(self, before: list[int], after: list[int]) -> tuple[list[int], list[int]]:
        (num_before, opening), (num_after, closing) = self._with_break(reversed(before)), self._with_break(after)
        return before[: len(before) - num_before] + opening, closing + after[num_after:]

    def _with_break(self, tokens: Iterable[int]) -> tuple[int, list[int]]:
        """How many of the first tokens are newlines, and those with two more. A run of them is one token."""
        texts = (self._tokenizer.decode([token]) for token in tokens)
        newlines = list(takewhile(lambda text: set(text) == {"\n"}, texts))
        return len(newlines), self._tokenizer.encode("".join(newlines) + "\n\n", add_special_tokens=False)


class Gemma4Format(_Marked):
    """An image keeps its proportions, and is scaled to the processor's budget of tokens."""

    def __init__(self, processor: Any, config: Any) -> None:
        self._processor = processor
        self.placeholder_id = self.feature_id = config.image_token_id
        self._marks = config.boi_token_id, config.eoi_token_id
        self.both_ways = config.text_config.use_bidirectional_attention == "vision"

    def process(self, image: Image) -> ImageRun:
        output = self._processor([image])
        count = int(output["num_soft_tokens_per_image"][0])
        return ImageRun([self.feature_id] * count, _arrays(output, "image_position_ids"))


def _arrays(output: Any, *names: str) -> dict[str, np.ndarray]:
    named = {name: np.asarray(output[name]) for name in names}
    return {"pixel_values": np.asarray(output["pixel_values"], np.float32), **named}
