"""The states that outputs of one schema have been seen in, and what is known of each."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from structgen_grammars.matching.memo.outline import Outline
from structgen_grammars.matching.memo.sites import Site
from structgen_grammars.vocabulary import Vocabulary

_MAX_STATES = 4096
_MAX_MASKS = 256
_MAX_EDGES = 65_536
_MAX_OUTLINE_BYTES = 1024
_NOT_PLAIN = re.compile(rb'["\\\x00-\x1f]')


def plain_lengths(vocabulary: Vocabulary) -> list[int]:
    """For each token, the characters that it adds to a JSON string; 0 with a quote, escape or partial character."""

    def length(text: bytes) -> int:
        try:
            return 0 if _NOT_PLAIN.search(text) else len(text.decode())
        except UnicodeDecodeError:
            return 0

    return [length(vocabulary.token_bytes(token)) for token in range(vocabulary.size)]


@dataclass(slots=True, eq=False)
class MemoState:
    """None marks an answer that no matcher has worked out yet. Threads that race store the same one."""

    outline: Outline
    edges: dict[int, MemoState] = field(default_factory=dict)  # By token, or by minus the length of a plain one.
    mask: bytes | None = None
    forced: list[int] | None = None
    after_forced: MemoState | None = None
    complete: bool | None = None
    finished: bool | None = None


class StateTable:
    """Bounded: a full table starts afresh, and outputs in progress keep the states that they are in."""

    def __init__(self, sites: list[Site], vocabulary: Vocabulary, lengths: list[int]) -> None:
        self.vocabulary = vocabulary
        self._sites = sites
        self._lengths = lengths
        self._clear()

    def edge(self, state: MemoState, token: int) -> int:
        return -length if state.outline.in_free_string and (length := self._lengths[token]) else token

    def after(self, state: MemoState, token: int) -> MemoState | None:
        """Where an allowed token leads; None where the outline has grown too long to be worth keeping."""
        edge = self.edge(state, token)
        if (known := state.edges.get(edge)) is not None:
            return known
        outline = state.outline.after(self.vocabulary.token_bytes(token), self._sites)
        if len(outline.text) > _MAX_OUTLINE_BYTES:
            return None
        if len(self._states) >= _MAX_STATES or len(self._masks) >= _MAX_MASKS or self._num_edges >= _MAX_EDGES:
            self._clear()
        # How forced text is split into tokens depends on the token before it, unless it opens with a closing quote.
        target = self._states.setdefault((outline.text, -1 if outline.in_free_string else token), MemoState(outline))
        state.edges[edge] = target
        self._num_edges += 1
        return target

    def share(self, mask: bytes) -> bytes:
        """One copy of a mask for all states that have it."""
        return self._masks.setdefault(mask, mask)

    def count_forced(self, tokens: list[int]) -> None:
        """A state has come to hold these. Each takes about as much memory as an edge."""
        self._num_edges += len(tokens)

    def _clear(self) -> None:
        self.start = MemoState(Outline())
        self._states: dict[tuple[bytes, int], MemoState] = {}
        self._masks: dict[bytes, bytes] = {}
        self._num_edges = 0
