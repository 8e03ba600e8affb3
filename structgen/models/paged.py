"""What the engine may ask of a loaded model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from structgen.models.batch import ForwardBatch
from structgen.models.errors import ModelError
from structgen.models.images import PromptImage


class PagedModel:
    """A model that runs flat batches over a paged KV pool. Each kind overrides what it can do.

    No weight requires a gradient. Call the methods from one thread, under `torch.inference_mode` for speed.
    """

    device: torch.device
    dtype: torch.dtype
    config: Any  # transformers' config.
    context_length: int
    vocab_size: int  # The width of the logits.
    eos_token_ids: tuple[int, ...] = ()
    kv_bytes_per_token: int = 0  # On this device, for all layers.
    state_bytes: int = 0  # Of one sequence, in all recurrent layers.
    graph_safe: bool = False  # Whether a CUDA graph can capture `forward` and `logits`; `apply` may change it.
    adapter_names: tuple[str, ...] = ()
    takes_images: bool = False
    # LongRoPE and dynamic RoPE use other frequencies for a whole sequence once it is longer than this. The engine asks
    # for them by adding this number to each position. A sequence that grows past it is computed again from its start,
    # and shares no cached page with a shorter one.
    rope_switch: int | None = None

    def allocate_kv(self, num_pages: int, page_size: int) -> None:
        """Replace the KV pool, if the model has one, with an empty one. Page 0 takes the writes of padding tokens."""

    def allocate_states(self, num_rows: int) -> None:
        """Replace the recurrent layers' states, if there are such, with so many rows of zeros."""

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Store the batch's keys and values, and return its final hidden states, [T, hidden]."""
        raise ModelError("A model started with --is-embedding does not generate.")

    def logits(self, hidden: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Return [R, vocab] logits for [R, hidden] states, or only the columns `token_ids`."""
        raise ModelError("A model started with --is-embedding has no logits.")

    def embed(self, prompts: list[list[int]]) -> Tensor:
        """Return one pooled float32 vector for each prompt, [B, dim]."""
        raise ModelError("Embeddings need a model started with --is-embedding.")

    def image_embeddings(self, image: PromptImage) -> Tensor:
        """Return what stands in for the image's placeholders, then any `image_layers`: [1 + n, N, hidden]."""
        raise ModelError("This model takes no images.")

    def apply(self, func: Callable[[Any], Any]) -> list[Any]:
        """Call `func` on the transformers model of each rank, and make its edits take effect.

        Weights may move, even if `func` raises, so graphs captured earlier must not be replayed.
        """
        raise NotImplementedError

    def check_alive(self) -> None:
        """Raise ModelError if a process that the model needs has died. Cheap enough for an idle loop."""

    def close(self) -> None:
        """Release the model's memory and processes. Only the attributes listed above outlive this."""
        for name in vars(self).keys() - PagedModel.__annotations__.keys():
            delattr(self, name)
