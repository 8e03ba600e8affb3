"""Thompson's construction: unrolls a tree into an automaton, whose vertices are the caller's own."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from structgen_grammars.regex.tree import Choice, Node, Repeat, Sequence

V = TypeVar("V")


class Unroller(ABC, Generic[V]):
    """Works from the end to the start, so that each part is built knowing what follows it."""

    def unroll(self, node: Node, follow: V) -> V:
        """The vertex from which the node is read, and then `follow`."""
        self.charge(node)
        match node:
            case Sequence(items):
                for item in reversed(items):
                    follow = self.unroll(item, follow)
                return follow
            case Choice(items):
                return self.fork([self.unroll(item, follow) for item in items])
            case Repeat(Sequence([])):  # Its copies might cost nothing, and then no budget would end them.
                return follow
            case Repeat(item, least, most):
                start = follow
                if most is None:
                    start = self.fork(targets := [follow])
                    targets.append(self.unroll(item, start))
                for _ in range(least, most or 0):
                    start = self.fork([follow, self.unroll(item, start)])
                for _ in range(least):
                    start = self.unroll(item, start)
                return start
        return self.leaf(node, follow)

    @abstractmethod
    def charge(self, node: Node) -> None:
        """Called before each copy of each node is built. It must raise once the automaton is too large."""

    @abstractmethod
    def fork(self, targets: list[V]) -> V:
        """A vertex that leads to each target without reading. It must keep this very list, which may grow."""

    @abstractmethod
    def leaf(self, node: Node, follow: V) -> V:
        """As `unroll`, for any node but a sequence, choice or repeat."""
