"""Follows a JSON text's lexemes, and notices a repeated key or item. States are immutable, so forks cost nothing.

It relies on the grammar for syntax, and for each string that it compares having one spelling. To be compared, a string
is kept as its lexeme, a number as a number, a literal as a str, an array as a tuple, an object as a frozenset of pairs.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from structgen_grammars.jsontext.lexer import BETWEEN, START, STRING, WORD, Lexer
from structgen_grammars.jsontext.strings import quoted
from structgen_grammars.matching.guard.plan import GuardPlan

_QUOTE, _BACKSLASH = b'"\\'
_COMPARED_DIGITS = 14


class GuardedPlace:
    """One place of a plan. See `plan` for the fields."""

    def __init__(self) -> None:
        self.members: dict[bytes, GuardedPlace] = {}
        self.prefix: list[GuardedPlace] = []
        self.other_members = self.other_items = self
        self.keys: int | None = None
        self.items: int | None = None
        self.unique = False


_NOWHERE = GuardedPlace()


def load_plan(plan: GuardPlan) -> GuardedPlace:
    """The root's place."""
    places: dict[int | None, GuardedPlace] = {None: _NOWHERE} | {index: GuardedPlace() for index in range(len(plan))}
    for index, data in enumerate(plan):
        place = places[index]
        place.members = {quoted(name): places[to] for name, to in data["members"].items()}
        place.prefix = [places[to] for to in data["prefix"]]
        place.other_members, place.other_items = places[data["other_members"]], places[data["other_items"]]
        place.keys, place.items, place.unique = data["keys"], data["items"], data["unique"]
    return places.get(0, _NOWHERE)


@dataclass(eq=False, slots=True)
class Frame:
    """An open object or array, at one moment.

    `twins` are the earlier values that it must not equal, and that begin as it does. `rivals` are what the key or value
    now being read is compared with: the entries that it must not repeat, and those that the twins have in its place.
    """

    parent: Frame | None
    place: GuardedPlace
    is_object: bool
    records: bool  # Whether values are kept, to be compared. An array counts them in any case.
    twins: Sequence[Any]
    keys: tuple[bytes, ...] = ()
    values: tuple[Hashable, ...] = ()
    key: bytes | None = None  # The key whose value is being read
    is_waiting: bool = True  # For a key or value, as against a comma or the end
    rivals: Sequence[Hashable] = field(init=False)

    def __post_init__(self) -> None:
        twins = self.twins
        if not self.is_waiting:
            self.rivals = ()
        elif not self.is_object:
            index, own = len(self.values), self.values if self.place.unique else ()
            self.rivals = (*own, *(twin[index] for twin in twins if index < len(twin))) if twins else own
        elif self.key is not None:
            self.rivals = [twin[self.key] for twin in twins] if twins else ()
        else:
            self.rivals = list({*self.keys, *(key for twin in twins for key in twin)}) if twins else self.keys

    @property
    def supply(self) -> int | None:
        """How many keys or items there surely are, or None if they cannot run out."""
        return self.place.keys if self.is_object else self.place.items

    def after(self, lexeme: bytes) -> Frame | None:
        """The innermost frame one lexeme on, or None if that completes a repeat."""
        if lexeme[0] == _QUOTE:
            return self._took(lexeme)
        if lexeme == b",":
            return Frame(self.parent, self.place, self.is_object, self.records, self.twins, self.keys, self.values)
        if lexeme == b":":
            return self
        if lexeme in (b"{", b"["):
            return self._opened(lexeme == b"{")
        if lexeme in (b"}", b"]"):
            return self._closed()
        return self._took(_word_value(lexeme) if self.records else None)

    def _opened(self, is_object: bool) -> Frame:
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

    def _took(self, value: Any) -> Frame | None:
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

    def _closed(self) -> Frame | None:
        if self.parent is None:
            return self
        if not self.parent.records:
            return self.parent._took(None)
        value = frozenset(zip(self.keys, self.values, strict=False)) if self.is_object else self.values
        return self.parent._took(value)


State = tuple[Frame, Lexer]  # With the innermost frame


def start(root: GuardedPlace) -> State:
    """Before the value, which is read as the first item of an array that never closes."""
    holder = GuardedPlace()
    holder.prefix, holder.other_items = [root], _NOWHERE
    return Frame(None, holder, False, False, ()), START


def has_ended(state: State) -> bool:
    return state[0].parent is None and not state[0].is_waiting


def feed(state: State, data: bytes) -> State | None:
    """The state after more text, or None if that completes a repeat. What follows the value is not read."""
    frame, lexer = state
    is_compared = frame.rivals or frame.records or (frame.key is None and frame.is_object)
    if not is_compared and lexer.mode == STRING and _QUOTE not in data and _BACKSLASH not in data:
        return state  # A state is kept for every token, so a long text must not be copied into each.
    lexemes, lexer = lexer.feed(data)
    for lexeme, _, _ in lexemes:
        if frame.parent is None and not frame.is_waiting:
            break
        if (after := frame.after(lexeme)) is None:
            return None
        frame = after
    return frame, lexer


def is_at_risk(state: State) -> bool:
    """Whether the text could still become a repeat, without another entry being begun first."""
    frame, (mode, text) = state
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


@lru_cache(maxsize=32768)  # A list is read from end to end, so one that does not fit gets no hits.
def _significant_digits(number: float) -> tuple[bytes, ...]:
    """Those of the number, and of the double just short of it."""
    return tuple(f"{size:.17e}".replace(".", "").encode() for size in (abs(number), math.nextafter(abs(number), 0)))


def _word_value(text: bytes) -> Hashable:
    with suppress(ValueError):
        return int(text) if text.lstrip(b"-").isdigit() else float(text)
    return text.decode(errors="replace")
