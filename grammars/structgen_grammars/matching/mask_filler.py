"""Fills the masks of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
from llguidance import LLExecutor, LLMatcher

from structgen_grammars.matching.matcher import Mask, Matcher


class MaskFiller:
    """Owns the threads that compute masks. `num_threads` of None means most of the machine's cores."""

    def __init__(self, num_threads: int | None = None) -> None:
        self._executor = LLExecutor(num_threads)

    def accept_allowed(self, matchers: Sequence[Matcher], tokens: Sequence[int]) -> dict[int, Exception]:
        """Move each matcher past a text token that its last mask allowed, in parallel and without the GIL.

        Each must have `accepts_in_parallel` set. Returns the failures by index; a native one shows at the next `fill`.
        """
        pairs = list(zip(matchers, tokens, strict=True))
        self._executor.consume_token_par([(cast(LLMatcher, m.parallel_part()), token) for m, token in pairs])
        failures = {}
        for index, (matcher, token) in enumerate(pairs):
            try:
                matcher.finish_accept(token)
            except Exception as error:
                failures[index] = error
        return failures

    def fill(self, matchers: Sequence[Matcher], masks: Mask, rows: Sequence[int]) -> dict[int, BaseException]:
        """Fill `masks[rows[i]]` from `matchers[i]`, and return the failures by i. A failed row is cleared.

        `masks` is int32[slots, words]. Work is parallel, and free of the GIL, where the back end allows and the
        rows are contiguous and exactly as wide as the vocabulary needs.
        """
        packed = masks.dtype == np.int32 and masks.flags.c_contiguous and masks.flags.writeable
        parts = [
            matcher.parallel_part() if packed and matcher.num_words == masks.shape[1] else None for matcher in matchers
        ]
        batch = [(part, row) for part, row in zip(parts, rows, strict=True) if part is not None]
        if batch:
            self._executor.unsafe_compute_mask_ptr(batch, masks.ctypes.data, masks.shape[1] * 4, len(masks))
        failures: dict[int, BaseException] = {}
        for index, (matcher, part, row) in enumerate(zip(matchers, parts, rows, strict=True)):
            try:
                if part is None:
                    matcher.fill_mask(masks[row])
                else:
                    matcher.finish_mask(masks[row])
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # Not even a panic in native code may cost the other rows their masks.
                masks[row] = 0
                failures[index] = error
        return failures
