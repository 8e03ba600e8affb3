"""A matcher that holds every live parse of its output."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from structgen_grammars.backends.parses.automaton import DEAD, Automaton, Parse, state_of
from structgen_grammars.backends.parses.masks import Masks, spellings_of
from structgen_grammars.backends.parses.values import MAX_OPEN_VALUES, OpenValue, Parses, Reader, Schema
from structgen_grammars.backends.spelling import SpellingMatcher
from structgen_grammars.matching.matcher import Mask, Matcher
from structgen_grammars.regex.tree import Node
from structgen_grammars.syntax.tokens import tokens_by_spelling
from structgen_grammars.vocabulary import Vocabulary

_MAX_FORCED_BYTES = 256  # The rest is forced at the next step.


class ParsesProgram:
    """What the outputs of one constraint share. `schemas` has one for each Json node."""

    def __init__(self, root: Node, schemas: Mapping[Node, Schema], vocabulary: Vocabulary) -> None:
        self.schemas, self.vocabulary = schemas, vocabulary
        may_be_empty = [node for node, schema in schemas.items() if schema.edges.may_be_empty]
        self.automaton = Automaton(root, vocabulary, schemas, may_be_empty)
        self.masks = Masks(self.automaton, schemas, vocabulary)
        self._lock = threading.RLock()
        self._depth = 0

    def matcher(self) -> Matcher:
        """A matcher at the start of the output."""
        return ParsesMatcher(self)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds one mask, token or forced run, which has the automaton and a budget to itself."""
        with self._lock:
            if not self._depth:
                self.automaton.refuel()
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1


class ParsesMatcher(SpellingMatcher):
    """Parses are immutable, so going back is forgetting."""

    accepts_quickly = False

    def __init__(self, program: ParsesProgram) -> None:
        super().__init__(program.vocabulary)
        self.lock_key = id(program)
        self._program, self._automaton = program, program.automaton
        self._reader = Reader(program.automaton, program.schemas)
        self._text = bytearray()
        self._history = [(Parses(program.automaton.start), 0)]  # With the text's length, after each number of tokens
        self._mask: Mask | None = None
        self._last_asked: tuple[Parses | None, bool] = (None, False)  # So that asking again takes no lock

    def is_complete(self) -> bool:
        if self._last_asked[0] is not self._parses:
            with self._program.working():
                self._last_asked = (self._parses, self._automaton.column(self._parses.state).is_whole)
        return self._last_asked[1]

    def forced_tokens(self) -> list[int]:
        with self._program.working():
            column = self._automaton.column(self._parses.state)
            if not column.tokens:
                return super().forced_tokens()
        nodes = {parse[0] for parse in column.tokens}
        tokens = set().union(*map(self._automaton.listed, nodes))
        has_rival = column.is_whole or column.scanning or column.entries or self._parses.values
        return [] if has_rival or len(tokens) > 1 or any(node.negated for node in nodes) else list(tokens)

    def takes_whole(self, text: str) -> bool:
        """Whether some tokens that spell the text fit. Where tokens are matched, a marker's name is its token.

        Free text is not held to a number of tokens, which the text does not show.
        """
        data, parses = text.encode(errors="surrogatepass"), self._parses
        arrivals: dict[int, list[Parse]] = defaultdict(list)
        offset = 0
        for index, part in enumerate(self._vocabulary.split_at_markers(text, control=True)):
            start, end = offset, offset + len(part.encode(errors="surrogatepass"))
            for offset in range(start, end):
                with self._program.working():
                    if self._automaton.column(parses.state).tokens and not (index % 2 and offset > start):
                        spans = [(self._vocabulary.markers[part], end)] if index % 2 else self._spans(data, offset, end)
                        for token, stop in spans:
                            arrivals[stop] += self._automaton.after_token(parses.state, token)
                    state, values = self._reader.read(parses, data, offset, offset + 1)
                if arrived := arrivals.pop(offset + 1, None):
                    state = state_of([*state, *arrived])
                parses = Parses(state, values[:MAX_OPEN_VALUES])
                if not (parses or arrivals):
                    return False
            offset = end
        with self._program.working():
            return self._automaton.column(parses.state).is_whole

    @property
    def _parses(self) -> Parses:
        return self._history[-1][0]

    def _spans(self, data: bytes, start: int, end: int) -> list[tuple[int, int]]:
        """Each token that the data may go on with, and where that stops."""
        tokens, longest = tokens_by_spelling(self._vocabulary), spellings_of(self._vocabulary).longest
        stops = range(start + 1, min(end, start + longest) + 1)
        return [(tokens[data[start:stop]], stop) for stop in stops if data[start:stop] in tokens]

    def _forced_bytes(self) -> bytes:
        parses, start = self._parses, len(self._text)
        try:
            with self._program.working():
                while len(self._text) < start + _MAX_FORCED_BYTES and (codes := self._next_bytes(parses)):
                    if codes.bit_count() > 1:
                        break
                    self._text.append(codes.bit_length() - 1)
                    parses = self._reader.read(parses, self._text, len(self._text) - 1)
            return bytes(self._text[start:])
        finally:
            del self._text[start:]

    def _next_bytes(self, parses: Parses) -> int:
        """The set of them, as far as needed to see that it has several. It is empty if a token or the end may come."""
        column = self._automaton.column(parses.state)
        if column.is_whole or column.tokens:
            return 0
        codes = sum(codes for codes, _ in self._automaton.moves(parses.state))
        for node, _, _ in column.entries:
            codes |= self._program.schemas[node].edges.first
        for value in parses.values:
            if codes.bit_count() <= 1:
                cursor, mask = self._reader.cursor(value, by_byte=True), np.empty(value.schema.bytes.num_words, "int32")
                cursor.move_to(self._text[value.start :])
                cursor.matcher.fill_mask(mask)
                codes |= int.from_bytes(mask[:8].tobytes(), "little")
        return codes

    def _allowed(self) -> Mask:
        if self._mask is None:
            with self._program.working():
                self._mask = self._program.masks.allowed(self._parses, self._text, self._reader)
        return self._mask

    def _advance(self, token: int) -> bool:
        before, start = self._history[-1]
        spelling = self._vocabulary.token_bytes(token)
        self._text += spelling
        with self._program.working():
            reading = self._values_that_take(token, start) if self._vocabulary.is_special(token) else before
            state, values = self._reader.read(reading, self._text, start)
            if spelling and (taken := self._automaton.after_token(before.state, token)):
                state = state_of([*state, *taken])
            parses = Parses(self._automaton.between_tokens(state), values[:MAX_OPEN_VALUES])
        if not parses:
            del self._text[start:]
            return False
        self._reader.tidy(parses)
        self._history.append((parses, len(self._text)))
        self._mask = None
        return True

    def _values_that_take(self, token: int, start: int) -> Parses:
        """A control token is no text, but a value's notation may have it as a marker."""
        entries = self._automaton.column(self._parses.state).entries
        begun = (OpenValue(self._program.schemas[node], start, then) for node, _, then in entries)
        values = []
        for value in (*self._parses.values, *begun):
            cursor = self._reader.cursor(value, by_byte=False)
            if cursor.move_to(self._text[value.start : start]) and cursor.matcher.accept(token):
                cursor.matcher.rollback(1)
                values.append(value)
        return Parses(DEAD, tuple(values))

    def _is_exhausted(self) -> bool:
        return self.is_complete() and np.array_equal(self._allowed(), self._vocabulary.eos_mask)

    def _retreat(self, num_tokens: int) -> None:
        del self._history[-num_tokens:]
        del self._text[self._history[-1][1] :]
        self._mask = None

    def _detach(self) -> None:
        self._text, self._history = self._text.copy(), self._history.copy()
        self._reader = self._reader.fork(self._parses)
