"""A flat batch as the keyword arguments of a transformers decoder."""

from typing import Any

import torch
from torch import Tensor

from structgen.models.batch import ForwardBatch


def text_inputs(decoder: Any, ids: Tensor, embeddings: Tensor, positions: Tensor) -> dict[str, Any]:
    # Given ids, transformers looks for padding in them, which waits for the GPU. Only Gemma 4 must have them.
    needs_ids = hasattr(decoder, "embed_tokens_per_layer")
    tokens = {"input_ids": ids[None]} if needs_ids else {"inputs_embeds": embeddings[None]}
    return tokens | {"position_ids": positions[None].long()}


def with_images(decoder: Any, inputs: dict[str, Any], embeddings: Tensor, batch: ForwardBatch) -> dict[str, Any]:
    """Change what `text_inputs` gave to suit the batch's images, if it has any."""
    if batch.rope_positions is not None:
        inputs["position_ids"] = batch.rope_positions[:, None].long()
    if batch.image_rows is None:
        return inputs
    if "input_ids" in inputs:
        inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(inputs.pop("input_ids"), None)
        inputs["inputs_embeds"] = embeddings[None]
    if batch.image_layers is not None:
        is_image = torch.zeros_like(batch.input_ids, dtype=torch.bool).index_fill_(0, batch.image_rows, True)
        inputs |= {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": list(batch.image_layers)}
    return inputs
