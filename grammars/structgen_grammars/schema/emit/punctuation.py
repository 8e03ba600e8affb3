"""The terminals between values. Whitespace belongs to them, so that each gap is one bounded run."""

from __future__ import annotations

from typing import NamedTuple

from structgen_grammars.schema.emit.lark import Lark
from structgen_grammars.schema.limits import MAX_WHITESPACE


def blanks(most: int = MAX_WHITESPACE) -> str:
    """A run of whitespace, or none."""
    return rf"/[ \t\r\n]{{1,{most}}}/?"


class Brackets(NamedTuple):
    opening: str
    closing: str
    closing_at_once: str  # The opening has taken the gap already.


class Punctuation(NamedTuple):
    comma: str
    colon: str
    braces: Brackets
    brackets: Brackets


_BARE_BRACKETS = Brackets('"{"', '"}"', '"}"'), Brackets('"["', '"]"', '"]"')
_FIXED = {
    "standard": Punctuation('", "', '": "', *_BARE_BRACKETS),
    "compact": Punctuation('","', '":"', *_BARE_BRACKETS),
}


def punctuation(whitespace: str, lark: Lark, most: int = MAX_WHITESPACE) -> Punctuation:
    if whitespace in _FIXED:
        return _FIXED[whitespace]
    gap = lark.terminal(blanks(most))

    def spaced(bare: Brackets) -> Brackets:
        return Brackets(lark.terminal(f"{bare.opening} {gap}"), lark.terminal(f"{gap} {bare.closing}"), bare.closing)

    comma, colon = lark.terminal(f'{gap} "," {gap}'), lark.terminal(f'{gap} ":" {gap}')
    return Punctuation(comma, colon, *map(spaced, _BARE_BRACKETS))
