"""Proposes endings under a regex, choice, EBNF grammar or tag, by an Earley parse of the text's bytes.

Only a rule has an origin. Within one, an item is the list of what remains to be matched, so a regex needs no more
items than its automaton has states.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from structgen_grammars.matching.budget.leaves import LeafCloser, make_leaf
from structgen_grammars.matching.budget.prices import Prices
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.regex.tree import Choice, Node, Repeat, Sequence, walk
from structgen_grammars.syntax.nodes import GrammarRule, Json

_COMPARED = 16  # Endings that are handed on for each unit of variety


class _Todo(NamedTuple):
    node: Node
    progress: Any  # A leaf's state, or how many items of a sequence or repeat are matched
    then: _Todo | None


class _Parse(NamedTuple):
    """An Earley item: what is left to match of a rule that began at `origin`."""

    todo: _Todo | None
    rule: GrammarRule
    origin: Column


@dataclass(eq=False, slots=True)
class Column:
    """The parse after some bytes."""

    scanning: list[_Parse] = field(default_factory=list)  # Those at a leaf
    waiting: dict[GrammarRule, list[_Parse]] = field(default_factory=dict)  # What follows each rule that begins here
    exits: dict[GrammarRule, bytes] = field(default_factory=dict)  # The shortest text that ends the output after each
    is_whole: bool = False


class ExpressionCloser:
    def __init__(self, root: Node, prices: Prices, closer_of: Callable[[Json], LeafCloser], work: Work) -> None:
        self._root = GrammarRule("", root)
        nodes = walk(self._root)
        leaves = ((node, make_leaf(node, closer_of, prices.vocabulary)) for node in nodes)
        self._leaves: dict[Node, LeafCloser] = {node: leaf for node, leaf in leaves if leaf}
        self._shortest = {node: leaf.endings(leaf.start, 1, work)[0] for node, leaf in self._leaves.items()}
        inner = [node for node in nodes if node not in self._leaves]
        while sum(self._shorten(node, prices, work) for node in inner):
            pass
        self.start = Column(exits={self._root: b""})
        self._fill(self.start, [_Parse(self._begin(root, None), self._root, self.start)], work)

    def read(self, state: Column, more: bytes, work: Work) -> Column | None:
        for code in more:
            work.spend(len(state.scanning))
            byte, moved = bytes([code]), []
            for todo, rule, origin in state.scanning:
                assert todo
                progress = self._leaves[todo.node].read(todo.progress, byte, work)
                if progress is not None:
                    moved.append(_Parse(_Todo(todo.node, progress, todo.then), rule, origin))
            if not moved:
                return None
            state = Column()
            self._fill(state, moved, work)
        return state

    def endings(self, state: Column, variety: int, work: Work) -> list[bytes]:
        found = [b""] * state.is_whole
        for todo, rule, origin in state.scanning:
            assert todo
            rest = self._remainder(todo.then, work) + origin.exits[rule]
            found += (ending + rest for ending in self._leaves[todo.node].endings(todo.progress, variety, work))
        return sorted(dict.fromkeys(found), key=len)[: _COMPARED * variety]

    def _shorten(self, node: Node, prices: Prices, work: Work) -> bool:
        known, parts = self._shortest.get(node), [self._shortest.get(child) for child in node.children()]
        work.spend(len(parts))
        if isinstance(node, Repeat):
            parts *= node.least
        if not isinstance(node, Choice):
            parts = [None if None in parts else b"".join(filter(None, parts))]
        if (best := prices.cheapest([known, *parts])) is not None:
            self._shortest[node] = best
        return best != known

    def _begin(self, node: Node, then: _Todo | None) -> _Todo:
        return _Todo(node, self._leaves[node].start if node in self._leaves else 0, then)

    def _fill(self, column: Column, pending: list[_Parse], work: Work) -> None:
        seen = set()
        while pending:
            if (item := pending.pop()) not in seen:
                work.spend(4)
                seen.add(item)
                pending += self._follow(column, item, work)
        while sum(self._shorten_exit(column, rule, work) for rule in column.waiting):
            pass

    def _follow(self, column: Column, item: _Parse, work: Work) -> Iterable[_Parse]:
        """The items that this one leads to without another byte."""
        todo, rule, origin = item
        if todo is None:
            column.is_whole |= rule is self._root
            return () if origin is column else origin.waiting.get(rule, ())
        node, progress, then = todo
        onward: list[_Todo | None]
        if isinstance(node, GrammarRule):
            column.waiting.setdefault(node, []).append(_Parse(then, rule, origin))
            passed = [_Parse(then, rule, origin)] * (not self._shortest[node])
            return [_Parse(self._begin(node.body, None), node, column), *passed]
        if isinstance(node, Choice):
            onward = [self._begin(option, then) for option in node.items]
        elif isinstance(node, Sequence):
            is_last = progress + 1 == len(node.items)
            onward = [self._begin(node.items[progress], then if is_last else _Todo(node, progress + 1, then))]
        elif isinstance(node, Repeat) and node not in self._leaves:
            count = progress + 1 if node.most is not None else min(progress + 1, node.least)
            onward = [self._begin(node.item, _Todo(node, count, then))] * (progress != node.most)
            onward += [then] * (progress >= node.least)
        else:
            column.scanning.append(item)
            onward = [then] * self._leaves[node].is_whole(progress, work)
        return [_Parse(following, rule, origin) for following in onward]

    def _shorten_exit(self, column: Column, rule: GrammarRule, work: Work) -> bool:
        known = column.exits.get(rule)
        for todo, outer, origin in column.waiting[rule]:
            if outer in origin.exits:
                text = self._remainder(todo, work) + origin.exits[outer]
                column.exits[rule] = min(column.exits.get(rule, text), text, key=len)
        return column.exits.get(rule) != known

    def _remainder(self, todo: _Todo | None, work: Work) -> bytes:
        """The shortest text for sequences and repeats that are under way."""
        parts: list[bytes] = []
        while todo:
            node, progress, todo = todo
            if isinstance(node, Repeat):
                parts.append(self._shortest[node.item] * (node.least - progress))
            else:
                parts += (self._shortest[item] for item in node.children()[progress:])
        work.spend(2 + len(parts))
        return b"".join(parts)
