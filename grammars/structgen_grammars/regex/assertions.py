"""Turns a pattern into the set of whole strings in which it is found. Anchors and look-around become algebra.

A look-ahead is an intersection with all that follows it, and a look-behind with all that precedes it. So a pattern
is read as a sequence from left to right, and a group that holds an assertion is multiplied out over the rest.
That builds no automaton, so long repeats cost nothing. What it cannot express is left to `lookaround`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from structgen_grammars.regex import charsets, ecma
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.expressions import Regex
from structgen_grammars.regex.lookaround import without_assertions
from structgen_grammars.regex.translation import regex_of
from structgen_grammars.regex.tree import Anchor, Chars, Choice, Look, Node, Repeat, Sequence, Text, group

_MAX_BRANCHES = 2_000
_MAX_UNROLLED = 16
_MAX_DEPTH = 160  # The schema compiler recurses through an expression.


@lru_cache(maxsize=256)
def language(pattern: str) -> Regex:
    """The strings that contain a match of a schema's pattern."""
    root = ecma.parse(pattern).root
    try:
        return _Translator().follow(rx.ANYTHING, (root,), rx.ANYTHING, whole=True)
    except _BeyondAlgebra:
        anything = Repeat(Chars(charsets.ANY), 0, None)
        return without_assertions(Sequence((anything, root, anything)), _MAX_DEPTH)


def whole_matches(root: Node) -> Regex | None:
    """The strings that a `regex` matches from start to end, or None if it takes an automaton to say which."""
    match root:
        case Repeat(Sequence([Look(_, False, True) as look, Chars() as char])):
            root = Sequence((replace(root, item=group([look, char])), Anchor.END))
    try:
        return _Translator().follow(rx.EMPTY_STRING, (root,), rx.EMPTY_STRING, whole=True)
    except _BeyondAlgebra:
        return None


class _BeyondAlgebra(Exception):
    pass


class _Translator:
    def __init__(self) -> None:
        self._num_branches = 0

    def follow(self, before: Regex, nodes: tuple[Node, ...], end: Regex, whole: bool) -> Regex:
        """Strings of `before`, then the nodes, then `end`. `whole` says that `before` is all the text so far."""
        self._num_branches += 1
        if self._num_branches > _MAX_BRANCHES:
            raise _BeyondAlgebra
        run: list[Regex] = []
        for index, node in enumerate(nodes):
            if (plain := _plain(node)) is None:
                before = rx.sequence(before, *run)
                return before if before is rx.NOTHING else self._step(before, node, nodes[index + 1 :], end, whole)
            run.append(plain)
        return rx.sequence(before, *run, end)

    def _step(self, before: Regex, node: Node, rest: tuple[Node, ...], end: Regex, whole: bool) -> Regex:
        match node:
            case Sequence(items):
                return self.follow(before, items + rest, end, whole)
            case Choice(branches):
                return rx.either(*(self.follow(before, _items(branch) + rest, end, whole) for branch in branches))
            case Repeat(Choice([Sequence([Look(_, False, True) as look, Chars() as char])])) if rest == (Anchor.END,):
                # ((?!x).)*$ : nowhere from here on does x begin.
                found = rx.both(self._ahead(look.body, whole=False), rx.repeat(rx.ANY_CHAR, 1, math.inf))
                run = regex_of(node, [rx.one_of(char.ranges)])
                return rx.sequence(before, rx.both(run, rx.other_than(rx.sequence(rx.ANYTHING, found))))
            case Repeat():
                return self.follow(before, _unroll(node) + rest, end, whole)
            case Anchor.START:
                if before.nullable and not whole:
                    raise _BeyondAlgebra
                return self.follow(rx.both(before, rx.EMPTY_STRING), rest, end, whole)
            case Look(body, True, negated):
                return self.follow(_look_behind(before, body, negated, whole), rest, end, whole)
        return self._look_ahead(before, node, rest, end, whole)

    def _look_ahead(self, before: Regex, node: Node, rest: tuple[Node, ...], end: Regex, whole: bool) -> Regex:
        if rest and isinstance(rest[0], Look) and rest[0].behind:  # Assertions at one place may trade places.
            return self.follow(before, (rest[0], node, *rest[1:]), end, whole)
        if whole and before.nullable and before is not rx.EMPTY_STRING and any(map(_has_start, (node, *rest))):
            later = rx.with_length(before, 1, math.inf)
            return rx.either(*(self._look_ahead(part, node, rest, end, whole) for part in (rx.EMPTY_STRING, later)))
        at_start = whole and before is rx.EMPTY_STRING
        if not before.nullable:
            node, *others = (_without_anchors(part, Anchor.START) for part in (node, *rest))
            rest = tuple(others)
        wanted = rx.EMPTY_STRING
        if isinstance(node, Look):
            wanted = self._ahead(node.body, at_start)
            wanted = rx.other_than(wanted) if node.negated else wanted
        return rx.sequence(before, rx.both(self.follow(rx.EMPTY_STRING, rest, end, at_start), wanted))

    def _ahead(self, body: Node, whole: bool) -> Regex:
        return self.follow(rx.EMPTY_STRING, (body,), rx.ANYTHING, whole)


def _items(node: Node) -> tuple[Node, ...]:
    return node.items if isinstance(node, Sequence) else (node,)


def _look_behind(before: Regex, body: Node, negated: bool, whole: bool) -> Regex:
    wanted = _plain(body)
    if wanted is None or (not whole and before.shortest < wanted.longest):  # It may reach back past a look-ahead.
        raise _BeyondAlgebra
    ending = rx.sequence(rx.ANYTHING, wanted)
    return rx.both(before, rx.other_than(ending) if negated else ending)


def _plain(node: Node) -> Regex | None:
    """The strings that the node matches, or None if that depends on what surrounds it."""
    if not isinstance(node, Text | Chars | Repeat | Sequence | Choice):
        return None
    parts = []
    for child in node.children():
        if (part := _plain(child)) is None:
            return None
        parts.append(part)
    return regex_of(node, parts)


def _unroll(node: Repeat) -> tuple[Node, ...]:
    """The same repeat with no assertion under a loop."""
    item, least, most = node.item, node.least, node.most

    def remaining(part: Node, num_taken: int) -> Repeat:
        return Repeat(part, 0, None if most is None else most - num_taken)

    if least > _MAX_UNROLLED:
        raise _BeyondAlgebra
    if least:
        return (item,) * least + (remaining(item, least),)
    if most in (0, 1):
        return (group([], [item]),) if most else ()
    # Only the first and last turns can touch an end of the text.
    middle = _without_anchors(item, Anchor.START, Anchor.END)
    if _plain(middle) is None:
        if most is None or most > _MAX_UNROLLED:
            raise _BeyondAlgebra
        return (group([], [item, remaining(item, 1)]),)
    return (group([], [item], [item, remaining(middle, 2), item]),)


def _without_anchors(node: Node, *anchors: Anchor) -> Node:
    """The node at a place where those anchors cannot match."""
    match node:
        case Sequence(items) | Choice(items):
            return type(node)(tuple(_without_anchors(item, *anchors) for item in items))
        case Repeat(item, least, most):
            return Repeat(_without_anchors(item, *anchors), least, most)
        case Look(body, False, negated):
            return Look(_without_anchors(body, *anchors), False, negated)
    return Chars(()) if node in anchors else node


def _has_start(node: Node) -> bool:
    parts = (node.body,) if isinstance(node, Look) and not node.behind else node.children()
    return node is Anchor.START or any(map(_has_start, parts))
