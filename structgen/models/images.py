"""Images in prompts: from text and pictures to token ids and pixel tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PromptImage:
    """One image of a prompt, ready for the vision encoder."""

    digest: str  # Of the content; equal digests give equal embeddings.
    positions: list[int]  # Its placeholder tokens in the prompt.
    pixels: dict[str, Any] = field(compare=False, repr=False)  # The processor's arrays, by argument name.
