"""Follows a JSON text through a schema's layouts. States are immutable, so trying a token costs no copy."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from structgen_grammars.jsontext.lexer import START, Lexer
from structgen_grammars.matching.budget.values import Values
from structgen_grammars.matching.budget.ways import RecordWay, SeriesWay, Slot, Way, after_value
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.schema.ir.terms import Term
from structgen_grammars.schema.layout.layouts import Extra


class Phase(Enum):
    """What came last in an object or array."""

    OPENING = auto()
    COMMA = auto()
    KEY = auto()
    COLON = auto()
    VALUE = auto()


class LayoutFrame(NamedTuple):
    """An open object or array. The frame without a parent stands for the document, as if after a colon."""

    parent: LayoutFrame | None
    is_object: bool
    start: int  # Where in the text it opens
    phase: Phase
    ways: tuple[Way, ...] = ()  # As of the last whole entry
    slots: tuple[Slot, ...] = ()  # For the value that is awaited or open

    @property
    def awaits_key(self) -> bool:
        return self.is_object and self.phase in (Phase.OPENING, Phase.COMMA)


@dataclass(eq=False, slots=True)
class Reading:
    frame: LayoutFrame
    text: bytes = b""
    lexer: Lexer = START


class JsonReader:
    """It does not check syntax in full, since the matcher judges every ending."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.start = Reading(LayoutFrame(None, False, 0, Phase.COLON))

    def read(self, reading: Reading, more: bytes, work: Work) -> Reading | None:
        """None if no layout takes the text."""
        frame, text, offset = reading.frame, reading.text + more, len(reading.text)
        lexemes, lexer = reading.lexer.feed(more)
        for lexeme, start, _ in lexemes:
            work.spend(5 + 3 * len(frame.ways))
            try:
                after = self._step(frame, lexeme, text, offset + start, work)
            except ValueError:  # In a tag, text that only looks like the start of a value
                return None
            if after is None:
                return None
            frame = after
        return None if lexer.begun and _has_ended(frame) else Reading(frame, text, lexer)

    def awaited(self, frame: LayoutFrame) -> list[Term]:
        """The terms that the next value may have."""
        if frame.parent is None:
            return [self._values.root] * (frame.phase is Phase.COLON)
        return list(dict.fromkeys(term for term, _ in frame.slots))

    def after_key(self, frame: LayoutFrame, text: bytes, work: Work) -> LayoutFrame:
        def has_key(extra: Extra) -> bool:
            return any(self._values.scalars.admits(shape, text, work) for shape in extra.keys)

        key = json.loads(text)
        slots = (slot for way in frame.ways if isinstance(way, RecordWay) for slot in way.after_key(key, has_key))
        return frame._replace(phase=Phase.KEY, slots=tuple(dict.fromkeys(slots)))

    def _step(self, frame: LayoutFrame, lexeme: bytes, text: bytes, start: int, work: Work) -> LayoutFrame | None:
        """The innermost frame after the lexeme, which is at `start` in the text."""
        values = self._values
        if lexeme == b":":
            return frame._replace(phase=Phase.COLON) if frame.phase is Phase.KEY else None
        if lexeme == b",":
            return _before_entry(frame, Phase.COMMA) if frame.parent else None
        if lexeme in b"{[":
            kind = RecordWay if lexeme == b"{" else SeriesWay
            ways = tuple(way for term in self.awaited(frame) for way in values.openings[term] if isinstance(way, kind))
            opened = LayoutFrame(frame, kind is RecordWay, start, Phase.OPENING, ways)
            return _before_entry(opened, Phase.OPENING) if ways else None
        text = text[: start + len(lexeme)]
        if lexeme in b"}]":
            ended = {way.plan.term for way in frame.ways if values.rest(way, work) == lexeme}
            return frame.parent and _after_value(frame.parent, ended, text, frame.start)
        if frame.awaits_key:
            return self.after_key(frame, lexeme, work) if lexeme.startswith(b'"') else None
        admits = values.scalars.admits
        terms = {term for term in self.awaited(frame) if any(admits(s, lexeme, work) for s in values.shapes[term])}
        return _after_value(frame, terms, text, start)


def _has_ended(frame: LayoutFrame) -> bool:
    return frame.parent is None and frame.phase is Phase.VALUE


def _before_entry(frame: LayoutFrame, phase: Phase) -> LayoutFrame:
    slots = (slot for way in frame.ways if isinstance(way, SeriesWay) for slot in way.next_items())
    return frame._replace(phase=phase, slots=tuple(dict.fromkeys(slots)))


def _after_value(frame: LayoutFrame, terms: set[Term], text: bytes, start: int) -> LayoutFrame | None:
    found: Iterable[Way | None] = (after_value(way, text, start) for term, way in frame.slots if term in terms)
    ways = tuple(way for way in dict.fromkeys(found) if way)
    return frame._replace(phase=Phase.VALUE, ways=ways, slots=()) if ways or (terms and not frame.parent) else None
