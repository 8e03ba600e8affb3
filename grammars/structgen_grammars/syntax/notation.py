"""What the readers of GBNF and Lark have in common."""

import math
import re
from typing import ClassVar

from structgen_grammars.errors import GrammarError, UnsatisfiableSchemaError
from structgen_grammars.regex import tree
from structgen_grammars.regex.tree import NOTHING, Node, repeat
from structgen_grammars.syntax.nodes import GrammarRule, Token

_TOKEN_IDS = re.compile(r"<\[(\^?)([^\]\n]*)\]>")
_TOKEN_NAME = re.compile(r"<[^<>\s]+>")
_ID_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", re.ASCII)
MAX_LISTED_TOKENS = 1_000_000  # In one grammar


class NotationReader:
    """A position in a grammar's text, and the rules that have been named so far."""

    LANGUAGE: ClassVar[str]
    SPACE: ClassVar[re.Pattern[str]]  # With comments

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = self._last_position = 0  # The latter is where the last thing that was looked at begins.
        self._rules: dict[str, GrammarRule] = {}
        self._undefined: dict[str, int] = {}  # Where each name that has no rule yet was first used.
        self._num_listed = 0

    def _rule(self, name: str) -> GrammarRule:
        if name not in self._rules:
            self._rules[name] = GrammarRule(name, NOTHING)
            self._undefined[name] = self._last_position
        return self._rules[name]

    def _define(self, name: str) -> GrammarRule:
        rule = self._rule(name)
        if self._undefined.pop(name, None) is None:
            raise self._error(f"the rule {name!r} is defined twice")
        return rule

    def _check_defined(self) -> None:
        if self._undefined:
            name, self._last_position = next(iter(self._undefined.items()))
            raise self._error(f"the rule {name!r} is used but not defined")

    def _check_ends(self, root: Node) -> None:
        """An output that entered an endless rule could never be completed."""
        lengths = tree.shortest_lengths(root)
        for node, length in lengths.items():
            if length == math.inf and isinstance(node, GrammarRule) and node.name in self._rules:
                kind = UnsatisfiableSchemaError if lengths[root] == math.inf else GrammarError
                cause = f"the {self.LANGUAGE} rule {node.name!r} can never end"
                raise kind(cause, hint="Give it an alternative that does not recur.")

    def _counted(self, item: Node, least: int, most: int | None, spelling: str) -> Node:
        if most is not None and most < least:
            raise self._error(f"the counts in {spelling} are the wrong way round")
        return repeat(item, least, most)

    def _token(self, negated: bool = False) -> Token | None:
        """One token by its spelling, or by ids and ranges of them: `<think>`, `<[7,10-12]>`, `<[^7]>`, `<[*]>`."""
        if not (ids := self._take(_TOKEN_IDS)):
            return Token((name[0],), negated) if (name := self._take(_TOKEN_NAME)) else None
        if ids[0] == "<[*]>" and not negated:
            return Token((), negated=True)
        listed: list[int] = []
        for part in ids[2].split(","):
            span = _ID_RANGE.fullmatch(part)
            if not span or not (members := range(int(span[1]), int(span[2] or span[1]) + 1)):
                raise self._error(f"{part!r} is not a token's id, or a range of them")
            self._num_listed += len(members)
            if self._num_listed > MAX_LISTED_TOKENS:
                raise self._error(f"the grammar lists more tokens than the limit of {MAX_LISTED_TOKENS}")
            listed += members
        return Token(tuple(listed), negated != bool(ids[1]))

    def _peek(self) -> str:
        """The next character that is not space or comment; empty at the end."""
        space = self.SPACE.match(self._text, self._position)
        self._position = self._last_position = space.end() if space else self._position
        return self._text[self._position : self._position + 1]

    def _sees(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._peek()
        return pattern.match(self._text, self._position)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := self._sees(pattern):
            self._position = match.end()
        return match

    def _take_sign(self, sign: str) -> bool:
        found = self._peek() == sign
        self._position += found
        return found

    def _expect(self, sign: str) -> None:
        if not self._take_sign(sign):
            raise self._error(f"expected {sign!r}")

    def _error(self, problem: str, hint: str | None = None, kind: type[GrammarError] = GrammarError) -> GrammarError:
        lines = self._text[: self._last_position].split("\n")
        return kind(f"{self.LANGUAGE} line {len(lines)}, column {len(lines[-1]) + 1}: {problem}", hint=hint)
