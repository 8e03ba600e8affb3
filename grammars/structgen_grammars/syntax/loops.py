"""Rewrites recursion that only repeats as loops, which keeps the texts.

With `list ::= item "," list` or `sum ::= sum "+" sum`, an Earley parser has more to do after each item than after the
one before. With a loop it has not, and a rule that no longer recurs can be a part of a lexeme.
"""

from collections.abc import Callable

from structgen_grammars.regex import tree
from structgen_grammars.regex.tree import EMPTY, NOTHING, Choice, Node, Repeat, Sequence, choice, repeat, sequence, walk
from structgen_grammars.syntax.nodes import GrammarRule

_MAX_STEPS = 200_000
# Rules that only call each other at their ends are an automaton, whose regex can be exponentially larger.
_MAX_REGEX_NODES = 20_000
_MAX_DEPTH = 300


def finite_nodes(root: Node) -> dict[Node, int]:
    """The nodes that reach no cycle, children first, each with its number of nodes when written out in full."""
    sizes: dict[Node, int] = {}
    for node in walk(root):
        if all(child in sizes for child in node.children()):
            sizes[node] = 1 + sum(sizes[child] for child in node.children())
    return sizes


def make_loops(root: Node) -> None:
    """Change the rules' bodies in place. Every rule must be able to end."""
    finite, depth = finite_nodes(root), tree.depth(root)
    bodies = {rule: rule.body for rule in reversed(walk(root)) if isinstance(rule, GrammarRule) and rule not in finite}
    steps = 0
    try:
        for rule in bodies:
            if steps < _MAX_STEPS:
                steps += _rewrite(rule, finite)
        largest = max(finite_nodes(root).values())
        if largest <= max(_MAX_REGEX_NODES, *finite.values()) and tree.depth(root) <= max(_MAX_DEPTH, depth):
            return
    except RecursionError:
        pass
    for rule, body in bodies.items():
        rule.body = body


def _rewrite(rule: GrammarRule, finite: dict[Node, int]) -> int:
    """R = R i R | p R | R s | b becomes U (i U)*, where U = p* b s*. Returns the steps taken."""
    head, tail = _Ends(rule, finite, last=False), _Ends(rule, finite, last=True)
    after, others = head.split(rule.body)
    infix, suffix = tail.split(after)
    prefix, base = tail.split(others)
    match base:
        case Sequence([*first, Repeat(item, 0, None)]) if after is prefix is NOTHING:  # R = b (i R)*
            between, rest = tail.split(item)
            if rest is NOTHING:
                infix, base = between, sequence(*first)
    if not infix is suffix is prefix is NOTHING:
        unit = sequence(repeat(prefix), base, repeat(suffix))
        rule.body = repeat(unit, 1) if infix is EMPTY else sequence(unit, repeat(sequence(infix, unit)))
    return len(head.known) + len(tail.known)


class _Ends:
    """Finds where a rule stands first, or last, in the texts of a node."""

    def __init__(self, rule: GrammarRule, finite: dict[Node, int], last: bool) -> None:
        self.known: dict[Node, tuple[Node, Node]] = {rule: (EMPTY, NOTHING)}
        self._finite, self._last = finite, last

    def split(self, node: Node) -> tuple[Node, Node]:
        """What stands beside the rule where it is at that end, and the node's other texts."""
        if node not in self.known:
            self.known[node] = (NOTHING, node)  # Always true, and so right for a cycle that comes back here.
            if node not in self._finite and (found := self._split(node))[0] is not NOTHING:
                self.known[node] = found
        return self.known[node]

    def _split(self, node: Node) -> tuple[Node, Node]:
        match node:
            case GrammarRule(body=body):
                return self.split(body)
            case Choice(items):
                parts = [self.split(item) for item in items]
                return choice(*(beside for beside, _ in parts)), choice(*(others for _, others in parts))
            case Repeat(item, 0, 1):
                beside, others = self.split(item)
                return beside, repeat(others, 0, 1)
            case Sequence(items):
                join: Callable[[Node], Node] = (
                    (lambda end: sequence(*items[:-1], end)) if self._last else (lambda end: sequence(end, *items[1:]))
                )
                beside, others = self.split(items[-1 if self._last else 0])
                return join(beside), join(others)
        return NOTHING, node
