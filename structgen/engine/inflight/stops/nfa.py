"""Builds one Thompson automaton from all of a request's stop patterns.

Python's own engine tests single characters, so classes and case folding are exactly those of `re`. Only its
backtracking is replaced.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from structgen.engine.inflight.stops import context
from structgen_grammars.regex import python, tree
from structgen_grammars.regex.nfa import Unroller
from structgen_grammars.regex.python import PythonChar

MAX_PATTERN_BYTES = 256
# Bounds the work for each character of output. Classes, branches and repeated copies count; plain text does not.
MAX_STATES = 1024
_RANGE_CHARS_PER_STATE = 512  # `re` compiles a range one character at a time, up to U+FFFF.

# ASCII, and one character of each sort beyond it that `\d`, `\s`, `\w` or case folding tells apart.
_SAMPLES = "".join(map(chr, range(128))) + "é٣\u2003—\u212aſİ"
_SAMPLES_BY_KIND = {kind: "".join(c for c in _SAMPLES if context.kind_of(c) == kind) for kind in context.KINDS}
_SAMPLES_BY_KIND[context.LAST_NEWLINE] = "\n"


class StopPatternError(ValueError):
    """The refusal of a stop. `param` is the parameter at fault: "stop" or "stop_regex"."""

    def __init__(self, message: str, param: str = "stop_regex") -> None:
        super().__init__(message)
        self.param = param


@dataclass(frozen=True, slots=True)
class CharTest:
    """One character's worth of a pattern. `kinds` has every kind of character that it can match."""

    matches: Callable[[str], object]
    kinds: frozenset[int]


@dataclass(eq=False, repr=False, slots=True)  # A repr would follow every path.
class Vertex:
    """Reads a character if it has a `test`, ends a match if it has a `pattern`, and else just leads on."""

    targets: list[Vertex]
    test: CharTest | None = None
    pattern: int | None = None
    allowed: int = context.ANYWHERE  # The contexts in which it may be passed.
    live: int = 0  # The contexts from which some further text leads to a match.


def build_nfa(patterns: Sequence[str]) -> tuple[Vertex, int]:
    """The automaton's start, and its size."""
    builder = _StopUnroller()
    starts = [builder.add_pattern(pattern, index) for index, pattern in enumerate(patterns)]
    start = builder.fork([starts[patterns.index(pattern)] for pattern in dict.fromkeys(patterns)])
    _mark_live(builder.vertices)
    return start, len(builder.vertices) + MAX_STATES - builder.budget


class _StopUnroller(Unroller[Vertex]):
    def __init__(self) -> None:
        self.vertices: list[Vertex] = []
        self._tests: dict[tuple[str, int], CharTest] = {}
        self._built: set[tree.Node] = set()
        self.budget = MAX_STATES
        self._pattern = ""

    def add_pattern(self, pattern: str, index: int) -> Vertex:
        self._pattern = pattern
        if len(pattern.encode(errors="surrogatepass")) > MAX_PATTERN_BYTES:
            raise StopPatternError(f"the pattern {pattern[:40]!r}... is longer than {MAX_PATTERN_BYTES} bytes")
        try:
            root = python.parse(pattern)
        except (re.error, OverflowError, ValueError) as error:
            raise self._error(f"is not valid: {error}") from None
        start = self.unroll(root, self.fork([], pattern=index))
        if tree.shortest_lengths(root)[root] == 0:
            raise self._error("matches the empty string, so it would stop every output at once")
        return start

    def charge(self, node: tree.Node) -> None:
        if feature := python.irregular_feature(node):
            raise self._error(f"has {feature}, which is not supported")
        if isinstance(node, PythonChar) and node.literal and node not in self._built:
            self._built.add(node)
        elif not isinstance(node, tree.Sequence):
            self._spend(1)

    def fork(self, targets: list[Vertex], **fields: Any) -> Vertex:
        self.vertices.append(Vertex(targets, **fields))
        return self.vertices[-1]

    def leaf(self, node: tree.Node, follow: Vertex) -> Vertex:
        if isinstance(node, tree.Anchor):
            return self.fork([follow], allowed=context.OF_ANCHOR[node])
        assert isinstance(node, PythonChar)
        key = (repr(node.item), node.flags)
        if key not in self._tests:
            self._tests[key] = self._test(node)
        return self.fork([follow], test=self._tests[key])

    def _test(self, node: PythonChar) -> CharTest:
        self._spend(sum(min(high - low, 0xFFFF) for low, high in node.listed) // _RANGE_CHARS_PER_STATE)
        compiled = node.compile()
        kinds = {kind for kind, samples in _SAMPLES_BY_KIND.items() if compiled.search(samples)}
        if node.literal:
            kinds.add(context.kind_of(node.literal))
        elif any(high > 127 for _, high in node.listed):  # The samples may miss these.
            kinds |= {context.OTHER_WORD, context.OTHER}
        return CharTest(compiled.match, frozenset(kinds))

    def _spend(self, states: int) -> None:
        self.budget -= states
        if self.budget < 0:
            raise self._error(f"takes the patterns past their limit of {MAX_STATES} states; use smaller repeat counts")

    def _error(self, problem: str) -> StopPatternError:
        return StopPatternError(f"the pattern {self._pattern!r} {problem}")


def _mark_live(vertices: list[Vertex]) -> None:
    """Find where a match can still be reached, so that no text is held back for one that cannot."""
    changed = True
    while changed:
        changed = False
        for vertex in vertices:
            live = context.ANYWHERE if vertex.pattern is not None else 0
            for target in vertex.targets:
                live |= target.live
            if vertex.test:
                live = sum(context.AHEAD[kind] for kind in vertex.test.kinds if live & context.BEHIND[kind])
            changed |= vertex.live != live & vertex.allowed
            vertex.live = live & vertex.allowed
