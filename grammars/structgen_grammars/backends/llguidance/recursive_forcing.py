"""Tells whether the text that must close a recursive grammar can grow with the depth, with no choice in it."""

import graphlib
from collections.abc import Iterator

from structgen_grammars.regex.tree import Chars, Node, Repeat, Sequence, Text, is_recursive, shortest_lengths, walk

_Next = frozenset[int]  # Characters that can surely come next. Two of them are a choice, so no more are kept.


def piles_up(root: Node) -> bool:
    """Whether a node can be a part of itself with nothing but forced text between the two ends."""
    if not is_recursive(root):
        return False
    optional = {node for node, length in shortest_lengths(root).items() if not length}
    firsts = _firsts(root, optional)
    forced: dict[tuple[Node, _Next], list[tuple[Node, _Next]]] = {}
    pending: list[tuple[Node, _Next]] = [(root, frozenset())]
    while pending:
        if (place := pending.pop()) not in forced:
            parts = list(_parts(*place, firsts, optional))
            forced[place] = [(part, following) for part, following, has_choice in parts if not has_choice]
            pending += ((part, following) for part, following, _ in parts)
    try:
        graphlib.TopologicalSorter(forced).prepare()
    except graphlib.CycleError:
        return True
    return False


def _parts(
    node: Node, following: _Next, firsts: dict[Node, _Next], optional: set[Node]
) -> Iterator[tuple[Node, _Next, bool]]:
    """Each child, what can follow it, and whether there is a choice from its end up to the node's."""
    if isinstance(node, Repeat) and node.most is None:
        following = _either(following, firsts[node])
    has_choice = len(following) > 1
    for child in reversed(node.children()):
        yield child, following, has_choice
        if isinstance(node, Sequence):
            following = _either(firsts[child], following) if child in optional else firsts[child]
            has_choice |= len(following) > 1


def _firsts(root: Node, optional: set[Node]) -> dict[Node, _Next]:
    firsts: dict[Node, _Next] = dict.fromkeys(walk(root), frozenset())
    changed = True
    while changed:
        changed = False
        for node, known in firsts.items():
            found = _own_first(node)
            for child in node.children():
                found = _either(found, firsts[child])
                if isinstance(node, Sequence) and child not in optional:
                    break
            if len(found) > len(known):
                firsts[node], changed = found, True
    return firsts


def _own_first(node: Node) -> _Next:
    if isinstance(node, Chars):
        return frozenset([node.ranges[0][0], node.ranges[-1][1]])
    return frozenset(map(ord, node.value[:1] if isinstance(node, Text) else ""))


def _either(first: _Next, second: _Next) -> _Next:
    both = first | second
    return both if len(both) < 2 else frozenset([-1, -2])
