"""Runs the stop patterns over a growing text, in time linear in the text.

A state lists the attempts still alive, oldest first, each with the automaton nodes that it has reached. Where two
attempts meet at a node the older keeps it, since the leftmost start wins. Steps between states are remembered.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from structgen.engine.inflight.stops import context
from structgen.engine.inflight.stops.nfa import Node, build_nfa

_MAX_REMEMBERED = 50_000  # Nodes, in all the remembered steps of one request.

Attempts = tuple[tuple[Node, ...], ...]
Hit = tuple[int, int]  # Which attempt matched, and which pattern.
Found = tuple[int, int, int]  # End, start and index of a match: the least of these wins.


@dataclass(eq=False, slots=True)
class _State:
    before: int  # The kind of the last character.
    attempts: Attempts
    steps: dict[tuple[str, int], _Step] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Step:
    hit: Hit | None  # A match that ends before the character.
    survivors: tuple[int, ...]  # Attempts that live on; the one past the last begins at the character.
    target: _State


class PatternSet:
    """The patterns of one request, shared by its outputs."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._start = build_nfa(patterns)
        self._states: dict[tuple[int, Attempts], _State] = {}
        self._num_remembered = 0

    def state(self, before: int, attempts: Attempts) -> _State:
        """The one state with these contents."""
        return self._states.setdefault((before, attempts), _State(before, attempts))

    def step(self, state: _State, char: str, kind: int) -> _Step:
        """Read a character, or the end of the text if `char` is empty."""
        step = state.steps.get((char, kind))
        if step is None:
            if self._num_remembered > _MAX_REMEMBERED:
                self._forget()
            step = state.steps[char, kind] = self._compute(state, char, kind)
            self._num_remembered += 16 + sum(len(nodes) + 4 for nodes in step.target.attempts)
        return step

    def _compute(self, state: _State, char: str, kind: int) -> _Step:
        here, behind = context.context(state.before, kind), context.BEHIND[kind]
        seen: set[Node] = set()
        survivors: dict[int, tuple[Node, ...]] = {}
        for attempt, nodes in enumerate((*state.attempts, (self._start,))):
            reached, patterns = [], []
            for node in _closure(nodes, here, seen):
                if node.pattern is not None:
                    patterns.append(node.pattern)
                elif node.test and node.targets[0].live & behind and node.test.matches(char):
                    reached.append(node.targets[0])
            if patterns:
                return _Step((attempt, min(patterns)), (), state)
            if reached:
                survivors[attempt] = tuple(reached)
        return _Step(None, tuple(survivors), self.state(kind, tuple(survivors.values())))

    def _forget(self) -> None:
        states, self._states, self._num_remembered = self._states, {}, 0
        for state in list(states.values()):
            state.steps.clear()


def _closure(nodes: Sequence[Node], here: int, seen: set[Node]) -> Iterator[Node]:
    """The nodes reached without reading, in the context `here`, that no older attempt has reached."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node.live & here and node not in seen:
            seen.add(node)
            if node.test or not node.targets:
                yield node
            else:
                stack += node.targets


class PatternScanner:
    """One output's progress through a PatternSet. Positions count characters from the start of the output."""

    def __init__(self, patterns: PatternSet) -> None:
        self._patterns = patterns
        self._state = patterns.state(context.EDGE, ())
        self._starts: list[int] = []  # Where each of the state's attempts began.
        self._position = 0

    @property
    def earliest_start(self) -> int:
        """No later match can begin before this position."""
        return self._starts[0] if self._starts else self._position

    def scan(self, text: str) -> Found | None:
        """Read the text of one token, after which `$` holds."""
        for char in text[:-1]:
            if found := self._read(char, context.kind_of(char)):
                return found
        if text[-1] == "\n":  # It is the last newline only until more text comes, so that reading is not kept.
            saved = self._state, self._starts, self._position
            found = self._read("\n", context.LAST_NEWLINE) or self._at_end()
            self._state, self._starts, self._position = saved
            return found or self._read("\n", context.NEWLINE)
        return self._read(text[-1], context.kind_of(text[-1])) or self._at_end()

    def _read(self, char: str, kind: int) -> Found | None:
        step = self._patterns.step(self._state, char, kind)
        if step.hit:
            return self._found(step.hit)
        starts = [*self._starts, self._position]
        self._starts = [starts[attempt] for attempt in step.survivors]
        self._state = step.target
        self._position += 1
        return None

    def _at_end(self) -> Found | None:
        hit = self._patterns.step(self._state, "", context.EDGE).hit
        return self._found(hit) if hit else None

    def _found(self, hit: Hit) -> Found:
        attempt, pattern = hit
        return self._position, self._starts[attempt], pattern
