"""Follows a schema's values through a text, each from the byte at which it may have begun."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache

from structgen_grammars.backends import Program
from structgen_grammars.backends.parses.automaton import Automaton, Parse, State, state_of
from structgen_grammars.matching import long_text
from structgen_grammars.matching.matcher import Matcher
from structgen_grammars.regex.tree import Node
from structgen_grammars.vocabulary import Vocabulary

MAX_OPEN_VALUES = 64  # Beyond these, the readings that began last are given up.
_STEPS_PER_BYTE = 4
_FALSE_START_BYTES = 32


class Edges(NamedTuple):
    """The sets of bytes that a value may begin and end with."""

    first: int
    last: int
    may_be_empty: bool


class Schema:
    """The programs of one value alone, over the bytes and over the model's tokens. Each is loaded on use."""

    def __init__(
        self, edges: Edges, load: Callable[[Vocabulary], Program], over: tuple[Vocabulary, Vocabulary]
    ) -> None:
        self.edges = edges
        self._load = load
        self.bytes, self.tokens = over

    @cached_property
    def byte_program(self) -> Program:
        return self._load(self.bytes)

    @cached_property
    def token_program(self) -> Program:
        return self._load(self.tokens)


class OpenValue(NamedTuple):
    schema: Schema
    start: int  # In the output's bytes
    then: Parse


class Parses(NamedTuple):
    """Every way to read an output so far. It is false if there is none."""

    state: State
    values: tuple[OpenValue, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.state or self.values)


class Cursor:
    """A matcher that can be sent to any text. It goes back only as far as that differs from the last."""

    def __init__(self, matcher: Matcher, vocabulary: Vocabulary, encode: Callable[[bytes], list[int]]) -> None:
        self.matcher = matcher
        self._vocabulary, self._encode = vocabulary, encode
        self._text = bytearray()
        self._starts: list[int] = []  # Of each token

    @property
    def is_near_start(self) -> bool:
        return len(self._text) < _FALSE_START_BYTES

    def move_to(self, text: bytes | bytearray) -> bool:
        """Whether the text begins a value."""
        if not text.startswith(self._text):
            num_tokens = len(self._starts)
            while not text.startswith(self._text):
                del self._text[self._starts.pop() :]
            self.matcher.rollback(num_tokens - len(self._starts))
        for token in self._encode(bytes(text[len(self._text) :])):
            if not self.matcher.accept(token):
                return False
            self._starts.append(len(self._text))
            self._text += self._vocabulary.token_bytes(token)
        return self._text == text

    def fork(self) -> Cursor:
        twin = Cursor(self.matcher.fork(), self._vocabulary, self._encode)
        twin._text, twin._starts = self._text.copy(), self._starts.copy()
        return twin


class Reader:
    """Moves `Parses` along a text. Its cursors are only a cache, so it serves for any text, but best for one."""

    def __init__(self, automaton: Automaton, schemas: Mapping[Node, Schema]) -> None:
        self._automaton, self._schemas = automaton, schemas
        self._cursors: LRUCache[tuple[Schema, int, bool], Cursor] = LRUCache(4 * MAX_OPEN_VALUES)

    def read(self, parses: Parses, text: bytes | bytearray, start: int, end: int | None = None) -> Parses:
        """The parses after `text[start:end]`, given those before it."""
        automaton = self._automaton
        state, values = parses
        for offset in range(start, len(text) if end is None else end):
            code = text[offset]
            for node, _, then in automaton.column(state).entries:
                if self._schemas[node].edges.first >> code & 1:
                    values += (OpenValue(self._schemas[node], offset, then),)
            state = automaton.after_byte(state, code)
            if values:
                automaton.spend(_STEPS_PER_BYTE * len(values))
                going_on, ended = [], []
                for value in values:
                    cursor = self.cursor(value, by_byte=True)
                    if cursor.move_to(text[value.start : offset + 1]):
                        is_whole = cursor.matcher.is_complete()
                        ended += [value.then] * is_whole
                        going_on += [value] * (not (is_whole and cursor.matcher.is_finished()))
                state, values = state_of([*state, *ended]) if ended else state, tuple(going_on)
            elif not state:
                break
        return Parses(state, values)

    def cursor(self, value: OpenValue, *, by_byte: bool) -> Cursor:
        schema = value.schema
        key = (schema, value.start, by_byte)
        cursor = self._cursors.get(key)
        if cursor is None:
            if by_byte:
                cursor = Cursor(schema.byte_program.matcher(), schema.bytes, list)
            else:
                tokens = schema.tokens
                cursor = Cursor(schema.token_program.matcher(), tokens, lambda text: long_text.encode(tokens, text))
            self._cursors[key] = cursor
        return cursor

    def tidy(self, parses: Parses) -> None:
        """Drop the cursors of false starts, of which free text has many. They are quick to make again."""
        live = {value[:2] for value in parses.values}
        for key in [key for key in self._cursors if key[:2] not in live and self._cursors[key].is_near_start]:
            del self._cursors[key]

    def fork(self, parses: Parses) -> Reader:
        """Another, with copies of the cursors that the parses use."""
        twin, live = Reader(self._automaton, self._schemas), {value[:2] for value in parses.values}
        twin._cursors.update({key: self._cursors[key].fork() for key in list(self._cursors) if key[:2] in live})
        return twin
