"""Runs the stop patterns over a growing text, in time linear in the text.

A state lists the attempts still alive, oldest first, each with the automaton vertices that it has reached. Where two
attempts meet at a vertex the older keeps it, since the leftmost start wins. Steps between states are remembered.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import FIFOCache

from structgen.engine.errors import RequestError
from structgen.engine.inflight.stops import context
from structgen.engine.inflight.stops.nfa import StopPatternError, Vertex, build_nfa

_MAX_REMEMBERED = 50_000  # Vertices, in all the remembered steps of one request.
_MOST_REQUEST_STATES = 100_000
_MOST_CREDIT = 50_000  # Vertices visited.

Attempts = tuple[tuple[Vertex, ...], ...]
Hit = tuple[int, int]  # Which attempt matched, and which pattern.
Found = tuple[int, int, int]  # End, start and index of a match: the least of these wins.


@dataclass(eq=False, slots=True, weakref_slot=True)
class _ScanState:
    before: int  # The kind of the last character.
    attempts: Attempts


@dataclass(frozen=True, slots=True)
class _ScanStep:
    hit: Hit | None  # A match that ends before the character.
    survivors: tuple[int, ...]  # Attempts that live on; the one past the last begins at the character.
    target: _ScanState

    def size(self) -> int:
        return 16 + sum(len(vertices) + 4 for vertices in self.target.attempts)


class PatternWork:
    """What all the patterns of one request share: their remembered steps, and a budget for working out new ones.

    That is done on the event loop. Each character that is read adds to the budget, up to what one pause may take.
    """

    def __init__(self, per_char: int = sys.maxsize) -> None:
        self.steps: FIFOCache[tuple[_ScanState, str, int], _ScanStep] = FIFOCache(_MAX_REMEMBERED, _ScanStep.size)
        self.size = 0
        self.is_spent = False
        self._credit, self._per_char = _MOST_CREDIT, per_char

    def earn(self, num_chars: int) -> None:
        self._credit = min(_MOST_CREDIT, self._credit + self._per_char * num_chars)

    def spend(self, num_vertices: int) -> None:
        """Raises a RequestError when the budget runs out."""
        self._credit -= num_vertices
        if self._credit < 0:
            self.is_spent = True
            cause = f"the patterns follow more states for each character than --max-stop-work ({self._per_char})"
            raise RequestError(f"{cause}; use smaller repeat counts", "sampling_params.stop_regex")


class PatternSet:
    """The patterns of one prompt, shared by its outputs."""

    def __init__(self, patterns: Sequence[str], work: PatternWork) -> None:
        self.work = work
        self._start, size = build_nfa(patterns)
        work.size += size
        if work.size > _MOST_REQUEST_STATES:
            raise StopPatternError(
                f"the different patterns of the batch have over {_MOST_REQUEST_STATES} states in all"
            )
        self._states: WeakValueDictionary[tuple[int, Attempts], _ScanState] = WeakValueDictionary()
        self._steps = work.steps

    def state(self, before: int, attempts: Attempts) -> _ScanState:
        """The one state with these contents."""
        return self._states.setdefault((before, attempts), _ScanState(before, attempts))

    def step(self, state: _ScanState, char: str, kind: int) -> _ScanStep:
        """Read a character, or the end of the text if `char` is empty."""
        try:
            return self._steps[state, char, kind]
        except KeyError:
            seen: set[Vertex] = set()
            step = self._steps[state, char, kind] = self._compute(state, char, kind, seen)
            self.work.spend(len(seen))
            return step

    def _compute(self, state: _ScanState, char: str, kind: int, seen: set[Vertex]) -> _ScanStep:
        here, behind = context.context(state.before, kind), context.BEHIND[kind]
        survivors: dict[int, tuple[Vertex, ...]] = {}
        for attempt, vertices in enumerate((*state.attempts, (self._start,))):
            reached, patterns = [], []
            for vertex in _closure(vertices, here, seen):
                if vertex.pattern is not None:
                    patterns.append(vertex.pattern)
                elif vertex.test and vertex.targets[0].live & behind and vertex.test.matches(char):
                    reached.append(vertex.targets[0])
            if patterns:
                return _ScanStep((attempt, min(patterns)), (), state)
            if reached:
                survivors[attempt] = tuple(reached)
        return _ScanStep(None, tuple(survivors), self.state(kind, tuple(survivors.values())))


def _closure(vertices: Sequence[Vertex], here: int, seen: set[Vertex]) -> Iterator[Vertex]:
    """The vertices reached without reading, in the context `here`, that no older attempt has reached."""
    stack = list(vertices)
    while stack:
        vertex = stack.pop()
        if vertex.live & here and vertex not in seen:
            seen.add(vertex)
            if vertex.test or not vertex.targets:
                yield vertex
            else:
                stack += vertex.targets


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
        if self._patterns.work.is_spent:  # The request has failed, and its outputs are being closed.
            return None
        self._patterns.work.earn(len(text))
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
