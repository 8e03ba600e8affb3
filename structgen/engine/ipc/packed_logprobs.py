"""The logprobs of one position as bytes, eight for each (logprob, token id) pair.

A request may ask for millions of pairs, and as Python objects each would cost twenty times that. A position holds its
own token's pair, then the best alternatives in order, then those of `LogprobOptions.token_ids`. No logprob is -inf.
"""

import math
import struct
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from structgen.engine.ipc.messages import LogprobOptions, TokenLogprobs

LOWEST = -3.4028234663852886e38  # The least float32. It stands for a logprob of -inf, which JSON cannot spell.

PAIR = struct.Struct("=fi")
PAIRS = np.dtype([("logprob", np.float32), ("token", np.int32)])


def unscored(token: int) -> TokenLogprobs:
    """The first position of a prompt, which has NaN for its logprob and no alternatives."""
    return PAIR.pack(math.nan, token)


def certain(token: int, options: LogprobOptions) -> TokenLogprobs:
    """The position of a forced token, shaped as if the mask had allowed it alone."""
    own, size = PAIR.pack(0.0, token), PAIR.size
    if not options.top and not options.token_ids:
        return own
    lowest_ids, chosen = _impossible(options)
    others = lowest_ids[: token * size] + lowest_ids[(token + 1) * size :]
    if token in options.token_ids:
        chosen = chosen.copy()
        chosen["logprob"][chosen["token"] == token] = 0.0
    return own + (own + others)[: options.top * size] + chosen.tobytes()


def best_of(position: TokenLogprobs, num_chosen: int) -> bytes:
    """The pairs of the best alternatives."""
    return position[PAIR.size : len(position) - num_chosen * PAIR.size]


def chosen_of(position: TokenLogprobs, num_chosen: int) -> bytes:
    """The pairs of the ids that the request named."""
    return position[max(PAIR.size, len(position) - num_chosen * PAIR.size) :]


@lru_cache(64)
def _impossible(options: LogprobOptions) -> tuple[bytes, NDArray[np.void]]:
    lowest_ids = b"".join(PAIR.pack(LOWEST, token) for token in range(options.top))
    return lowest_ids, np.array([(LOWEST, token) for token in options.token_ids], PAIRS)
