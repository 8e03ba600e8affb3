"""Reads a regex in Python's dialect, with Python's own parser.

There are two differences. `\\d` is 0 to 9 only, since nobody who asks for digits wants the model to pick Tibetan
ones; `\\D` still excludes them all. And `\\p{...}` and `(?<name>...)`, which other engines accept, are understood.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from structgen_grammars.errors import GrammarError, UnsupportedSchemaError
from structgen_grammars.syntax.expression import (
    EMPTY,
    Expression,
    Ranges,
    Text,
    chars,
    choice,
    complement,
    repeat,
    sequence,
)

NOT_REGULAR = {  # By the names that Python's parser gives them.
    "ASSERT": "look-around",
    "ASSERT_NOT": "look-around",
    "FAILURE": "look-around",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional on a group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}
_ESCAPE_OR_CLASS = re.compile(r"\\[pP](?:\{[^}]*\}|\w)|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<(?![=!])", re.DOTALL)
_ESCAPE = re.compile(r"\\[pP](?:\{[^}]*\}|\w)|\\.", re.DOTALL)


def parse_regex(pattern: str) -> Expression:
    """The texts that the pattern matches from start to end."""
    translated = _ESCAPE_OR_CLASS.sub(_translate, pattern)
    try:
        parsed = _parser.parse(translated)
    except re.error as error:  # Its position is one in the translated pattern.
        raise GrammarError(f"the regex is not valid: {error if translated == pattern else error.msg}") from None
    except (OverflowError, ValueError) as error:
        raise GrammarError(f"the regex is not valid: {error}") from None
    return _sequence(parsed, parsed.state.flags, at_start=True, at_end=True)


def _translate(match: re.Match[str]) -> str:
    text = match[0]
    if text == "(?<":
        return "(?P<"
    if text.startswith("["):
        return _ESCAPE.sub(lambda escape: _property(escape[0]) or escape[0], text)
    return f"[{members}]" if (members := _property(text)) else text


@lru_cache(maxsize=64)
def _property(escape: str) -> str:
    """The members of a class for an escape such as `\\p{Lu}`; empty for any other escape."""
    if len(escape) == 2:
        return ""
    import regex

    try:
        ranges = _runs(regex.compile(escape + "+"))
    except regex.error:
        raise GrammarError(f"the regex is not valid: {escape} is not a Unicode property") from None
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges) or r"\ud800"


def _sequence(items: Any, flags: int, at_start: bool, at_end: bool) -> Expression:
    """`at_start` and `at_end` say whether the items are sure to touch those ends of the output."""
    consuming = [index for index, (op, _) in enumerate(items) if op.name != "AT"] or [len(items), -1]
    first, last = consuming[0], consuming[-1]
    return sequence(
        *(_item(item, flags, at_start and i <= first, at_end and i >= last) for i, item in enumerate(items))
    )


def _item(item: tuple[Any, Any], flags: int, at_start: bool, at_end: bool) -> Expression:
    name, argument = item[0].name, item[1]
    if name in NOT_REGULAR:
        raise _unsupported(NOT_REGULAR[name])
    if name == "BRANCH":
        return choice(*(_sequence(branch, flags, at_start, at_end) for branch in argument[1]))
    if name == "SUBPATTERN":
        _, added, removed, items = argument
        return _sequence(items, _compiler._combine_flags(flags, added, removed), at_start, at_end)
    if name in ("MAX_REPEAT", "MIN_REPEAT"):
        least, most, items = argument
        inner = _sequence(items, flags, at_start and most <= 1, at_end and most <= 1)
        return repeat(inner, least, None if most == _parser.MAXREPEAT else most)
    if name != "AT":
        return _character(item, flags)
    if "BOUNDARY" in argument.name:
        raise _unsupported(r"a word boundary (\b or \B)")
    if not (at_start if "BEGINNING" in argument.name else at_end):
        raise _unsupported("an anchor (^ or $) that is not at an end of the pattern")
    return EMPTY


def _character(item: tuple[Any, Any], flags: int) -> Expression:
    name, argument = item[0].name, item[1]
    if name == "LITERAL" and argument < 0xD800 and not flags & re.IGNORECASE:
        return Text(chr(argument))
    if name == "ANY":
        return chars([] if flags & re.DOTALL else [(10, 10)], negated=True)
    members = argument if name == "IN" else [(_parser.LITERAL, argument)]
    negated = name == "NOT_LITERAL" or members[0][0].name == "NEGATE"
    ranges = [span for op, value in members for span in _member(op.name, value, flags, negated)]
    if negated:
        ranges = list(complement(ranges))
    if flags & re.IGNORECASE:  # Python's engine has the last word on every character that has another case.
        matches = _compiler.compile(_parser.SubPattern(_parser.State(), [item]), flags).findall
        cased_text, cased = _cased()
        ranges = [*complement([*complement(ranges), *cased]), *((ord(c), ord(c)) for c in matches(cased_text))]
    return chars(ranges)


def _member(name: str, value: Any, flags: int, negated: bool) -> Ranges:
    if name == "LITERAL":
        return ((value, value),)
    if name == "RANGE":
        return (value,)
    if name == "NEGATE":
        return ()
    inverted, letter = "NOT" in value.name, value.name.rpartition("_")[2][0].lower()
    ascii_only = bool(flags & re.ASCII) or (letter == "d" and inverted == negated)
    ranges = _category(letter, ascii_only)
    return complement(ranges) if inverted else ranges


@cache
def _category(letter: str, ascii_only: bool) -> Ranges:
    return _runs(re.compile(rf"\{letter}+", re.ASCII if ascii_only else 0), 128 if ascii_only else 0x110000)


@cache
def _cased() -> tuple[str, Ranges]:
    text = "".join(char for char in _all_characters(0x20000) if char.lower() != char or char.upper() != char)
    return text, complement(complement((ord(char), ord(char)) for char in text))


def _runs(pattern: Any, limit: int = 0x110000) -> Ranges:
    return tuple((run.start(), run.end() - 1) for run in pattern.finditer(_all_characters(limit)))


def _all_characters(limit: int) -> str:
    return np.arange(limit, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _unsupported(feature: str) -> GrammarError:
    return UnsupportedSchemaError(f"the regex has {feature}, which a mask cannot enforce", hint="Rewrite it without.")
