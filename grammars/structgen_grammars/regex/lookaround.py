"""Rewrites any pattern with assertions as one with none, by building its automaton and reading that back.

Each assertion stands in the expression as a mark: a surrogate, which no text holds. A state is a formula over
expressions, each a claim about the rest of the text. Passing the mark of a look-ahead adds its body as a further claim.
The body of a look-behind is searched for all along, by a formula of its own that the state carries.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache

from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.regex import charsets, tree
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.regex.tree import Anchor, Chars, Look, Node, Repeat, Sequence, Text
from structgen_grammars.schema.limits import Budget

_FOUND = 0xDFFF  # The mark after the body of a look-behind
_MARKS = range(0xD800, _FOUND)

# One of the clauses holds. In a clause, the rest of the text is in each expression that has True, and in no other.
_Formula = frozenset[frozenset[tuple[Regex, bool]]]
_State = tuple[_Formula, tuple[tuple[int, _Formula], ...]]  # With the search for each look-behind that may yet be met
_TRUE: _Formula = frozenset({frozenset()})
_FALSE: _Formula = frozenset()
_END = -1


def without_assertions(root: Node, max_depth: int, extra_steps: int = 0) -> Regex:
    """The texts that match from start to end, as a plain expression whose parts are shared."""
    budget = Budget()
    budget.grant(extra_steps)
    try:
        regex = _read_back(_Explorer(budget).moves(root), budget)
    except GrammarLimitError:
        raise _too_large() from None
    depths: dict[Regex, int] = {}
    for part in rx.walk(regex):
        depths[part] = 1 + max(map(depths.__getitem__, part.parts), default=0)
    if depths[regex] > max_depth:
        raise _too_large()
    return regex


def as_tree(regex: Regex) -> Node:
    """A plain expression, for the back ends."""
    nodes: dict[Regex, Node] = {}
    for part in rx.walk(regex):
        items = [nodes[inner] for inner in part.parts]
        if part.op is Op.CHARS:
            nodes[part] = tree.chars(part.chars)
        elif part.op is Op.REPEAT:
            nodes[part] = tree.repeat(items[0], part.low, None if part.high == math.inf else int(part.high))
        else:
            nodes[part] = tree.sequence(*items) if part.op is Op.SEQUENCE else tree.choice(*items)
    return nodes[regex]


def _too_large() -> GrammarLimitError:
    return GrammarLimitError(
        "the look-around and word boundaries make too large an automaton",
        hint="Use fewer of them, or smaller repeat counts where they apply.",
    )


def _claim(regex: Regex) -> _Formula:
    return _FALSE if regex is rx.NOTHING else _TRUE if regex is rx.ANYTHING else frozenset({frozenset({(regex, True)})})


def _either(left: _Formula, right: _Formula) -> _Formula:
    return _TRUE if _TRUE in (left, right) else left | right


class _Explorer:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._automata = budget, Automata(budget)
        self._codes: dict[tuple[Regex, bool, bool], int] = {}
        self._looks: dict[int, tuple[Regex, bool, bool]] = {}  # By mark: the body, whether behind, whether negated
        self._marks_in = cache(self._find_marks)
        self._one_of = cache(lambda groups: rx.one_of(charsets.union(groups)))

    def moves(self, root: Node) -> list[dict[int, Regex]]:
        """For each state, what leads to each other one and to `_END`. The first is the start."""
        start, found = _claim(self._marked(root)), rx.one_of(((_FOUND, _FOUND),))
        behind = ((code, body) for code, (body, is_behind, _) in self._looks.items() if is_behind)
        searches = tuple((code, _claim(rx.sequence(rx.ANYTHING, body, found))) for code, body in behind)
        states: list[_State] = [(start, searches)]
        numbers, moves = {states[0]: 0}, []
        for state in states:
            rest, targets = self._leave(state)
            moves.append({_END: rest} if rest is not rx.NOTHING else {})
            for target, groups in targets.items():
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
                moves[-1][numbers[target]] = self._one_of(tuple(groups))
        return moves

    def _marked(self, node: Node) -> Regex:
        match node:
            case Text(value):
                return rx.literal(value)
            case Chars(chars):
                return rx.one_of(chars)
            case Repeat(item, least, most):
                return rx.repeat(self._marked(item), least, math.inf if most is None else most)
            case Anchor.START | Anchor.END:
                return self._marked(Look(Chars(charsets.ANY), node is Anchor.START, negated=True))
            case Look(body, behind, negated):
                look = self._marked(body), behind, negated
                code = self._codes.setdefault(look, _MARKS.start + len(self._codes))
                if code not in _MARKS:
                    raise _too_large()
                self._looks[code] = look
                return rx.one_of(((code, code),))
        return (rx.sequence if isinstance(node, Sequence) else rx.either)(*map(self._marked, node.children()))

    def _find_marks(self, regex: Regex) -> frozenset[int]:
        """Those inside the bodies of its assertions too."""
        own = list(charsets.codes(charsets.within(regex.chars, _MARKS.start, _FOUND)))
        bodies = (self._looks[code][0] for code in own if code != _FOUND)
        return frozenset(own).union(*map(self._marks_in, (*regex.parts, *bodies)))

    def _leave(self, state: _State) -> tuple[Regex, dict[_State, list[CharSet]]]:
        """What ends the text from here with no further state, and the characters that lead to each next state."""
        formula, searches = state
        claims = [claim for clause in formula for claim in clause]
        is_plain = all(wanted and not self._marks_in(regex) for regex, wanted in claims)
        if is_plain and all(len(clause) == 1 for clause in formula):  # So a long repeat need not be counted out.
            return rx.either(*(regex for regex, _ in claims)), {}
        formula, searches = self._pass_marks(formula, dict(searches))
        clauses = formula.union(*(search for _, search in searches))
        targets = defaultdict(list)
        for chars in self._automata.groups(regex for clause in clauses for regex, _ in clause):
            if following := self._after(formula, code := chars[0][0]):
                needed = frozenset().union(*(self._marks_in(regex) for clause in following for regex, _ in clause))
                kept = tuple((mark, self._after(search, code)) for mark, search in searches if mark in needed)
                targets[following, kept].append(chars)
        may_end = any(all(regex.nullable == wanted for regex, wanted in clause) for clause in formula)
        return rx.EMPTY_STRING if may_end else rx.NOTHING, targets

    def _pass_marks(self, formula: _Formula, searches: dict[int, _Formula]) -> _State:
        """The same state, in which no expression need pass a mark before the next character."""

        @cache
        def holds(code: int) -> _Formula:
            body, behind, negated = self._looks[code]
            if behind:
                found = self._replace(self._replace(searches[code], passed), self._found_here)
            else:
                found = passed(rx.sequence(body, rx.ANYTHING))
            return self._opposite(found) if negated else found

        @cache
        def passed(regex: Regex) -> _Formula:
            result, ways = _FALSE, [(regex, _TRUE)]
            for rest, condition in ways:
                self._budget.spend(len(ways))
                result = _either(result, self._both(condition, _claim(rest)))
                for code in self._marks_in(rest) - {_FOUND}:
                    if (further := self._automata.after(rest, code)) is not rx.NOTHING:
                        way = further, self._both(condition, holds(code))
                        ways += [way] if way[1] and way not in ways else []
            return result

        passed_searches = tuple((code, self._replace(search, passed)) for code, search in searches.items())
        return self._replace(formula, passed), passed_searches

    def _found_here(self, regex: Regex) -> _Formula:
        if _FOUND not in self._marks_in(regex):  # It comes from a look-ahead inside the look-behind.
            return _claim(regex)
        return _FALSE if self._automata.after(regex, _FOUND) is rx.NOTHING else _TRUE

    def _after(self, formula: _Formula, code: int) -> _Formula:
        return self._replace(formula, lambda regex: _claim(self._automata.after(regex, code)))

    def _replace(self, formula: _Formula, meaning: Callable[[Regex], _Formula]) -> _Formula:
        result = _FALSE
        for clause in formula:
            product = _TRUE
            for regex, wanted in clause:
                product = self._both(product, meaning(regex) if wanted else self._opposite(meaning(regex)))
            result = _either(result, product)
        return result

    def _both(self, left: _Formula, right: _Formula) -> _Formula:
        self._budget.spend(1 + len(left) * len(right))
        if _TRUE in (left, right):
            return right if left == _TRUE else left
        clauses = {first | second for first in left for second in right}
        clauses = {clause for clause in clauses if len(dict(clause)) == len(clause)}  # None may contradict itself.
        self._budget.spend(len(clauses) ** 2 // 16)
        return frozenset(clause for clause in clauses if not any(other < clause for other in clauses))

    def _opposite(self, formula: _Formula) -> _Formula:
        result = _TRUE
        for clause in formula:
            result = self._both(result, frozenset(frozenset({(regex, not wanted)}) for regex, wanted in clause))
        return result


def _read_back(moves: list[dict[int, Regex]], budget: Budget) -> Regex:
    """Takes out one state after another, always one that few paths run through, and joins the paths."""
    sources: dict[int, dict[int, None]] = defaultdict(dict)
    moves.append({0: rx.EMPTY_STRING})
    for state, targets in enumerate(moves):
        for target in targets.keys() - {state}:
            sources[target][state] = None

    def rank(state: int) -> tuple[int, int]:
        return len(sources[state]) * len(moves[state].keys() - {state, _END}), -state

    left = set(range(len(moves) - 1))
    queue = sorted(map(rank, left))
    while left:
        entry = heapq.heappop(queue)
        if (state := -entry[1]) not in left or entry != rank(state):
            continue
        left.remove(state)
        loop = rx.repeat(moves[state].pop(state, rx.NOTHING), 0, math.inf)
        for source in sources[state]:
            way_in = moves[source].pop(state)
            for target, way_out in moves[state].items():
                path = rx.sequence(way_in, loop, way_out)
                moves[source][target] = rx.either(moves[source].get(target, rx.NOTHING), path)
                budget.spend(10 + len(path.parts) // 4)
                if source != target:
                    sources[target][source] = None
        for target in moves[state]:
            sources[target].pop(state)
        for neighbour in left.intersection((*sources[state], *moves[state])):
            heapq.heappush(queue, rank(neighbour))
    return moves[-1].get(_END, rx.NOTHING)
