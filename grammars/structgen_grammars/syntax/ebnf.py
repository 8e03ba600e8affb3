"""Reads a grammar in the GBNF style of llama.cpp and xgrammar."""

import math
import re

from structgen_grammars.errors import GrammarError, UnsatisfiableSchemaError
from structgen_grammars.regex import tree
from structgen_grammars.regex.tree import NOTHING, REPEAT_SIGNS, Node, Text, chars, choice, repeat, sequence
from structgen_grammars.syntax.nodes import GrammarRule

_NAME = r"[A-Za-z_][\w.-]*"
_SPACE = re.compile(r"(?:\s+|#[^\n]*)*")
_HEAD = re.compile(rf"({_NAME})\s*::=")
_REFERENCE = re.compile(_NAME)
_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*)"')
_CLASS = re.compile(r"\[(\^?)((?:[^\]\\\n]|\\.)*)\]")
_COUNT = re.compile(r"[*+?]|\{\s*(\d{1,18})\s*(?:(,)\s*(\d{1,18})?\s*)?\}")
_ESCAPE = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)"
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?")
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def parse_ebnf(text: str) -> Node:
    """The texts that derive from the rule `root`."""
    root = _EbnfReader(text).grammar()
    lengths = tree.shortest_lengths(root)
    endless = [node.name for node, length in lengths.items() if isinstance(node, GrammarRule) and length == math.inf]
    if endless:  # An output that entered such a rule could never be completed.
        kind = UnsatisfiableSchemaError if lengths[root] == math.inf else GrammarError
        raise kind(f"the EBNF rule {endless[0]!r} can never end", hint="Give it an alternative that does not recur.")
    return root


class _EbnfReader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = self._last_position = 0
        self._rules: dict[str, GrammarRule] = {}
        self._undefined: dict[str, int] = {}  # Where each name that has no rule yet was first used.

    def grammar(self) -> GrammarRule:
        while self._peek():
            head = self._take(_HEAD)
            if not head:
                raise self._error(f"expected a rule such as `root ::= ...`, found {self._peek()!r}")
            if head[1] in self._rules and head[1] not in self._undefined:
                raise self._error(f"the rule {head[1]!r} is defined twice")
            rule = self._rule(head[1])
            del self._undefined[head[1]]
            rule.body = self._alternatives()
        if self._undefined:
            name, self._last_position = next(iter(self._undefined.items()))
            raise self._error(f"the rule {name!r} is used but not defined")
        if "root" not in self._rules:
            raise GrammarError("the EBNF grammar has no rule named 'root'")
        return self._rules["root"]

    def _rule(self, name: str) -> GrammarRule:
        if name not in self._rules:
            self._rules[name] = GrammarRule(name, NOTHING)
            self._undefined[name] = self._last_position
        return self._rules[name]

    def _alternatives(self) -> Node:
        options = [self._sequence()]
        while self._take_sign("|"):
            options.append(self._sequence())
        return choice(*options)

    def _sequence(self) -> Node:
        items = []
        while self._peek() not in ("", "|", ")") and not _HEAD.match(self._text, self._position):
            item = self._atom()
            while count := self._take(_COUNT):
                item = self._repeat(item, count)
            items.append(item)
        return sequence(*items)

    def _repeat(self, item: Node, count: re.Match[str]) -> Node:
        if count[0] in REPEAT_SIGNS:
            return repeat(item, *REPEAT_SIGNS[count[0]])
        least = int(count[1])
        most = int(count[3]) if count[3] else None if count[2] else least
        if most is not None and most < least:
            raise self._error(f"the counts in {count[0]} are the wrong way round")
        return repeat(item, least, most)

    def _atom(self) -> Node:
        if string := self._take(_STRING):
            return Text(re.sub(_ESCAPE, lambda escape: self._character(escape[0]), string[1]))
        if members := self._take(_CLASS):
            return self._class(members[2], negated=bool(members[1]))
        if name := self._take(_REFERENCE):
            return self._rule(name[0])
        if self._take_sign("."):
            return chars([], negated=True)
        if self._take_sign("("):
            inner = self._alternatives()
            if not self._take_sign(")"):
                raise self._error("expected ')'")
            return inner
        unclosed = {'"': "the string is not closed", "[": "the character class is not closed"}
        raise self._error(unclosed.get(self._peek(), f"unexpected {self._peek()!r}"))

    def _class(self, members: str, negated: bool) -> Node:
        ranges = []
        for member in _MEMBER.finditer(members):
            low, high = self._character(member[1]), self._character(member[2] or member[1])
            if high < low:
                raise self._error(f"the range {member[0]} is the wrong way round")
            ranges.append((ord(low), ord(high)))
        if (result := chars(ranges, negated)) is NOTHING:
            raise self._error("the character class is empty")
        return result

    def _character(self, spelling: str) -> str:
        if len(spelling) == 1:
            return spelling
        if len(spelling) > 2 and int(spelling[2:], 16) <= 0x10FFFF:
            return chr(int(spelling[2:], 16))
        if spelling[1].isalnum() and spelling[1] not in _CONTROLS:
            raise self._error(f"{spelling} is not a known escape")
        return _CONTROLS.get(spelling[1], spelling[1])

    def _peek(self) -> str:
        """The next character that is not space or comment; empty at the end."""
        space = _SPACE.match(self._text, self._position)
        self._position = self._last_position = space.end() if space else self._position
        return self._text[self._position : self._position + 1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._peek()
        if match := pattern.match(self._text, self._position):
            self._position = match.end()
        return match

    def _take_sign(self, sign: str) -> bool:
        found = self._peek() == sign
        self._position += found
        return found

    def _error(self, problem: str) -> GrammarError:
        lines = self._text[: self._last_position].split("\n")
        return GrammarError(f"EBNF line {len(lines)}, column {len(lines[-1]) + 1}: {problem}")
