"""What earlier samples leave to the guesses of later ones."""

import sys
from array import array
from collections import deque
from collections.abc import Hashable

from cachetools import LRUCache

from structgen.engine.core.drafts.account import Ledger
from structgen.engine.core.drafts.foresight import Foresight
from structgen.engine.core.drafts.recall import Recall
from structgen.engine.core.drafts.speller import Speller
from structgen.engine.core.drafts.token_text import BREAK
from structgen.engine.ipc.messages import SampleSpec
from structgen_grammars import Vocabulary

_PACKED_BREAK = array("I", [ord(BREAK)]).tobytes()
_MAX_HISTORIES = 64
_MAX_OUTPUTS = 256
_MAX_OUTPUT_TOKENS = 1024
_MAX_TOKENS = 16_384  # That are searched.
_PATIENCE = 4  # Outputs, for each other sample.
_PRIOR_TRIES = 3
_MEMORY = 1 - 1 / 64


class History:
    """The latest outputs of one constraint, adapter and salt, and how often each kind of guess was right there."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.ledger = Ledger()
        self.speller = Speller(vocabulary)
        self.recall = Recall("")
        self.foresight = Foresight()
        self._outputs: deque[bytes] = deque(maxlen=_MAX_OUTPUTS)
        self._num_new = 0  # Of the outputs, which `recall` lacks.
        self._scores: dict[Hashable, tuple[float, float]] = {}  # Hits and tries, both fading.

    def refresh(self, num_together: int) -> None:
        """Let `recall` see the latest outputs. It then forgets its searches, so among many samples that is put off."""
        if self._num_new > min(_PATIENCE * (num_together - 1), len(self._outputs) // 2):
            packed = _PACKED_BREAK.join([b"", *self._outputs])[-4 * _MAX_TOKENS :]
            self.recall, self._num_new = Recall(packed.decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")), 0

    def add(self, tokens: list[int], start: int) -> None:
        """Keep the output that begins at `start`."""
        self._outputs.append(array("I", tokens[start : start + _MAX_OUTPUT_TOKENS]).tobytes())
        self._num_new += 1

    def chance(self, kind: Hashable, prior: float) -> float:
        hits, tries = self._scores.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_TRIES * prior) / (tries + _PRIOR_TRIES)

    def score(self, kind: Hashable, was_right: bool) -> None:
        hits, tries = self._scores.get(kind, (0.0, 0.0))
        self._scores[kind] = (_MEMORY * hits + was_right, _MEMORY * tries + 1)


class Histories:
    """Those that were used last. Each holds at most about 3 MB."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._kept: LRUCache[Hashable, History] = LRUCache(_MAX_HISTORIES)

    def of(self, spec: SampleSpec) -> History:
        key = (spec.constraint and spec.constraint.key, spec.adapter, spec.cache_salt)
        try:
            return self._kept[key]
        except KeyError:
            history = self._kept[key] = History(self._vocabulary)
            return history

    def clear(self) -> None:
        self._kept.clear()
