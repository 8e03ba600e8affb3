"""Reads a grammar, in the GBNF style of llama.cpp and xgrammar unless it is in Lark's."""

import re

from structgen_grammars.errors import GrammarError
from structgen_grammars.regex.tree import NOTHING, REPEAT_SIGNS, Node, Text, chars, choice, repeat, sequence
from structgen_grammars.syntax.lark import LarkReader
from structgen_grammars.syntax.loops import make_loops
from structgen_grammars.syntax.nodes import GrammarRule
from structgen_grammars.syntax.notation import NotationReader

_NAME = r"[A-Za-z_][\w.-]*"
_HEAD = re.compile(rf"({_NAME})\s*::=")
_REFERENCE = re.compile(_NAME)
_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*)"')
_CLASS = re.compile(r"\[(\^?)((?:[^\]\\\n]|\\.)*)\]")
_COUNT = re.compile(r"[*+?]|\{\s*(\d{1,18})\s*(?:(,)\s*(\d{1,18})?\s*)?\}")
_ESCAPE = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)"
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?")
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def parse_ebnf(text: str) -> Node:
    """The texts that derive from the rule `root`, or in Lark from `start`."""
    lark = LarkReader(text)
    return lark.grammar() if lark.is_lark() else _EbnfReader(text).grammar()


class _EbnfReader(NotationReader):
    LANGUAGE = "EBNF"
    SPACE = re.compile(r"(?:\s+|#[^\n]*)*")

    def grammar(self) -> GrammarRule:
        while self._peek():
            head = self._take(_HEAD)
            if not head:
                lark = "" if self._rules else ", or in Lark `start: ...`"
                raise self._error(f"expected a rule such as `root ::= ...`{lark}, found {self._peek()!r}")
            rule = self._define(head[1])
            rule.body = self._alternatives()
        self._check_defined()
        if "root" not in self._rules:
            raise GrammarError("the EBNF grammar has no rule named 'root'")
        self._check_ends(self._rules["root"])
        make_loops(self._rules["root"])
        return self._rules["root"]

    def _alternatives(self) -> Node:
        options = [self._sequence()]
        while self._take_sign("|"):
            options.append(self._sequence())
        return choice(*options)

    def _sequence(self) -> Node:
        items = []
        while self._peek() not in ("", "|", ")") and not self._sees(_HEAD):
            item = self._atom()
            while count := self._take(_COUNT):
                item = self._repeat(item, count)
            items.append(item)
        return sequence(*items)

    def _repeat(self, item: Node, count: re.Match[str]) -> Node:
        if count[0] in REPEAT_SIGNS:
            return repeat(item, *REPEAT_SIGNS[count[0]])
        least = int(count[1])
        return self._counted(item, least, int(count[3]) if count[3] else None if count[2] else least, count[0])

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
            self._expect(")")
            return inner
        negated = self._take_sign("!")
        if token := self._token(negated):
            return token
        if negated:
            raise self._error("expected a token such as <think> or <[1000]> after '!'")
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
