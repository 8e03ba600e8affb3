"""An incremental JSON reader that notices a repeated key or item. States are immutable, so forks cost nothing.

It relies on the grammar for syntax, and for each string that it compares having one spelling. Values are frozen so:
a string as its bytes, a number as a number, a literal as a str, an array as a tuple, an object as a frozenset of pairs.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from structgen_grammars.matching.guard.plan import GuardPlan

BETWEEN, STRING, ESCAPE, WORD = range(4)  # Where the reader is: a WORD is a number, true, false or null.

_STRING_RUN = re.compile(rb'(?:[^"\\]|\\.)*', re.DOTALL)
_WORD_RUN = re.compile(rb"[0-9a-zA-Z.+-]*")
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_COMPARED_DIGITS = 14


class Place:
    """One place of a plan. See `plan` for the fields."""

    def __init__(self) -> None:
        self.members: dict[bytes, Place] = {}
        self.prefix: list[Place] = []
        self.other_members = self.other_items = self
        self.keys: int | None = None
        self.items: int | None = None
        self.unique = False


_NOWHERE = Place()


def load_plan(plan: GuardPlan) -> Place:
    """The root's place."""
    places: dict[int | None, Place] = {None: _NOWHERE} | {index: Place() for index in range(len(plan))}
    for index, data in enumerate(plan):
        place = places[index]
        named = data["members"].items()
        place.members = {json.dumps(name, ensure_ascii=False)[1:-1].encode(): places[to] for name, to in named}
        place.prefix = [places[to] for to in data["prefix"]]
        place.other_members, place.other_items = places[data["other_members"]], places[data["other_items"]]
        place.keys, place.items, place.unique = data["keys"], data["items"], data["unique"]
    return places.get(0, _NOWHERE)


class Frame:
    """An open object or array, at one moment.

    `twins` are the earlier values that it must not equal, and so far could. `rivals` are those that the key or value
    now being read must not equal, or that would keep a twin in the running.
    """

    __slots__ = ("is_object", "is_waiting", "key", "keys", "parent", "place", "records", "rivals", "twins", "values")

    def __init__(
        self,
        parent: Frame | None,
        place: Place,
        is_object: bool,
        records: bool,
        twins: Sequence[Any],
        keys: tuple[bytes, ...] = (),
        values: tuple[Hashable, ...] = (),
        key: bytes | None = None,
        is_waiting: bool = True,
    ) -> None:
        self.parent = parent
        self.place = place
        self.is_object = is_object
        self.records = records  # Whether values are kept, to be compared. An array counts them in any case.
        self.twins = twins
        self.keys = keys
        self.values = values
        self.key = key  # The key whose value is being read
        self.is_waiting = is_waiting  # For a key or value, as against a comma or the end
        self.rivals: Sequence[Hashable] = self._rivals() if is_waiting else ()

    def _rivals(self) -> Sequence[Hashable]:
        if not self.is_object:
            index, own = len(self.values), self.values if self.place.unique else ()
            return (*own, *(twin[index] for twin in self.twins if index < len(twin))) if self.twins else own
        if self.key is not None:
            return [twin[self.key] for twin in self.twins] if self.twins else ()
        return list({*self.keys, *(key for twin in self.twins for key in twin)}) if self.twins else self.keys

    @property
    def supply(self) -> int | None:
        """How many keys or items there surely are, or None if they cannot run out."""
        return self.place.keys if self.is_object else self.place.items

    def opened(self, is_object: bool) -> Frame:
        place = self.place
        if self.is_object:
            place = place.members.get(self.key or b"", place.other_members)
        else:
            place = place.prefix[len(self.values)] if len(self.values) < len(place.prefix) else place.other_items
        twins: Sequence[Any] = ()
        if self.rivals:
            twins = [rival for rival in self.rivals if isinstance(rival, frozenset if is_object else tuple)]
            twins = list(map(dict, twins)) if is_object else twins
        return Frame(self, place, is_object, self.records or (place.unique and not is_object), twins)

    def waiting(self) -> Frame:
        return Frame(self.parent, self.place, self.is_object, self.records, self.twins, self.keys, self.values)

    def took(self, value: Any) -> Frame | None:
        """The frame after a key or value, or None if that is a repeat."""
        keys, values, twins, key = self.keys, self.values, self.twins, self.key
        if self.is_object and key is None:
            if value in keys:
                return None
            twins = twins and [twin for twin in twins if value in twin]
            return Frame(self.parent, self.place, True, self.records, twins, (*keys, value), values, value)
        if not self.is_object and self.place.unique and value in values:
            return None
        if twins:
            at = key if self.is_object else len(values)
            twins = [twin for twin in twins if (self.is_object or len(values) < len(twin)) and twin[at] == value]
        if self.records or (not self.is_object and len(values) < len(self.place.prefix)):
            values = (*values, value)
        return Frame(self.parent, self.place, self.is_object, self.records, twins, keys, values, None, False)

    def closed(self) -> Frame | None:
        if self.parent is None:
            return self
        if not self.parent.records:
            return self.parent.took(None)
        return self.parent.took(frozenset(zip(self.keys, self.values, strict=False)) if self.is_object else self.values)


State = tuple[Frame, int, bytes]  # The innermost frame, where the reader is, and the unfinished string or word


def start(root: Place) -> State:
    """Before the value, which is read as the first item of an array that never closes."""
    holder = Place()
    holder.prefix, holder.other_items = [root], _NOWHERE
    return Frame(None, holder, False, False, ()), BETWEEN, b""


def has_ended(state: State) -> bool:
    return state[0].parent is None and not state[0].is_waiting


def feed(state: State, data: bytes) -> State | None:
    """The state after more text, or None if that completes a repeat. What follows the value is not read."""
    current, mode, text = state
    if mode == STRING and _QUOTE not in data and _BACKSLASH not in data:
        return (
            (current, STRING, text + data)
            if current.rivals or current.records or (current.key is None and current.is_object)
            else state
        )
    frame: Frame | None = current
    at, end = 0, len(data)
    while at < end and frame and (frame.parent or frame.is_waiting):
        if mode == BETWEEN:
            byte = data[at]
            at += 1
            if byte == _QUOTE:
                mode = STRING
            elif byte == _COMMA:
                frame = frame.waiting()
            elif byte in b"{[":
                frame = frame.opened(byte == ord("{"))
            elif byte in b"}]":
                frame = frame.closed()
            elif byte not in b": \t\r\n":
                mode, text = WORD, data[at - 1 : at]
            continue
        run = (_WORD_RUN if mode == WORD else _STRING_RUN).match(data, at + (mode == ESCAPE))
        assert run
        text, at = text + data[at : run.end()], run.end()
        if at == end:
            mode = WORD if mode == WORD else STRING
        elif mode == WORD:
            frame, mode, text = frame.took(_word_value(text) if frame.records else None), BETWEEN, b""
        elif data[at] == _QUOTE:
            frame, mode, text, at = frame.took(text), BETWEEN, b"", at + 1
        else:
            mode, text, at = ESCAPE, text + b"\\", end
    return (frame, mode, text) if frame else None


def is_at_risk(state: State) -> bool:
    """Whether the text could still become a repeat, without another entry being begun first."""
    frame, mode, text = state
    if mode == BETWEEN:
        return bool(frame.twins or frame.rivals)
    if mode != WORD:
        return any(isinstance(rival, bytes) and rival.startswith(text) for rival in frame.rivals)
    if text[:1].isalpha():
        return any(isinstance(rival, str) and rival[0] == chr(text[0]) for rival in frame.rivals)
    # An exponent may yet move the point, and rounding may yet reach a rival from below.
    digits = text.lower().partition(b"e")[0].replace(b".", b"").lstrip(b"-0")[:_COMPARED_DIGITS]
    numbers = (rival for rival in frame.rivals if isinstance(rival, int | float))
    return any(spelt.startswith(digits) for number in numbers for spelt in _significant_digits(number))


@lru_cache(maxsize=4096)
def _significant_digits(number: float) -> tuple[bytes, ...]:
    """Those of the number, and of the double just short of it."""
    return tuple(f"{size:.17e}".replace(".", "").encode() for size in (abs(number), math.nextafter(abs(number), 0)))


def _word_value(text: bytes) -> Hashable:
    with suppress(ValueError):
        return int(text) if text.lstrip(b"-").isdigit() else float(text)
    return text.decode(errors="replace")
