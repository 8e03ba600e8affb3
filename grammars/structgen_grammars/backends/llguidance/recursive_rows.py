"""A grammar that is cut into lexemes, and which of them the parser can want together or in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from structgen_grammars.regex.expressions import Regex
from structgen_grammars.regex.tree import Choice, Node, Repeat, Sequence, walk
from structgen_grammars.schema.limits import Budget


@dataclass(eq=False, slots=True)
class Lexeme(Node):
    """One use of a regular part: a single lexeme, until it is cut into `pieces`."""

    source: Node
    regex: Regex  # Its texts, or more if it is not `exact`
    exact: bool
    pieces: Node | None = None
    loop: Loop | None = None  # Of which it is the run

    def children(self) -> tuple[Node, ...]:
        return (self.pieces,) if self.pieces else ()


@dataclass(eq=False, slots=True)
class Loop(Node):
    """Any number of `options` and `others`, from `least` up. The `run` takes all the options that come together."""

    options: list[Node]
    others: list[Node]
    least: int  # 0 or 1
    run: Lexeme | None = None

    def children(self) -> tuple[Node, ...]:
        return (self.run, *self.others) if self.run else tuple(self.others)


class Rows:
    """Takes a rule to return to any of its callers, so each answer holds all that it should, and perhaps more.

    A set of lexemes is an int, with a bit for each.
    """

    def __init__(self, root: Node, overlap: Callable[[Regex, Regex], bool], budget: Budget) -> None:
        self._budget = budget
        nodes = walk(root)
        self.lexemes = [node for node in nodes if isinstance(node, Lexeme) and not node.children()]
        self._bits: dict[Node, int] = {lexeme: 1 << index for index, lexeme in enumerate(self.lexemes)}
        self._first = dict.fromkeys(nodes, 0) | self._bits
        self._optional: set[Node] = {lexeme for lexeme in self.lexemes if lexeme.regex.nullable}
        self._follow = dict.fromkeys(nodes, 0)
        inner = [node for node in nodes if node not in self._bits]
        self._settle(self._grow_first, inner)
        self._settle(self._grow_follow, inner[::-1])
        self._beside = dict.fromkeys(self.lexemes, 0)
        self._offer(self._first[root])
        self._offered: dict[Lexeme, int] = {}
        self._settle(lambda lexeme: self._grow_rows(lexeme, overlap), self.lexemes)

    def after(self, lexeme: Lexeme) -> list[Lexeme]:
        """The lexemes that may match the next text. A run never has to follow itself."""
        return list(self._members(self._follow[lexeme]))

    def beside(self, lexeme: Lexeme) -> list[Lexeme]:
        """The lexemes that the lexer may be reading at the same time, itself among them."""
        return list(self._members(self._beside[lexeme]))

    def _settle(self, grow: Callable[[Any], bool], nodes: list[Any]) -> None:
        while sum(map(grow, nodes)):
            self._budget.spend(len(nodes))

    def _grow_first(self, node: Node) -> bool:
        children, first = node.children(), 0
        for child in children:
            first |= self._first[child]
            if isinstance(node, Sequence) and child not in self._optional:
                break
        some_or_all = any if isinstance(node, Choice | Loop) else all
        optional = some_or_all(child in self._optional for child in children)
        optional |= isinstance(node, Repeat | Loop) and node.least == 0
        grown = (first, optional) != (self._first[node], node in self._optional)
        self._first[node] = first
        if optional:
            self._optional.add(node)
        return grown

    def _grow_follow(self, node: Node) -> bool:
        following, grown = self._follow[node], False
        repeats = isinstance(node, Loop) or (isinstance(node, Repeat) and node.most != 1)
        for child in reversed(node.children()):
            again = self._first[node] * repeats
            if isinstance(node, Loop) and child is node.run:
                again = 0
                for other in node.others:
                    again |= self._first[other]
            grown |= bool((following | again) & ~self._follow[child])
            self._follow[child] |= following | again
            if isinstance(node, Sequence):
                following = self._first[child] | following * (child in self._optional)
        return grown

    def _grow_rows(self, lexeme: Lexeme, overlap: Callable[[Regex, Regex], bool]) -> bool:
        """The lexer reports all the lexemes that match a text, and then the parser wants whatever follows any."""
        if self._offered.get(lexeme) == self._beside[lexeme]:
            return False
        self._offered[lexeme], row = self._beside[lexeme], 0
        for other in self.beside(lexeme):
            if other is lexeme or overlap(lexeme.regex, other.regex):
                row |= self._follow[other] | self._bits[other] * bool(other.loop)
        self._offer(row)
        return True

    def _offer(self, row: int) -> None:
        for lexeme in self._members(row):
            self._beside[lexeme] |= row

    def _members(self, lexemes: int) -> Iterator[Lexeme]:
        self._budget.spend(1 + lexemes.bit_count() // 8)
        while lexemes:
            lowest = lexemes & -lexemes
            yield self.lexemes[lowest.bit_length() - 1]
            lexemes ^= lowest
