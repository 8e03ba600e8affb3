"""The core's side of images: the vision encoder's features, and which layers attend both ways within an image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from structgen.models.errors import ModelError
from structgen.models.images import PromptImage


def image_features(module: Any, image: PromptImage, dtype: torch.dtype) -> Tensor:
    """[layers, len(image.positions), hidden], by the model's own encoder.

    The first entry replaces the placeholders' embeddings. Entry i + 1, which only Qwen3-VL has, is added to their
    hidden states after decoder layer i.
    """
    inputs = {name: torch.tensor(array, device=module.device) for name, array in image.pixels.items()}
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    output = module.get_image_features(**inputs, return_dict=True)
    layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    features = torch.stack([_rows(layer) for layer in layers])
    if features.shape[1] != len(image.positions):
        raise ModelError(f"The image gave {features.shape[1]} embeddings for {len(image.positions)} placeholders.")
    return features


def attends_both_ways(config: Any, layer_index: int) -> bool:
    """Whether, in this layer of a decoder with this config, an image's tokens see its later ones too."""
    match getattr(config, "model_type", None):
        case "gemma3_text":
            return True
        case "gemma4_text":  # Only the larger models, and only in layers with a window.
            sliding = config.layer_types[layer_index] == "sliding_attention"
            return sliding and config.use_bidirectional_attention == "vision"
    return False


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Encoders give one tensor, or one for each image or tile."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
