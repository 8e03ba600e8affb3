"""Terminals for strings that stand as they are, and for markup whose markers may be tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.emit.lark import Lark, literal, times
from structgen_grammars.schema.emit.string_lexemes import SOURCE_TERMINALS, StringLexemes, quoted
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Constants, Strings

RAW = "RAW_"  # Before the name of a source's terminal: its pieces without JSON's escapes


class CharacterLexemes(StringLexemes, ABC):
    """For strings whose characters are not spelt as in JSON."""

    @abstractmethod
    def _characters(self, chars: CharSet, canonical: bool) -> str:
        """The body of the terminal for one character of a set."""

    def _body(self, regex: Regex, canonical: bool) -> str:
        if regex.op is Op.BOTH or regex.op is Op.NOT:
            return super()._body(regex, canonical)
        if regex.op is Op.CHARS:
            return self._characters(regex.chars, canonical)
        parts = [self._terminal(part, canonical) for part in regex.parts]
        if regex.op is Op.REPEAT:
            return parts[0] + times(regex.low, regex.high)
        return (" " if regex.op is Op.SEQUENCE else " | ").join(parts)


class RawLexemes(CharacterLexemes):
    """Each character is spelt as itself, or as `escapes` says."""

    def __init__(self, lark: Lark, escapes: Mapping[str, str]) -> None:
        super().__init__(lark)
        self._escapes = escapes

    def raw(self, shape: Constants | Strings) -> str:
        if isinstance(shape, Constants):
            return self._lark.terminal(" | ".join(map(self.listed, shape.values)))
        parts = []
        if shape.verbatim:
            shape = shape._replace(min_length=max(1, shape.min_length))
            parts = [RAW + SOURCE_TERMINALS[shape.verbatim], r"/[^\x00]*/"]  # See `Pieces.terminal` for the NUL.
        parts += self._conjuncts(strings.language(shape), True)
        if shape.excluded:
            parts.append(f"~({' | '.join(map(self.listed, shape.excluded))})")
        return self._lark.terminal(" & ".join(parts))

    def listed(self, text: str) -> str:
        quoted(text)  # It refuses half of a surrogate pair.
        return literal(text.translate(str.maketrans(dict(self._escapes))))

    def _characters(self, chars: CharSet, canonical: bool) -> str:
        escaped = [char for char in self._escapes if charsets.contains(chars, ord(char))]
        rest = charsets.invert([*charsets.invert(chars), *charsets.of_text("".join(escaped))])
        return " | ".join([f"/{charsets.spell(rest)}/"] * bool(rest) + list(map(self.listed, escaped)))


class Fixed(NamedTuple):
    """A piece of a style's own text, as against the Lark text of a terminal."""

    text: str


class Markup:
    """llguidance's lexer is greedy and never backs up, so a string and the marker that ends it are one lexeme.

    `tokens` are the markers that are tokens of their own. Those may be written as such, or be spelt out.
    """

    def __init__(self, lark: Lark, tokens: Mapping[str, int]) -> None:
        self._lark = lark
        self._tokens = tokens
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")

    def lexeme(self, *parts: Fixed | str) -> str:
        """The parts in turn: a terminal, or a rule if they hold a marker."""
        spelt: list[str] = []
        marked: list[str | int] = []
        for part in parts:
            for index, text in enumerate(self._marker.split(part.text) if isinstance(part, Fixed) else [part]):
                if text:
                    spelt.append(literal(text) if isinstance(part, Fixed) else text)
                    marked.append(self._tokens[text] if index % 2 else spelt[-1])
        whole = self._lark.terminal(" ".join(spelt))
        if marked == spelt:
            return whole
        names: list[str] = []
        for is_text, run in groupby(marked, lambda piece: isinstance(piece, str)):
            if is_text:
                names.append(self._lark.terminal(" ".join(map(str, run))))
            else:
                names += (self._lark.rule(f"<[{token}]>") for token in run)
        return self._lark.rule(f"{whole} | {' '.join(names)}")
