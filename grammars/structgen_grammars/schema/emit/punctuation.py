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


def punctuation(whitespace: str, lark: Lark, most: int = MAX_WHITESPACE) -> Punctuation:
    gap = lark.terminal(blanks(most)) if whitespace == "flexible" else ""
    space = " " * (whitespace == "standard")

    def spaced(body: str) -> str:
        return lark.terminal(body) if gap else body.strip()

    comma, colon = (spaced(f'{gap} "{mark}{space}" {gap}') for mark in ",:")
    pairs = (
        Brackets(spaced(f'"{left}" {gap}'), spaced(f'{gap} "{right}"'), f'"{right}"') for left, right in ("{}", "[]")
    )
    return Punctuation(comma, colon, *pairs)
