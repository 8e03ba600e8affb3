"""Logprobs as the protocol spells them: [logprob, token id, text or null] triples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from structgen.engine.ipc.messages import LogprobOptions, TokenLogprobs
from structgen.engine.ipc.packed_logprobs import PAIR, PAIRS, best_of, chosen_of
from structgen.engine.wire.lazy import LazyList

Spell = Callable[[int], str | bytes | None]

_TRIPLE_WEIGHT = 8  # Making a triple costs more than writing its three values.
_POSITIONS_AT_ONCE = 1024
_FEW_POSITIONS = 8  # As in an event of a stream. An array would not pay.


def logprob_lists(side: str, positions: list[TokenLogprobs], options: LogprobOptions, spell: Spell) -> dict[str, Any]:
    """The `meta_info` keys of one side, "input" or "output"."""
    triples = _Triples(positions, len(options.token_ids), spell)
    lists = {f"{side}_token_logprobs": LazyList(positions, triples.own, _TRIPLE_WEIGHT, triples.all_own)}
    if options.top:
        lists[f"{side}_top_logprobs"] = LazyList(
            positions, triples.best, _TRIPLE_WEIGHT * options.top, triples.all_best
        )
    if options.token_ids:
        lists[f"{side}_token_ids_logprobs"] = LazyList(positions, triples.chosen, _TRIPLE_WEIGHT * triples.num_chosen)
    return lists


@dataclass(frozen=True)
class _Triples:
    """Reads packed positions. One without a logprob has no alternatives."""

    positions: list[TokenLogprobs]
    num_chosen: int
    spell: Spell

    def own(self, position: TokenLogprobs) -> list[Any]:
        logprob, token = PAIR.unpack_from(position)
        return [None if math.isnan(logprob) else logprob, token, self.spell(token)]

    def best(self, position: TokenLogprobs) -> list[list[Any]] | None:
        return self._of(best_of(position, self.num_chosen))

    def chosen(self, position: TokenLogprobs) -> list[list[Any]] | None:
        return self._of(chosen_of(position, self.num_chosen))

    def all_own(self, positions: Sequence[TokenLogprobs]) -> list[Any]:
        table = _table(positions)
        return list(map(self.own, positions)) if table is None else list(self._flat(table[:, 0]))

    def all_best(self, positions: Sequence[TokenLogprobs]) -> list[Any]:
        table = _table(positions)
        if table is None or (num_best := table.shape[1] - 1 - self.num_chosen) < 1:
            return list(map(self.best, positions))
        return list(zip(*[self._flat(table[:, 1 : 1 + num_best].ravel())] * num_best, strict=True))

    def _flat(self, pairs: NDArray[np.void]) -> Iterator[tuple[float, int, Any]]:
        tokens = pairs["token"].tolist()
        return zip(pairs["logprob"].tolist(), tokens, map(self.spell, tokens), strict=True)

    def _of(self, pairs: bytes) -> list[list[Any]] | None:
        spell = self.spell
        return [[logprob, token, spell(token)] for logprob, token in PAIR.iter_unpack(pairs)] or None

    def __reduce__(self) -> tuple[Any, ...]:
        """A replica's reply takes along the spellings that it needs, and not the vocabulary."""
        tokens: set[int] = set()
        for start in range(0, len(self.positions), _POSITIONS_AT_ONCE):
            pairs = np.frombuffer(b"".join(self.positions[start : start + _POSITIONS_AT_ONCE]), PAIRS)
            ids = pairs["token"]
            tokens.update((np.flatnonzero(np.bincount(ids)) if len(ids) > _POSITIONS_AT_ONCE else ids).tolist())
        return _Triples, (self.positions, self.num_chosen, {token: self.spell(token) for token in tokens}.get)


def _table(positions: Sequence[TokenLogprobs]) -> NDArray[np.void] | None:
    """A row of pairs for each position, if they are many and all are scored alike."""
    if len(positions) <= _FEW_POSITIONS or len(set(map(len, positions))) > 1:
        return None
    table = np.frombuffer(b"".join(positions), PAIRS).reshape(len(positions), -1)
    return None if np.isnan(table["logprob"][:, 0]).any() else table
