"""Builds one Thompson automaton from all of a request's stop patterns.

Python's own parser reads the patterns and Python's own engine tests single characters, so syntax, classes and case
folding are exactly those of `re`. Only its backtracking is replaced.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from structgen.engine.inflight.stops import context
from structgen.engine.inflight.stops.errors import StopPatternError
from structgen_grammars.regex.python import NOT_REGULAR

MAX_PATTERN_BYTES = 256
# Bounds the work for each character of output. Classes, branches and repeated copies count; plain text does not.
MAX_STATES = 1024
_RANGE_CHARS_PER_STATE = 512  # `re` compiles a range one character at a time, up to U+FFFF.

_SPANS = ("LITERAL", "RANGE")
# ASCII, and one character of each sort beyond it that `\d`, `\s`, `\w` or case folding tells apart.
_SAMPLES = "".join(map(chr, range(128))) + "é٣\u2003—\u212aſİ"


@dataclass(frozen=True, slots=True)
class CharTest:
    """One character's worth of a pattern. `kinds` has every kind of character that it can match."""

    matches: Callable[[str], object]
    kinds: frozenset[int]


@dataclass(eq=False, slots=True)
class Node:
    """Reads a character if it has a `test`, ends a match if it has a `pattern`, and else just leads on."""

    targets: list[Node] = field(default_factory=list)
    test: CharTest | None = None
    pattern: int | None = None
    allowed: int = context.ANYWHERE  # The contexts in which it may be passed.
    live: int = 0  # The contexts from which some further text leads to a match.


def build_nfa(patterns: Sequence[str]) -> Node:
    """The automaton's start."""
    builder = _Builder()
    start = builder.node([builder.add_pattern(pattern, index) for index, pattern in enumerate(patterns)])
    _mark_live(builder.nodes)
    return start


class _Builder:
    """Works from a pattern's end to its start, so that each part is built knowing what follows it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._tests: dict[tuple[str, int], CharTest] = {}
        self._built: set[int] = set()
        self._budget = MAX_STATES
        self._pattern = ""

    def add_pattern(self, pattern: str, index: int) -> Node:
        self._pattern = pattern
        self._built.clear()
        if len(pattern.encode(errors="surrogatepass")) > MAX_PATTERN_BYTES:
            raise StopPatternError(f"the pattern {pattern[:40]!r}... is longer than {MAX_PATTERN_BYTES} bytes")
        try:
            parsed = _parser.parse(pattern)
        except (re.error, OverflowError, ValueError) as error:
            raise self._error(f"is not valid: {error}") from None
        start = self._sequence(parsed, parsed.state.flags, self.node([], pattern=index))
        if parsed.getwidth()[0] == 0:
            raise self._error("matches the empty string, so it would stop every output at once")
        return start

    def node(self, targets: list[Node], **fields: Any) -> Node:
        self.nodes.append(Node(targets, **fields))
        return self.nodes[-1]

    def _sequence(self, items: Any, flags: int, follow: Node) -> Node:
        for item in reversed(items):
            follow = self._item(item, flags, follow)
        return follow

    def _item(self, item: tuple[Any, Any], flags: int, follow: Node) -> Node:
        name, argument = item[0].name, item[1]
        if name in NOT_REGULAR:
            raise self._error(f"has {NOT_REGULAR[name]}, which is not supported")
        if name != "LITERAL" or id(item) in self._built:
            self._spend(1)
        self._built.add(id(item))
        if name == "BRANCH":
            return self.node([self._sequence(branch, flags, follow) for branch in argument[1]])
        if name == "SUBPATTERN":
            _, added, removed, items = argument
            return self._sequence(items, _compiler._combine_flags(flags, added, removed), follow)
        if name in ("MAX_REPEAT", "MIN_REPEAT"):  # The match that ends first wins, so greed makes no difference.
            return self._repeat(argument, flags, follow)
        if name == "AT":
            return self.node([follow], allowed=context.contexts_of(argument.name, flags))
        return self.node([follow], test=self._test(item, flags))

    def _repeat(self, argument: tuple[int, int, Any], flags: int, follow: Node) -> Node:
        least, most, items = argument
        start = follow
        if most == _parser.MAXREPEAT:
            start = self.node([follow])
            start.targets.append(self._sequence(items, flags, start))
            most = least
        if not items:
            return start
        for _ in range(most - least):
            start = self.node([follow, self._sequence(items, flags, start)])
        for _ in range(least):
            start = self._sequence(items, flags, start)
        return start

    def _test(self, item: tuple[Any, Any], flags: int) -> CharTest:
        key = (repr(item), flags)
        if key not in self._tests:
            members = item[1] if item[0].name == "IN" else []
            spans = [value if op.name == "RANGE" else (value, value) for op, value in members if op.name in _SPANS]
            self._spend(sum(min(high - low, 0xFFFF) for low, high in spans) // _RANGE_CHARS_PER_STATE)
            matches = _compiler.compile(_parser.SubPattern(_parser.State(), [item]), flags).match
            samples = _SAMPLES + (chr(item[1]) if item[0].name == "LITERAL" else "")
            kinds = {context.kind_of(char) for char in filter(matches, samples)}
            if context.NEWLINE in kinds:
                kinds.add(context.LAST_NEWLINE)
            if item[0].name == "NOT_LITERAL" or any(high > 127 for _, high in spans):
                kinds |= {context.OTHER_WORD, context.OTHER}
            self._tests[key] = CharTest(matches, frozenset(kinds))
        return self._tests[key]

    def _spend(self, states: int) -> None:
        self._budget -= states
        if self._budget < 0:
            raise self._error(f"takes the patterns past their limit of {MAX_STATES} states; use smaller repeat counts")

    def _error(self, problem: str) -> StopPatternError:
        return StopPatternError(f"the pattern {self._pattern!r} {problem}")


def _mark_live(nodes: list[Node]) -> None:
    """Find where a match can still be reached, so that no text is held back for one that cannot."""
    changed = True
    while changed:
        changed = False
        for node in nodes:
            live = context.ANYWHERE if node.pattern is not None else 0
            for target in node.targets:
                live |= target.live
            if node.test:
                live = sum(context.AHEAD[kind] for kind in node.test.kinds if live & context.BEHIND[kind])
            changed |= node.live != live & node.allowed
            node.live = live & node.allowed
