"""From final hidden states to logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from structgen.models.projections import Projections


class Head:
    """The output projection, with the scale and soft cap that the family puts after it."""

    def __init__(self, linear: Any, config: Any, projections: Projections, *, invariant: bool) -> None:
        plain = type(linear) is nn.Linear
        self._linear = linear
        self._project: Callable[[Tensor], Tensor] = projections.pack_head(linear) if plain else linear
        # Computing only some tokens' logits may round differently from computing all, which invariance forbids.
        self._matrix = projections.matrix(linear) if plain and not invariant else None
        self._scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self._cap = getattr(config, "final_logit_softcapping", None)

    def __call__(self, hidden: Tensor, token_ids: Tensor | None) -> Tensor:
        logits = self._project(hidden) if token_ids is None else self._columns(hidden, token_ids)
        if self._scale != 1.0:
            logits = logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def _columns(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        if self._matrix is None:
            return self._project(hidden).index_select(1, token_ids)
        weight, bias = self._matrix.select(token_ids).dense(hidden.dtype), self._linear.bias
        return nn.functional.linear(hidden, weight, None if bias is None else bias[token_ids])


class OuterHead:
    """Computes logits by calling the outermost module, so that a user's hooks on it run.

    The decoder has run already, so during this call it is replaced by a function that returns the hidden states.
    """

    def __init__(self, model: Any, decoder_output: Any) -> None:
        self._model = model
        self._decoder_output = decoder_output  # The class of what the decoder returns.

    def __call__(self, hidden: Tensor, token_ids: Tensor | None) -> Tensor:
        decoder = self._model.get_decoder()
        decoder._call_impl = lambda *_args, **_kwargs: self._decoder_output(last_hidden_state=hidden[None])
        try:
            logits = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        finally:
            del decoder._call_impl
        return logits if token_ids is None else logits.index_select(1, token_ids)
