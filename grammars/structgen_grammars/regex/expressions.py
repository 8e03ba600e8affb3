"""Regular expressions with intersection and complement. Equal expressions are one object."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any
from weakref import WeakValueDictionary

from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet


class Op(Enum):
    CHARS = auto()
    SEQUENCE = auto()
    EITHER = auto()
    BOTH = auto()
    NOT = auto()
    REPEAT = auto()


class Regex:
    """A set of strings. Build one with the functions below.

    `shortest` and `longest` bound the strings' lengths. A `plain` expression has no intersection or complement;
    then both bounds are reached, and only NOTHING is empty.
    """

    __slots__ = ("__weakref__", "chars", "high", "longest", "low", "nullable", "op", "parts", "plain", "shortest")

    def __init__(self, op: Op, parts: tuple[Regex, ...], chars: CharSet, low: int, high: float) -> None:
        self.op, self.parts, self.chars, self.low, self.high = op, parts, chars, low, high
        self.plain: bool = op is not Op.BOTH and op is not Op.NOT and all(part.plain for part in parts)
        self.shortest: float
        self.longest: float
        self.shortest, self.longest = self._lengths()
        self.nullable: bool = self.shortest == 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Equal expressions are one object in the process that unpickles them too."""
        return _make, (self.op, self.parts, self.chars, self.low, self.high)

    def _lengths(self) -> tuple[float, float]:
        shortest, longest = [part.shortest for part in self.parts], [part.longest for part in self.parts]
        match self.op:
            case Op.CHARS:
                return (1, 1) if self.chars else (math.inf, 0)
            case Op.SEQUENCE:
                return sum(shortest), sum(longest)
            case Op.EITHER:
                return min(shortest), max(longest)
            case Op.BOTH:
                return max(shortest), min(longest)
            case Op.NOT:
                return int(self.parts[0].nullable), math.inf
            case Op.REPEAT:
                return shortest[0] * self.low, longest[0] and longest[0] * self.high


_known: WeakValueDictionary[Any, Regex] = WeakValueDictionary()


def _make(op: Op, parts: tuple[Regex, ...] = (), chars: CharSet = (), low: int = 0, high: float = 0) -> Regex:
    key = (op, frozenset(parts) if op is Op.EITHER or op is Op.BOTH else parts, chars, low, high)
    found = _known.get(key)
    if found is None:
        found = _known[key] = Regex(op, parts, chars, low, high)
    return found


def one_of(chars: CharSet) -> Regex:
    return _make(Op.CHARS, chars=chars)


NOTHING = one_of(())
EMPTY_STRING = _make(Op.SEQUENCE)
ANY_CHAR = one_of(charsets.ANY)
ANYTHING = _make(Op.REPEAT, (ANY_CHAR,), high=math.inf)


def literal(text: str) -> Regex:
    return sequence(*(one_of(charsets.of_text(char)) for char in text))


def sequence(*parts: Regex) -> Regex:
    flat: list[Regex] = []
    for part in _flatten(Op.SEQUENCE, parts):
        if part is NOTHING:
            return NOTHING
        # Beside "anything", a part that may be empty adds nothing.
        while part is ANYTHING and flat and flat[-1].nullable:
            flat.pop()
        if not (part.nullable and flat and flat[-1] is ANYTHING):
            flat.append(part)
    return flat[0] if len(flat) == 1 else _make(Op.SEQUENCE, tuple(flat))


def either(*parts: Regex) -> Regex:
    flat = dict.fromkeys(_flatten(Op.EITHER, parts))
    flat.pop(NOTHING, None)
    if ANYTHING in flat:
        return ANYTHING
    if len(flat) <= 1:
        return next(iter(flat), NOTHING)
    if all(part.op is Op.CHARS for part in flat):
        return one_of(charsets.union(part.chars for part in flat))
    return _make(Op.EITHER, tuple(flat))


def both(*parts: Regex) -> Regex:
    flat = dict.fromkeys(_flatten(Op.BOTH, parts))
    flat.pop(ANYTHING, None)
    if len(flat) <= 1:
        return next(iter(flat), ANYTHING)
    if max(part.shortest for part in flat) > min(part.longest for part in flat):
        return NOTHING
    if any(part.op is Op.NOT and part.parts[0] in flat for part in flat):
        return NOTHING
    return EMPTY_STRING if EMPTY_STRING in flat else _make(Op.BOTH, tuple(flat))


def other_than(part: Regex) -> Regex:
    if part is NOTHING or part is ANYTHING:
        return ANYTHING if part is NOTHING else NOTHING
    return part.parts[0] if part.op is Op.NOT else _make(Op.NOT, (part,))


def repeat(part: Regex, low: int, high: float) -> Regex:
    """From `low` to `high` times; `high` may be infinite."""
    if low > high or part is NOTHING:
        return EMPTY_STRING if low == 0 <= high else NOTHING
    if high == 0 or part is EMPTY_STRING:
        return EMPTY_STRING
    if low == high == 1:
        return part
    if part.op is Op.REPEAT and part.low <= 1 and part.high == math.inf:
        return repeat(part.parts[0], low * part.low, math.inf)
    return _make(Op.REPEAT, (part,), low=0 if part.nullable else low, high=high)


def with_length(regex: Regex, low: int, high: float) -> Regex:
    """The strings of `regex` that have from `low` to `high` characters."""
    if regex.shortest >= low and regex.longest <= high:
        return regex
    parts = regex.parts if regex.op is Op.SEQUENCE else (regex,)
    loose = [part for part in parts if part.shortest != part.longest]
    if len(loose) == 1 and (run := loose[0]).op is Op.REPEAT and run.parts[0].op is Op.CHARS:
        fixed = int(regex.shortest - run.shortest)  # One run of characters takes up all the slack.
        run = repeat(run.parts[0], max(run.low, low - fixed), min(run.high, high - fixed))
        return sequence(*(run if part is loose[0] else part for part in parts))
    return both(regex, repeat(ANY_CHAR, low, high))


def is_open_ended(regex: Regex) -> bool:
    """Whether every string is sure to have endlessly many extensions in the set."""
    match regex.op:
        case Op.SEQUENCE:
            return bool(regex.parts) and is_open_ended(regex.parts[-1])
        case Op.EITHER:
            return all(map(is_open_ended, regex.parts))
        case Op.REPEAT:
            return regex.high == math.inf and regex.plain
        case _:
            return False


def walk(root: Regex) -> list[Regex]:
    """Every part once, each after its own parts."""
    order: dict[Regex, None] = {}
    stack = [root]
    while stack:
        if waiting := [part for part in stack[-1].parts if part not in order]:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)


def with_parts(regex: Regex, parts: list[Regex]) -> Regex:
    """The same operation on other parts."""
    match regex.op:
        case Op.CHARS:
            return regex
        case Op.SEQUENCE:
            return sequence(*parts)
        case Op.EITHER:
            return either(*parts)
        case Op.BOTH:
            return both(*parts)
        case Op.NOT:
            return other_than(parts[0])
        case Op.REPEAT:
            return repeat(parts[0], regex.low, regex.high)


def _flatten(op: Op, parts: Iterable[Regex]) -> list[Regex]:
    return [inner for part in parts for inner in (part.parts if part.op is op else (part,))]
