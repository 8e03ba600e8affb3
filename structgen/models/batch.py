"""The input of one forward pass."""

from dataclasses import dataclass

from torch import Tensor

from structgen_kernels.layouts import AttentionBatch, StateBatch


@dataclass(frozen=True)
class ForwardBatch:
    """A flat run of T tokens from many requests, on the model's device.

    A request may read pages that another writes in this same batch, so each layer stores all its keys
    and values before it attends. Padding tokens have id 0 and position 0 and write to the scratch page.
    """

    input_ids: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    kv_rows: Tensor  # [T] int32, page * page_size + offset
    attention: AttentionBatch
    adapters: Tensor | None = None  # [T] int32, index of each token's LoRA adapter or -1
    image_rows: Tensor | None = None  # [N] int64, tokens whose embeddings are replaced
    image_embeddings: Tensor | None = None  # [N, hidden]
    wanted_rows: Tensor | None = None  # [W] int64; the hidden states of all other tokens may come out as anything
    states: StateBatch | None = None  # For a model with recurrent layers.
    image_layers: Tensor | None = None  # [n, N, hidden], added at `image_rows` after each of the first n layers
    rope_positions: Tensor | None = None  # [3, T] int32, in place of `positions`: time, height and width

    def clear_memos(self) -> None:
        """Have the next pass derive its indices again, as one that is being captured must."""
        self.attention.memo.clear()
        if self.states:
            self.states.memo.clear()
