"""A deterministic automaton for an expression, built only as far as it is asked about.

A state is a set of parses, and a parse is the chain of what remains to be matched. A recursive rule ends its chains
in a `Return`, which all its callers share, as in an Earley parser. Equal states are equal sets, so no work repeats.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from structgen_grammars.backends.parses.leaves import FreeLeaf, character
from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Sequence, Text, walk
from structgen_grammars.syntax.nodes import FreeText, Token
from structgen_grammars.syntax.tokens import listed_tokens
from structgen_grammars.vocabulary import Vocabulary

MAX_PARSE_STEPS = 400_000  # For one mask, token or forced run
_MAX_REMEMBERED = 60_000  # Parses in all the states that are kept

# (node, progress, the parse after that node), or a Return, or None at the end of the output
Parse = Any
State = frozenset[Parse]
DEAD: State = frozenset()


@dataclass(eq=False, slots=True)
class Return:
    """What follows a rule that began at one point."""

    waiting: list[Parse] = field(default_factory=list)


@dataclass(frozen=True, eq=False, slots=True)
class _Call:
    node: Node
    may_be_empty: bool


@dataclass(slots=True)
class Column:
    """All that can be read next in a state."""

    scanning: list[Parse] = field(default_factory=list)  # The parses that take a byte
    tokens: list[Parse] = field(default_factory=list)  # Those that take a whole token
    entries: list[Parse] = field(default_factory=list)  # Those at a part that is read elsewhere
    is_whole: bool = False
    moves: list[tuple[int, State]] | None = None


class Automaton:
    """The `foreign` nodes are left for the caller to read, and those in `may_be_empty` are also passed over.

    With `max_count`, a repeat of more is taken to be unbounded. It belongs to one thread at a time.
    """

    def __init__(
        self,
        root: Node,
        vocabulary: Vocabulary,
        foreign: Collection[Node],
        may_be_empty: Collection[Node],
        max_count: float = math.inf,
    ) -> None:
        self._foreign, self._max_count = foreign, max_count
        self._stand_ins: dict[Node, Node | _Call] = {}
        self._texts: dict[Node, bytes] = {}
        self._free: dict[Node, FreeLeaf] = {}
        self._starts: dict[Node, Any] = {}
        self._listed: dict[Node, frozenset[int]] = {}
        self._empty = _empty_nodes(root, foreign, may_be_empty)
        seen: set[Node] = set()
        for node in walk(root):
            self._prepare(node, vocabulary)
            cyclic = (child for child in node.children() if child not in seen and child not in foreign)
            self._stand_ins |= {child: _Call(child, child in self._empty) for child in cyclic}
            seen.add(node)
        self._counts_tokens = any(leaf.start.tokens_left < math.inf for leaf in self._free.values())
        self._columns: dict[State, Column] = {}
        self._predictions: dict[frozenset[tuple[_Call, Parse]], Column] = {}
        self._num_remembered = 0
        self.steps_left = MAX_PARSE_STEPS
        self.start: State = frozenset([self._begin(root, None)])

    def refuel(self) -> None:
        """Begin the work for another mask or token."""
        self.steps_left = MAX_PARSE_STEPS
        if self._num_remembered > _MAX_REMEMBERED:
            self._columns, self._predictions, self._num_remembered = {}, {}, 0

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            cause = f"the output can be read in too many ways here (limit MAX_PARSE_STEPS = {MAX_PARSE_STEPS:,})"
            raise GrammarLimitError(cause, hint="Make the constraint less ambiguous.")

    def column(self, state: State) -> Column:
        column = self._columns.get(state)
        if column is None:
            column, callers = self._close(list(state), None)
            if callers:
                predicted = self._predict(frozenset(callers))
                column.scanning += predicted.scanning
                column.tokens += predicted.tokens
                column.entries += predicted.entries
            self._columns[state] = column
            self._num_remembered += 4 + len(state) + len(column.scanning)
        return column

    def moves(self, state: State) -> list[tuple[int, State]]:
        """Sets of bytes that have none in common, each with the state that it leads to."""
        column = self.column(state)
        if column.moves is None:
            by_bytes: dict[int, list[Parse]] = {}
            for parse in column.scanning:
                for after, codes in self._scan(*parse):
                    by_bytes.setdefault(codes, []).append(after)
            groups: list[tuple[int, list[Parse]]] = []
            for codes, parses in by_bytes.items():
                self.spend(len(parses) + len(groups) // 4)
                for index, (others, earlier) in enumerate(groups[:]):
                    if shared := codes & others:
                        groups[index] = (shared, earlier + parses)
                        groups += [(others ^ shared, earlier)] * (others != shared)
                        codes ^= shared
                groups += [(codes, parses)] * bool(codes)
            self.spend(num_parses := sum(len(parses) for _, parses in groups))
            self._num_remembered += num_parses // 8  # They are shared, so each takes only its place in a set.
            column.moves = [(codes, state_of(parses)) for codes, parses in groups]
        return column.moves

    def after_byte(self, state: State, code: int) -> State:
        for codes, after in self.moves(state):
            if codes >> code & 1:
                return after
        return DEAD

    def after_token(self, state: State, token: int) -> list[Parse]:
        """The parses that take the token as a whole."""
        return [then for node, _, then in self.column(state).tokens if (token in self._listed[node]) != node.negated]

    def listed(self, node: Token) -> frozenset[int]:
        return self._listed[node]

    def between_tokens(self, state: State) -> State:
        """The state once a token has ended."""
        if not self._counts_tokens:
            return state
        return state_of([(p[0], p[1]._replace(is_paid=False), p[2]) if _is_at(p, FreeText) else p for p in state])

    def _prepare(self, node: Node, vocabulary: Vocabulary) -> None:
        match node:
            case Text(value, marker):
                self._texts[node] = value.encode()
                parts = vocabulary.split_at_markers(value, control=True) if marker else [value]
                if any(vocabulary.is_special(vocabulary.markers[name]) for name in parts[1::2]):
                    items = (Choice((Text(p), Token((p,)))) if i % 2 else Text(p) for i, p in enumerate(parts))
                    self._stand_ins[node] = stand_in = Sequence(tuple(items))
                    for part in walk(stand_in):
                        self._prepare(part, vocabulary)
            case Chars(ranges):
                self._starts[node] = character(ranges)
            case FreeText():
                self._free[node] = FreeLeaf(node)
                self._starts[node] = self._free[node].start
            case Token():
                self._listed[node] = frozenset(listed_tokens(node, vocabulary))
            case Repeat(item, least, most):
                least = 0 if item in self._empty else least if least <= self._max_count else 1
                self._starts[node] = (least, math.inf if most is None or most > self._max_count else most)

    def _begin(self, node: Node, then: Parse) -> Parse:
        return self._stand_ins.get(node, node), self._starts.get(node, 0), then

    def _close(
        self, pending: list[Parse], returns: dict[_Call, Return] | None
    ) -> tuple[Column, list[tuple[_Call, Parse]]]:
        """Follow the parses as far as they go without reading.

        Calls are only listed, unless `returns` has those of the rules that begin here.
        """
        column, callers, seen = Column(), [], set()
        own = set(returns.values() if returns else ())
        roomiest: dict[tuple[Node, Parse], float] = {}
        while pending:
            parse = pending.pop()
            if parse in seen:
                continue
            seen.add(parse)
            self.spend(1)
            if parse is None:
                column.is_whole = True
                continue
            if isinstance(parse, Return):
                pending += () if parse in own else parse.waiting
                continue
            node, progress, then = parse
            if isinstance(node, Text):
                (column.scanning if node.value else pending).append(parse if node.value else then)
            elif isinstance(node, Chars):
                column.scanning.append(parse)
            elif isinstance(node, FreeText):
                column.scanning.append(parse)
                pending += [then] * self._free[node].may_end(progress)
            elif isinstance(node, Sequence):
                rest = then if progress + 1 >= len(node.items) else (node, progress + 1, then)
                pending.append(self._begin(node.items[progress], rest) if node.items else then)
            elif isinstance(node, Repeat):
                least, most = progress
                if not least:
                    if roomiest.get((node, then), 0) >= most:
                        continue
                    roomiest[node, then] = most
                    pending.append(then)
                pending.append(
                    self._begin(node.item, (node, (max(0, least - 1), most - 1), then) if most > 1 else then)
                )
            elif isinstance(node, Token):
                column.tokens.append(parse)
            elif node in self._foreign:
                column.entries.append(parse)
                pending += [then] * (node in self._empty)
            elif not isinstance(node, _Call):
                pending += (self._begin(child, then) for child in node.children())
            elif not isinstance(then, tuple):  # Nothing of the caller remains, so the rule can return in its stead.
                pending.append(self._inside(node, then))
            else:
                pending += [then] * node.may_be_empty
                if returns is None:
                    callers.append((node, then))
                    continue
                if node not in returns:
                    own.add(returns.setdefault(node, Return()))
                    pending.append(self._inside(node, returns[node]))
                returns[node].waiting.append(then)
        return column, callers

    def _inside(self, call: _Call, then: Parse) -> Parse:
        return call.node, self._starts.get(call.node, 0), then

    def _predict(self, callers: frozenset[tuple[_Call, Parse]]) -> Column:
        """The same callers get the same Returns, so that a state that comes again is seen to."""
        if callers not in self._predictions:
            returns: dict[_Call, Return] = {}
            for call, then in callers:
                returns.setdefault(call, Return()).waiting.append(then)
            column, _ = self._close([self._inside(call, back) for call, back in returns.items()], returns)
            self._predictions[callers] = column
            self._num_remembered += len(column.scanning)
        return self._predictions[callers]

    def _scan(self, node: Node, progress: Any, then: Parse) -> Iterable[tuple[Parse, int]]:
        if isinstance(node, Text):
            text = self._texts[node]
            return [(then if progress + 1 == len(text) else (node, progress + 1, then), 1 << text[progress])]
        if isinstance(node, FreeText):
            self.spend(self._free[node].count_steps(progress))
        moves = self._free[node].moves(progress) if isinstance(node, FreeText) else progress.moves
        return [(then if rest is None else (node, rest, then), codes) for rest, codes in moves.items()]


def state_of(parses: Collection[Parse]) -> State:
    """The parses as a state. Of those that differ only in how much room they have left, the roomiest is enough."""
    if len(parses) == 1:
        return frozenset(parses)
    best: dict[Hashable, tuple[float, Parse]] = {}
    for parse in parses:
        key, room = parse, 0.0
        if _is_at(parse, Repeat) and not parse[1][0]:
            key, room = (parse[0], parse[2]), parse[1][1]
        elif _is_at(parse, FreeText):
            counted = "tokens_left" if parse[1].tokens_left < math.inf else "chars_left"
            key, room = (parse[0], parse[1]._replace(**{counted: -1}), parse[2]), getattr(parse[1], counted)
        if key not in best or best[key][0] < room:
            best[key] = (room, parse)
    return frozenset(parse for _, parse in best.values())


def within_reach(state: State, num_bytes: int) -> State:
    """A state that takes the same next token, if that has at most so many bytes, but without counts that lie beyond."""
    return state_of([_within_reach(parse, num_bytes) for parse in state])


def _empty_nodes(root: Node, foreign: Collection[Node], known: Collection[Node]) -> set[Node]:
    """The nodes that match the empty text."""
    empty, nodes, num_found = set(known), [node for node in walk(root) if node not in foreign], -1
    while num_found < len(empty):
        num_found = len(empty)
        for node in nodes:
            parts = [child in empty for child in node.children()]
            is_optional = isinstance(node, Repeat) and not node.least
            if is_optional or (any(parts) if isinstance(node, Choice) else all(parts) and not node.min_chars):
                empty.add(node)
    return empty


def _within_reach(parse: Parse, reach: int) -> Parse:
    chain = []
    while isinstance(parse, tuple):
        node, progress, parse = parse
        if isinstance(node, Repeat) and progress[1] > reach:
            progress = (min(progress[0], reach), math.inf)
        elif isinstance(node, FreeText):
            chars_left = math.inf if progress.chars_left > reach else progress.chars_left
            progress = progress._replace(chars_left=chars_left, tokens_left=progress.tokens_left and math.inf)
        chain.append((node, progress))
    for node, progress in reversed(chain):
        parse = (node, progress, parse)
    return parse


def _is_at(parse: Parse, kind: type[Node]) -> bool:
    return isinstance(parse, tuple) and isinstance(parse[0], kind)
