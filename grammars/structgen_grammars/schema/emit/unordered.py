"""Rules for comma-separated entries that come in any order or are counted, by llguidance's 64-bit rule parameter.

The parameter holds a count of the optional entries, a count of the repeatable ones that came before a required one,
and then a bit for each entry that may come only once. Where those bits do not fit, it holds a count of the required
entries instead, and the guard keeps keys from repeating.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from structgen_grammars.schema import limits
from structgen_grammars.schema.emit.lark import Lark
from structgen_grammars.schema.emit.punctuation import Brackets

MAX_BITS = 64
_PRELOAD_EVERY = 32

_Condition = str | bool


class ListEntry(NamedTuple):
    text: str
    required: bool


class ListEntries(NamedTuple):
    """The parts of a `RecordLayout`, as Lark text."""

    ordered: Sequence[ListEntry] = ()
    unordered: Sequence[ListEntry] = ()
    repeatable: str = ""
    witnesses: Sequence[str] = ()
    joint_witness: str = ""
    min_optional: int = 0
    max_optional: float = math.inf
    max_early: int | None = None  # Repeatable entries while a required one is missing

    @property
    def count_bits(self) -> int:
        return int(self.min_optional if self.max_optional == math.inf else self.max_optional).bit_length()

    @property
    def early_bits(self) -> int:
        return (self.max_early or 0).bit_length()

    @property
    def is_crowded(self) -> bool:
        return self.count_bits + self.early_bits + len(self.witnesses) + len(self.unordered) > MAX_BITS


def _all(*conditions: _Condition) -> _Condition:
    parts = [part for part in conditions if isinstance(part, str)]
    return False if False in conditions else reduce("and({}, {})".format, parts) if parts else True


def _any(*conditions: _Condition) -> _Condition:
    parts = [part for part in conditions if isinstance(part, str)]
    return True if True in conditions else reduce("or({}, {})".format, parts) if parts else False


def _not(condition: _Condition) -> _Condition:
    return f"not({condition})" if isinstance(condition, str) else not condition


def _ones(low: int, count: int) -> _Condition:
    return f"is_ones([{low}:{low + count}])" if count else True


class UnorderedWriter:
    """Each place in the list has a rule `pick` for an entry, and a rule `more` for a comma or the end."""

    def __init__(self, entries: ListEntries, lark: Lark, comma: str, brackets: Brackets) -> None:
        self._entries = entries
        self._lark = lark
        self._comma = comma
        self._brackets = brackets
        self._count = f"[0:{entries.count_bits}]"
        self._has_room: _Condition = entries.max_optional == math.inf or (
            entries.max_optional > 0 and f"lt({self._count}, {int(entries.max_optional)})"
        )

    def write(self) -> str:
        """The body of a rule for the whole list, brackets included."""
        entries, brackets = self._entries, self._brackets
        pick, more, available, done = self._free_part()
        supply = math.inf if entries.repeatable else sum(not entry.required for entry in entries.unordered)
        free_or_optional = _any(available, self._has_room)
        picks = [pick]
        for entry in reversed(entries.ordered):
            options: list[tuple[str, _Condition]]
            if entry.required:
                options = [(f"{entry.text} {more}::_", True)]
                available, done = True, False
            else:
                options = [(f"{entry.text} {more}::{self._counted()}", self._has_room)]
                options.append((f"{pick}::_", _all(available, self._has_counted(entries.min_optional - supply))))
                available, supply = available if available is True else free_or_optional, supply + 1
            pick = self._rule(options)
            more = self._more(self._lark.reserve(), pick, available, done)
            picks.append(pick)
        # llguidance loads rules in the order of mention, even in an option that never holds. Starting from the chain's
        # end keeps its recursion shallow, and enters the free part's loop at the rule that is named unchanged.
        if preload := " ".join(f"{name}::_" for name in picks[:-1:_PRELOAD_EVERY] if name):
            pick = self._rule([(preload, "lt(_, 0)"), (f"{pick}::_", True)])
        is_needed = any(entry.required for entry in (*entries.ordered, *entries.unordered))
        may_be_empty = not (is_needed or entries.witnesses or entries.min_optional)
        insides = [f"{pick}::0"] * bool(pick) + [brackets.closing_at_once] * may_be_empty
        return f"{brackets.opening} ({' | '.join(insides)})"

    def _free_part(self) -> tuple[str, str, _Condition, _Condition]:
        """Its two rules, when it has an entry left, and when the list may end."""
        entries, more = self._entries, self._lark.reserve()
        required = [entry.text for entry in entries.unordered if entry.required]
        optional = [entry.text for entry in entries.unordered if not entry.required]
        repeatable, bit = [entries.repeatable] * bool(entries.repeatable), entries.count_bits + entries.early_bits
        options: list[tuple[str, _Condition]] = []
        if entries.joint_witness:
            bits = f"[{bit}:{bit + len(entries.witnesses)}]"
            mask = (1 << len(entries.witnesses)) - 1 << bit
            options.append((f"{entries.joint_witness} {more}::bit_or({mask})", f"is_zeros({bits})"))
        once = [*entries.witnesses, *(() if entries.is_crowded else required)]
        options += ((f"{text} {more}::set_bit({i})", f"bit_clear({i})") for i, text in enumerate(once, bit))
        has_required = _ones(bit + len(entries.witnesses), len(once) - len(entries.witnesses))
        complete, bit = _ones(bit, len(once)), bit + len(once)
        if entries.is_crowded:
            if bit + len(required).bit_length() > MAX_BITS:
                raise limits.exceeded("an object has too many negated parts", "MAX_ALTERNATIVES", "#")
            if required:
                field = f"[{bit}:{bit + len(required).bit_length()}]"
                options.append(
                    (f"{self._lark.rule(' | '.join(required))} {more}::incr({field})", f"lt({field}, {len(required)})")
                )
                has_required = f"eq({field}, {len(required)})"
                complete = _all(complete, has_required)
            if optional:
                options.append((f"{self._lark.rule(' | '.join(optional))} {more}::{self._counted()}", self._has_room))
            repeatable, optional = repeatable + optional, []
        counted = more
        counts_first = bool(entries.count_bits) and self._brackets.closing == '""'
        if entries.count_bits and (optional or entries.max_early) and not counts_first:
            counted = self._rule([(f"{more}::{self._counted()}", True)])

        def counted_entry(text: str, change: str) -> str:
            """llguidance misjudges whether a rule may be empty if all that it does is change the parameter."""
            entry = f"{text} {counted}::{change}"
            return f"{self._rule([(entry, True)])}::{self._counted()}" if counts_first else entry

        for i, text in enumerate(optional, bit):
            options.append((counted_entry(text, f"set_bit({i})"), _all(f"bit_clear({i})", self._has_room)))
        if entries.repeatable:
            is_free = has_required if entries.max_early else True
            options.append((f"{entries.repeatable} {more}::{self._counted()}", _all(is_free, self._has_room)))
        if entries.max_early:
            early = f"[{entries.count_bits}:{entries.count_bits + entries.early_bits}]"
            may_put_off = _all(_not(has_required), f"lt({early}, {entries.max_early})", self._has_room)
            options.append((counted_entry(entries.repeatable, f"incr({early})"), may_put_off))
        available = _any(_not(complete), _all(self._has_room, bool(repeatable) or _not(_ones(bit, len(optional)))))
        done = _all(complete, self._has_counted(entries.min_optional))
        pick = self._rule(options)
        return pick, self._more(more, pick, available, done), available, done

    def _counted(self) -> str:
        return f"incr({self._count})" if self._entries.count_bits else "_"

    def _has_counted(self, count: float) -> _Condition:
        return count <= 0 or f"ge({self._count}, {int(count)})"

    def _more(self, name: str, pick: str, available: _Condition, done: _Condition) -> str:
        return self._rule([(f"{self._comma} {pick}::_", available), (self._brackets.closing, done)], name)

    def _rule(self, options: Sequence[tuple[str, _Condition]], name: str = "") -> str:
        """A parametric rule of the options that can ever hold, or "" if none can."""
        # Without any condition llguidance would refuse the rule, or inline it and lose a change to the parameter.
        texts = [f"{text} %if {'ge(_, 0)' if when is True else when}" for text, when in options if when]
        if not texts:
            return ""
        name = name or self._lark.reserve()
        self._lark.define(name, " | ".join(texts), parametric=True)
        return name
