"""Finds the tokens that some parse can take.

All the vocabulary is run through the automaton at once, a byte of each token at a time, and the mask is kept for the
state. llguidance gives the tokens that stay within a value. Few tokens cross into or out of one without being allowed
already, and those are tried one by one.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from structgen_grammars.backends.parses.automaton import DEAD, Automaton, State, within_reach
from structgen_grammars.backends.parses.values import OpenValue, Parses, Reader, Schema
from structgen_grammars.matching.matcher import Mask
from structgen_grammars.regex.tree import Node
from structgen_grammars.vocabulary import Vocabulary

KEPT_BYTES = 4 << 20  # For the masks, and as much again for the table
_MAX_ROWS = KEPT_BYTES // 1280
_MAX_PARSES = 200_000  # In all the table's states
_MAX_OPENINGS = 20_000
_STEPS_PER_VALUE = 400

Indices = NDArray[np.intp]


class Spellings:
    """The bytes of all a vocabulary's text tokens, end to end."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        lengths = np.fromiter(map(len, vocabulary.text_bytes), dtype=np.intp)
        self.data = b"".join(vocabulary.text_bytes)
        self.codes = np.frombuffer(self.data, dtype=np.uint8)
        self.tokens = np.flatnonzero(lengths)
        self.ends = np.cumsum(lengths)[self.tokens]
        self.starts = self.ends - lengths[self.tokens]
        self.longest = int(lengths.max())
        spelt = (token for token in range(vocabulary.size) if vocabulary.token_bytes(token))
        self.usable = vocabulary.mask_of(spelt) & ~vocabulary.eos_mask


@cached(WeakKeyDictionary(), key=lambda vocabulary: vocabulary)
def spellings_of(vocabulary: Vocabulary) -> Spellings:
    return Spellings(vocabulary)


class _Exits(NamedTuple):
    """The tokens that may stand across a value's end, if the value can end with the head of each."""

    tokens: Indices
    head_numbers: Indices
    heads: list[bytes]


class Masks:
    """Outputs share it, one at a time."""

    def __init__(self, automaton: Automaton, schemas: Mapping[Node, Schema], vocabulary: Vocabulary) -> None:
        self._automaton, self._schemas, self._vocabulary = automaton, schemas, vocabulary
        self._spellings = spellings_of(vocabulary)
        self._table = _Table(automaton, schemas)
        self._reader = Reader(automaton, schemas)
        self._of_state: LRUCache[State, Mask] = LRUCache(max(16, KEPT_BYTES // (4 * vocabulary.num_words + 1024)))
        self._exits: LRUCache[tuple[int, State], _Exits] = LRUCache(64)
        self._openings: dict[tuple[State, bytes], bool] = {}

    def allowed(self, parses: Parses, text: bytearray, reader: Reader) -> Mask:
        """The mask after the text. The caller must not change it."""
        if is_swollen := self._table.num_parses > _MAX_PARSES:
            for keyed_by_state in (self._of_state, self._exits, self._openings):
                keyed_by_state.clear()
        if is_swollen or len(self._table.states) > _MAX_ROWS:
            self._table = _Table(self._automaton, self._schemas)
        if len(self._openings) > _MAX_OPENINGS:
            self._openings.clear()
        state = within_reach(parses.state, self._spellings.longest)
        mask = self._of_state.get(state)
        if mask is None:
            mask = self._of_state[state] = self._state_mask(state)
        for value in parses.values:
            mask = self._with_value(mask, value, bytes(text[value.start :]), reader)
        return mask

    def _state_mask(self, state: State) -> Mask:
        vocabulary, spellings, column = self._vocabulary, self._spellings, self._automaton.column(state)
        fits = self._fit(state, spellings.starts, spellings.ends, enters_from=1)
        mask = self._mask_of(spellings.tokens[fits])
        for node in {parse[0] for parse in column.tokens}:
            listed = vocabulary.mask_of(self._automaton.listed(node))
            mask |= spellings.usable & ~listed if node.negated else listed
        for node, _, then in column.entries:
            mask = self._with_value(mask, OpenValue(self._schemas[node], 0, then), b"", self._reader)
        return mask | vocabulary.eos_mask if column.is_whole else mask

    def _with_value(self, mask: Mask, value: OpenValue, text: bytes, reader: Reader) -> Mask:
        """The mask with the tokens that go on with the value, whose text so far is given."""
        self._automaton.spend(_STEPS_PER_VALUE)
        cursor, own = reader.cursor(value, by_byte=False), np.zeros_like(mask)
        if cursor.move_to(text):
            cursor.matcher.fill_mask(own)
        mask = mask | own & ~self._vocabulary.eos_mask
        tokens, head_numbers, heads = self._exits_after(value)
        is_missing = (mask[tokens >> 5] >> (tokens & 31)) & 1 == 0
        if not is_missing.any():
            return mask
        cursor, is_ending = reader.cursor(value, by_byte=True), np.zeros(len(heads), dtype=np.bool_)
        cursor.move_to(text)
        native: Any = cursor.matcher.parallel_part()  # It rules most heads out at once, but knows nothing of the guard.
        end, next_bytes = value.schema.bytes.eos_token_ids[0], native.compute_logit_bias()
        numbers = np.flatnonzero(np.bincount(head_numbers[is_missing])).tolist()
        numbers = [number for number in numbers if next_bytes[heads[number][0]]]
        for number in [n for n in numbers if native.validate_tokens([*heads[n], end]) > len(heads[n])]:
            is_ending[number] = cursor.move_to(text + heads[number]) and cursor.matcher.is_complete()
        return mask | self._mask_of(tokens[is_ending[head_numbers]]) if is_ending.any() else mask

    def _exits_after(self, value: OpenValue) -> _Exits:
        spellings = self._spellings
        key = last, state = value.schema.edges.last, within_reach(frozenset([value.then]), spellings.longest)
        if key not in self._exits:
            cuts = np.flatnonzero(_flags(last)[spellings.codes]) + 1
            owners = np.searchsorted(spellings.ends, cuts)
            is_inside = cuts < spellings.ends[owners]
            cuts, owners = cuts[is_inside], owners[is_inside]
            fits = self._fit(state, cuts, spellings.ends[owners], enters_from=0)
            spans = zip(spellings.starts[owners[fits]].tolist(), cuts[fits].tolist(), strict=True)
            heads: dict[bytes, int] = {}
            numbers = [heads.setdefault(spellings.data[start:cut], len(heads)) for start, cut in spans]
            self._exits[key] = _Exits(spellings.tokens[owners[fits]], np.array(numbers, dtype=np.intp), list(heads))
        return self._exits[key]

    def _fit(self, state: State, starts: Indices, ends: Indices, enters_from: int) -> NDArray[np.bool_]:
        """Which spans of the spellings can be read from the state. A value may begin so many bytes into one."""
        table, spellings = self._table, self._spellings
        fits = np.zeros(len(starts), dtype=np.bool_)
        live, offsets, rows = np.arange(len(starts)), starts, np.full(len(starts), table.row(state), dtype=np.intp)
        entering = []
        for depth in range(spellings.longest):
            if not len(live):
                break
            table.fill(rows)
            cells = rows * 256 + spellings.codes[offsets]
            if table.entries and depth >= enters_from:
                found = np.flatnonzero(table.enters[cells])
                entering.append((live[found], offsets[found], rows[found]))
            rows, offsets = table.targets[cells].astype(np.intp), offsets + 1
            is_alive, is_over = rows > 0, offsets == ends[live]
            fits[live[is_alive & is_over]] = True
            kept = np.flatnonzero(is_alive & ~is_over)
            live, offsets, rows = live[kept], offsets[kept], rows[kept]
        for live, offsets, rows in entering:
            found = np.flatnonzero(~fits[live])
            columns = (array[found].tolist() for array in (live, offsets, ends[live], rows))
            for span, start, end, row in zip(*columns, strict=True):
                fits[span] = self._opens(table.entries[row], spellings.data[start:end])
        return fits

    def _opens(self, entries: State, text: bytes) -> bool:
        """Whether the text can be read as a value's beginning. Its own beginning is tried first, as many share that."""
        key = (entries, text)
        if key not in self._openings:
            may_open = len(text) <= 2 or self._opens(entries, text[: 2 if len(text) <= 4 else 4])
            self._openings[key] = may_open and bool(self._reader.read(Parses(entries), text, 0))
        return self._openings[key]

    def _mask_of(self, tokens: Indices) -> Mask:
        bits = np.zeros(self._vocabulary.num_words * 32, dtype=np.bool_)
        bits[tokens] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


class _Table:
    """The automaton's moves as arrays, with 256 cells for each state. Row 0 is the dead state."""

    def __init__(self, automaton: Automaton, schemas: Mapping[Node, Schema]) -> None:
        self._automaton, self._schemas = automaton, schemas
        self._rows = {DEAD: 0}
        self._is_filled = np.zeros(64, dtype=np.bool_)
        self.states = [DEAD]
        self.num_parses = 0
        self.targets = np.zeros(64 * 256, dtype=np.int32)
        self.enters = np.zeros(64 * 256, dtype=np.bool_)  # Whether a value may begin with the byte
        self.entries: dict[int, State] = {}  # The parses at those values

    def row(self, state: State) -> int:
        row = self._rows.setdefault(state, len(self.states))
        if row == len(self.states):
            self.states.append(state)
            self.num_parses += len(state)
            if row == len(self._is_filled):
                arrays = (self._is_filled, self.targets, self.enters)
                doubled: list[Any] = [np.pad(array, (0, len(array))) for array in arrays]
                self._is_filled, self.targets, self.enters = doubled
        return row

    def fill(self, rows: Indices) -> None:
        for row in np.flatnonzero(np.bincount(rows[~self._is_filled[rows]])).tolist():
            state, cells = self.states[row], slice(row * 256, row * 256 + 256)
            self._automaton.spend(8)
            for codes, after in self._automaton.moves(state):
                target = self.row(after)
                self.targets[cells][_flags(codes)] = target
            if entries := self._automaton.column(state).entries:
                self.entries[row] = frozenset(entries)
                for node, _, _ in entries:
                    self.enters[cells] |= _flags(self._schemas[node].edges.first)
            self._is_filled[row] = True


@lru_cache(maxsize=1024)
def _flags(codes: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(codes.to_bytes(32, "little"), dtype=np.uint8), bitorder="little").view(np.bool_)
