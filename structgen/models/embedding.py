"""An embedding model: whole prompts in, vectors out, with transformers' own attention and no KV pool."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from structgen.models.checkpoint import Checkpoint
from structgen.models.hub import explained, read_json
from structgen.models.options import ModelOptions
from structgen.models.paged import PagedModel
from structgen.models.pooling import Pooling
from structgen.models.positions import trained_length


class EmbeddingModel(PagedModel):
    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self.module = module = checkpoint.load().to(checkpoint.device)
        self.config, self.device, self.dtype = module.config, module.device, module.dtype
        self.vocab_size = module.get_input_embeddings().num_embeddings
        self._one_at_a_time = options.deterministic
        self._arguments = {"use_cache": False} if getattr(self.config, "use_cache", False) else {}
        path, revision = options.model_path, options.revision
        with explained("the pooling", path):
            causal = any(getattr(part, "is_causal", False) for part in module.modules())
            self._pooling = Pooling(path, revision, self.device, causal=causal)
            stated = _stated_length(path, revision)
        self.context_length = min(_usable_positions(module), stated or _usable_positions(module))

    def embed(self, prompts: list[list[int]]) -> Tensor:
        if self._one_at_a_time:
            return torch.cat([self._embed_together([prompt]) for prompt in prompts])
        return self._embed_together(prompts)

    def apply(self, func: Callable[[Any], Any]) -> list[Any]:
        with torch.inference_mode(False), torch.no_grad():
            return [func(self.module)]

    @torch.no_grad()
    def _embed_together(self, prompts: list[list[int]]) -> Tensor:
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True).to(self.device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(self.device)
        states = self.module(input_ids=ids, attention_mask=mask, **self._arguments).last_hidden_state
        return self._pooling([own[: len(prompt)] for own, prompt in zip(states, prompts, strict=True)])


def _stated_length(path: str, revision: str | None) -> int | None:
    """A sentence-transformers model's `max_seq_length`, which newer versions save as the tokenizer's limit."""
    settings = read_json(path, "sentence_bert_config.json", revision)
    if settings is None:
        return None
    tokenizer = read_json(path, "tokenizer_config.json", revision) or {}
    return settings.get("max_seq_length") or tokenizer.get("model_max_length")


def _usable_positions(module: Any) -> int:
    """RoBERTa and its kin number their positions from just after the padding id."""
    table = getattr(getattr(module, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return trained_length(module.config.get_text_config()) - (0 if padding is None else padding + 1)
