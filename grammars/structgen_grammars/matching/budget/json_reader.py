"""Follows a JSON text through a schema's layouts. States are immutable, so trying a token costs no copy."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from structgen_grammars.matching.budget.values import Values
from structgen_grammars.matching.budget.ways import RecordWay, SeriesWay, Slot, Way, after_value
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.schema.ir.terms import Term
from structgen_grammars.schema.layout.layouts import Extra

_LEXEME = re.compile(rb'\s*+("(?:[^"\\]++|\\.)*+"|[\w.+-]++(?=[^\w.+-])|[{}\[\]:,])')
_OPEN_LEXEME = re.compile(rb'\s*+(?:"|[\w.+-]*+\Z)')


class Phase(Enum):
    """What came last in an object or array."""

    OPENING = auto()
    COMMA = auto()
    KEY = auto()
    COLON = auto()
    VALUE = auto()


class Frame(NamedTuple):
    """An open object or array. The frame without a parent stands for the document, as if after a colon."""

    parent: Frame | None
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
    frame: Frame
    text: bytes = b""
    num_read: int = 0  # What follows is whitespace, and then a key or scalar that may go on.

    @property
    def begun(self) -> bytes:
        return self.text[self.num_read :].lstrip()


class JsonReader:
    """It leaves the finer points of syntax to the matcher."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.start = Reading(Frame(None, False, 0, Phase.COLON))

    def read(self, reading: Reading, more: bytes, work: Work) -> Reading | None:
        """None if no layout takes the text."""
        frame: Frame | None = reading.frame
        text, at = reading.text + more, reading.num_read
        try:
            while frame and (found := _LEXEME.match(text, at)):
                work.spend(5 + 3 * len(frame.ways))
                frame, at = self._step(frame, found, work), found.end()
        except ValueError:  # In a tag, text that only looks like the start of a value
            return None
        if not frame or not _OPEN_LEXEME.match(text, at) or (_has_ended(frame) and text[at:].strip()):
            return None
        return Reading(frame, text, at)

    def awaited(self, frame: Frame) -> list[Term]:
        """The terms that the next value may have."""
        if frame.parent is None:
            return [self._values.root] * (frame.phase is Phase.COLON)
        return list(dict.fromkeys(term for term, _ in frame.slots))

    def after_key(self, frame: Frame, text: bytes, work: Work) -> Frame:
        def has_key(extra: Extra) -> bool:
            return any(self._values.scalars.admits(shape, text, work) for shape in extra.keys)

        key = json.loads(text)
        slots = (slot for way in frame.ways if isinstance(way, RecordWay) for slot in way.after_key(key, has_key))
        return frame._replace(phase=Phase.KEY, slots=tuple(dict.fromkeys(slots)))

    def _step(self, frame: Frame, found: re.Match[bytes], work: Work) -> Frame | None:
        lexeme, values = found[1], self._values
        if lexeme == b":":
            return frame._replace(phase=Phase.COLON) if frame.phase is Phase.KEY else None
        if lexeme == b",":
            return _before_entry(frame, Phase.COMMA) if frame.parent else None
        if lexeme in b"{[":
            kind = RecordWay if lexeme == b"{" else SeriesWay
            ways = tuple(way for term in self.awaited(frame) for way in values.openings[term] if isinstance(way, kind))
            opened = Frame(frame, kind is RecordWay, found.start(1), Phase.OPENING, ways)
            return _before_entry(opened, Phase.OPENING) if ways else None
        text = found.string[: found.end()]
        if lexeme in b"}]":
            ended = {way.plan.term for way in frame.ways if values.rest(way, work) == lexeme}
            return frame.parent and _after_value(frame.parent, ended, text, frame.start)
        if frame.awaits_key:
            return self.after_key(frame, lexeme, work) if lexeme.startswith(b'"') else None
        admits = values.scalars.admits
        terms = {term for term in self.awaited(frame) if any(admits(s, lexeme, work) for s in values.shapes[term])}
        return _after_value(frame, terms, text, found.start(1))


def _has_ended(frame: Frame) -> bool:
    return frame.parent is None and frame.phase is Phase.VALUE


def _before_entry(frame: Frame, phase: Phase) -> Frame:
    slots = (slot for way in frame.ways if isinstance(way, SeriesWay) for slot in way.next_items())
    return frame._replace(phase=phase, slots=tuple(dict.fromkeys(slots)))


def _after_value(frame: Frame, terms: set[Term], text: bytes, start: int) -> Frame | None:
    found: Iterable[Way | None] = (after_value(way, text, start) for term, way in frame.slots if term in terms)
    ways = tuple(way for way in dict.fromkeys(found) if way)
    return frame._replace(phase=Phase.VALUE, ways=ways, slots=()) if ways or (terms and not frame.parent) else None
