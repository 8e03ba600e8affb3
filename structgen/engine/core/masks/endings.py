"""What `min_new_tokens`, `ignore_eos` and `stop_token_ids` do to a mask."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from structgen.engine.core.masks.guide import Guide
from structgen_grammars import Vocabulary


class Endings:
    """Takes out the ending tokens that a request rules out, and lets its stop tokens end a whole document."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._eos = vocabulary.eos_mask.view(np.uint32)
        # Samples share the masks of their stop tokens, so these must not be changed.
        self._mask_of = lru_cache(64)(lambda tokens: vocabulary.mask_of(tokens).view(np.uint32))

    def apply(self, guide: Guide, mask: NDArray[np.uint32]) -> None:
        """Change the guide's next mask."""
        sampling, matcher = guide.sample.sampling, guide.matcher
        if matcher is None:
            mask.fill(0xFFFFFFFF)
        if sampling.min_new_tokens and guide.position < sampling.min_new_tokens:
            _ban(mask, self._eos | self._mask_of(sampling.stop_token_ids))
        elif sampling.ignore_eos:
            _ban(mask, self._eos)
        elif sampling.stop_token_ids and matcher is not None:
            stops = self._mask_of(sampling.stop_token_ids)
            if matcher.is_complete():
                mask |= stops
            else:
                _ban(mask, stops)


def _ban(mask: NDArray[np.uint32], tokens: NDArray[np.uint32]) -> None:
    """Clear these tokens, unless that leaves none: the grammar wins."""
    narrowed = mask & ~tokens
    if narrowed.any():
        mask[:] = narrowed
