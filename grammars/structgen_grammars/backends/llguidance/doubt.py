"""Tells whether llguidance's greedy lexer could lose a parse of an expression.

The text between two anchors is one lexeme, so a parse is lost only at the edge of a value or a recursive rule: where a
byte could begin one and also go on with something else, or could go on with one that might have ended. Every state of
the text's automaton is searched for such a byte. Any error is on the side of doubt.
"""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from structgen_grammars.backends.parses.automaton import Automaton, Parse, State, state_of
from structgen_grammars.backends.parses.leaves import byte_set
from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.regex.tree import Chars, Node, Text, walk
from structgen_grammars.syntax.nodes import FreeText, GrammarRule, Json, Token
from structgen_grammars.vocabulary import Vocabulary

_MAX_COUNT = 12  # A repeat of more is searched as if it had no bound.


class Outline(NamedTuple):
    """The outside of a value or rule, in sets of bytes."""

    first: int
    may_be_empty: bool = False
    more: tuple[int, ...] = ()  # A whole one can go on only with a byte of each of these in turn,
    gap: int = 0  # after any number of these.


def needs_parses(root: Node) -> bool:
    """Whether the expression has a part that the one grammar cannot hold at all."""
    within_rules = (node for rule in _recursive_rules(root) for node in walk(rule))
    return any(map(is_about_tokens, walk(root))) or any(isinstance(node, Json) for node in within_rules)


def is_about_tokens(node: Node) -> bool:
    """Whether it is a token, or free text with a limit, which no rule or lexeme can say."""
    return isinstance(node, Token) or (isinstance(node, FreeText) and min(node.max_chars, node.max_tokens) < math.inf)


def is_in_doubt(root: Node, values: Mapping[Node, Outline], vocabulary: Vocabulary) -> bool:
    """`values` has an outline for each Json node."""
    rules = _recursive_rules(root)
    if root in rules or not (rules or values):
        return False
    try:
        return _Search(
            root, {**values, **{rule: _outline(rule, vocabulary) for rule in rules}}, vocabulary
        ).finds_doubt()
    except GrammarLimitError:
        return True


def _recursive_rules(root: Node) -> list[Node]:
    """The outermost rules that reach a cycle."""
    finite: set[Node] = set()
    for node in walk(root):
        if finite.issuperset(node.children()):
            finite.add(node)
    rules, pending, seen = [], [root], finite
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            rules += [node] * isinstance(node, GrammarRule)
            pending += () if isinstance(node, GrammarRule) else node.children()
    return rules


def _outline(rule: Node, vocabulary: Vocabulary) -> Outline:
    automaton = Automaton(rule, vocabulary, (), ())
    alphabet: set[int] = set()
    for node in walk(rule):
        if isinstance(node, Text):
            alphabet.update(node.value.encode())
        elif isinstance(node, Chars | FreeText):
            alphabet.update(
                code for code in range(256) if code > 127 or isinstance(node, FreeText) or chr(code) in node
            )
    first = sum(codes for codes, _ in automaton.moves(automaton.start))
    return Outline(first, automaton.column(automaton.start).is_whole, (byte_set(alphabet),))


class _Search:
    def __init__(self, root: Node, outlines: Mapping[Node, Outline], vocabulary: Vocabulary) -> None:
        self._outlines = outlines
        self._automaton = Automaton(root, vocabulary, outlines, (), _MAX_COUNT)

    def finds_doubt(self) -> bool:
        automaton = self._automaton
        pending, seen = [automaton.start], set()
        while pending:
            state = _past_lone_text(pending.pop())
            if state in seen:
                continue
            seen.add(state)
            taken = sum(codes for codes, _ in automaton.moves(state))
            pending += (after for _, after in automaton.moves(state))
            for outline, after in self._anchors(state):
                first = self._first(outline, after)
                if first & taken or self._runs_on(outline, after):
                    return True
                taken |= first
                pending.append(after)
        return False

    def _anchors(self, state: State) -> list[tuple[Outline, State]]:
        """The different values and rules that may begin here, each with the state after it."""
        found: dict[Hashable, tuple[Outline, list[Parse]]] = {}
        for node, _, then in self._automaton.column(state).entries:
            found.setdefault(node.key if isinstance(node, Json) else node, (self._outlines[node], []))[1].append(then)
        return [(outline, state_of(parses)) for outline, parses in found.values()]

    def _first(self, outline: Outline, after: State) -> int:
        """The bytes that may come first in the anchor or, if that is empty, after it."""
        if not outline.may_be_empty:
            return outline.first
        first = outline.first | sum(codes for codes, _ in self._automaton.moves(after))
        return first | self._entering(after)

    def _entering(self, state: State) -> int:
        first = 0
        for node, _, _ in self._automaton.column(state).entries:
            first |= -1 if self._outlines[node].may_be_empty else self._outlines[node].first
        return first

    def _runs_on(self, outline: Outline, after: State) -> bool:
        """Whether what follows the anchor could be taken for more of it."""
        pending, seen = [(after, 0)] * bool(outline.more), set()
        while pending:
            state, index = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            self._automaton.spend(1)
            if index == len(outline.more):
                return True
            for wanted, onward in ((outline.more[index], index + 1), (0 if index else outline.gap, 0)):
                if wanted & self._entering(state):
                    return True
                pending += ((target, onward) for codes, target in self._automaton.moves(state) if codes & wanted)
        return False


def _past_lone_text(state: State) -> State:
    """Fixed text that is the only parse has no rival, and most of a tag is that."""
    if len(state) == 1:
        (parse,) = state
        if isinstance(parse, tuple) and isinstance(parse[0], Text):
            return frozenset([parse[2]])
    return state
