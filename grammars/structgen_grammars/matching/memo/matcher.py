"""A matcher that answers from a table of states, and asks the real one only what the table lacks."""

import threading
from typing import Self

from cachetools import FIFOCache, LRUCache

from structgen_grammars.constraint import Lowered
from structgen_grammars.matching.matcher import Mask, Matcher
from structgen_grammars.matching.memo.sites import read_sites
from structgen_grammars.matching.memo.states import MemoState, StateTable, plain_lengths
from structgen_grammars.vocabulary import Vocabulary

_MAX_TABLES = 16
_MAX_KEYS_SEEN = 1024
_MAX_MISSES_IN_A_ROW = 24  # An output that keeps meeting new states is left to its own matcher.
_MAX_LAG = 1024  # Tokens that the real matcher has missed. It is shown them all in one step.


class MaskMemo:
    """Keeps a table for each of the latest schemas that were used more than once. Thread-safe.

    A table holds masks and forced tokens by the state of the output, which `outline` defines. Where keywords tie
    values together, as `oneOf` and `uniqueItems` do, the text itself is the state, so less is found again.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lengths = plain_lengths(vocabulary)
        self._tables: LRUCache[str, StateTable] = LRUCache(_MAX_TABLES)
        self._seen: FIFOCache[str, bool] = FIFOCache(_MAX_KEYS_SEEN)
        self._lock = threading.Lock()

    def wrap(self, lowered: Lowered, matcher: Matcher) -> Matcher:
        """A matcher that behaves as `matcher`, which is of this grammar and has accepted nothing."""
        if not lowered.sites:
            return matcher
        key = lowered.key
        with self._lock:
            if key not in self._tables:
                if key not in self._seen:
                    self._seen[key] = True
                    return matcher
                self._tables[key] = StateTable(read_sites(lowered.sites), self._vocabulary, self._lengths)
            return MemoMatcher(self._tables[key], matcher)


class MemoMatcher(Matcher):
    """The real matcher lags behind, and is shown the tokens that it missed when it is needed."""

    remembers = True

    def __init__(self, table: StateTable, inner: Matcher) -> None:
        super().__init__(table.vocabulary)
        self.lock_key = inner.lock_key
        self._table = table
        self._inner = inner
        self._shares_inner = False  # With forks, of which most never need it. Whichever does takes a copy.
        self._num_shown = 0
        self._state: MemoState | None = table.start
        self._num_misses = 0

    def known_mask(self) -> bytes | None:
        if (state := self._state) is None or state.mask is None or self._num_ends:
            return None
        self._num_misses = 0
        return state.mask

    def accept_known(self, token: int) -> tuple[list[int], bool] | None:
        state, tokens = self._state, self._tokens
        if state is None or (mask := state.mask) is None or not mask[token >> 3] >> (token & 7) & 1:
            return None
        if (after := state.edges.get(self._table.edge(state, token))) is None or (forced := after.forced) is None:
            return None
        end = after.after_forced if forced else after
        if end is None or end.finished is None or self._num_ends or len(tokens) - self._num_shown > _MAX_LAG:
            return None
        tokens.append(token)
        tokens += forced
        self._state = end
        return forced, end.finished

    def may_accept(self, token: int) -> bool:
        if (mask := self.known_mask()) is None:
            return self._caught_up().may_accept(token)
        return bool(mask[token >> 3] >> (token & 7) & 1)

    def fork(self) -> Self:
        self._shares_inner = True
        return super().fork()

    def is_complete(self) -> bool:
        if (state := self._state) is None:
            return self._caught_up().is_complete()
        if state.complete is None:
            state.complete = self._caught_up().is_complete()
        return state.complete

    def forced_tokens(self) -> list[int]:
        if (state := self._state) is None:
            return self._caught_up().forced_tokens()
        if state.forced is None:
            state.forced = self._caught_up().forced_tokens()
            self._table.count_forced(state.forced)
        return state.forced.copy()

    def accept_forced(self) -> list[int]:
        self._limit_lag()
        state, tokens = self._state, self.forced_tokens()
        if state is not None and state.after_forced is not None:
            self._state = state.after_forced
        else:
            for token in tokens:
                self._move(token)
            if state is not None and tokens:
                state.after_forced = self._state
        self._tokens += tokens
        return tokens

    def _is_exhausted(self) -> bool:
        if (state := self._state) is None:
            return self._caught_up().is_finished()
        if state.finished is None:
            state.finished = self._caught_up().is_finished()
        return state.finished

    def _fill(self, mask: Mask) -> None:
        if known := self.known_mask():
            mask.data.cast("B")[:] = known
            return
        self._caught_up().fill_mask(mask)
        if (state := self._state) is not None:
            state.mask = self._table.share(mask.tobytes())
            self._num_misses += 1

    def _advance(self, token: int) -> bool:
        self._limit_lag()
        mask = self._state.mask if self._state else None
        if mask is None or not mask[token >> 3] >> (token & 7) & 1:
            if not self._caught_up().accept(token):
                return False
            self._num_shown += 1
        self._move(token)
        return True

    def _retreat(self, num_tokens: int) -> None:
        if self._num_shown > len(self._tokens):
            self._own_inner().rollback(self._num_shown - len(self._tokens))
            self._num_shown = len(self._tokens)
        self._state = None

    def _detach(self) -> None:
        """`_own_inner` does so once it is needed."""

    def _own_inner(self) -> Matcher:
        if self._shares_inner:
            self._inner, self._shares_inner = self._inner.fork(), False
        return self._inner

    def _move(self, token: int) -> None:
        if self._state is not None:
            self._state = self._table.after(self._state, token) if self._num_misses < _MAX_MISSES_IN_A_ROW else None

    def _limit_lag(self) -> None:
        if len(self._tokens) - self._num_shown > _MAX_LAG:
            self._caught_up()

    def _caught_up(self) -> Matcher:
        inner = self._own_inner()
        for token in self._tokens[self._num_shown :]:
            if not inner.accept(token):
                raise RuntimeError(f"the grammar refused token {token}, which a remembered mask allowed")
            self._num_shown += 1
        return inner
