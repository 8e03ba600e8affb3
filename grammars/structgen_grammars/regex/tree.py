"""The syntax tree of a regex. Nodes compare by identity and may be shared.

A dialect's reader keeps the pattern's shape, with `group` for each pair of parentheses. The back ends take a tree
built by `chars`, `sequence`, `choice` and `repeat`, which simplify it, and with no `Anchor` or `Look` in it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from structgen_grammars.errors import GrammarError, GrammarLimitError
from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet

MAX_REPEAT_COUNT = 1_000_000
REPEAT_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Node:
    """A set of texts."""

    __slots__ = ()

    def children(self) -> tuple[Node, ...]:
        """The nodes whose texts make up this one's."""
        return ()

    @property
    def min_chars(self) -> int:
        """The fewest characters that it matches besides its children's."""
        return 0


@dataclass(frozen=True, eq=False, slots=True)
class Text(Node):
    """Exactly this text. If it is a `marker`, a control token may stand for its name within it."""

    value: str
    marker: bool = False

    def __post_init__(self) -> None:
        if not self.value.isascii() and any("\ud800" <= char <= "\udfff" for char in self.value):
            raise GrammarError(f"{self.value[:40]!r} holds a lone surrogate, which UTF-8 cannot encode")

    @property
    def min_chars(self) -> int:
        return len(self.value)


@dataclass(frozen=True, eq=False, slots=True)
class Chars(Node):
    """Any one of these characters."""

    ranges: CharSet
    min_chars = 1

    def __contains__(self, char: str) -> bool:
        return charsets.contains(self.ranges, ord(char))


@dataclass(frozen=True, eq=False, slots=True)
class Sequence(Node):
    """Each item in turn."""

    items: tuple[Node, ...]

    def children(self) -> tuple[Node, ...]:
        return self.items


@dataclass(frozen=True, eq=False, slots=True)
class Choice(Node):
    """Any one item."""

    items: tuple[Node, ...]

    def children(self) -> tuple[Node, ...]:
        return self.items


@dataclass(frozen=True, eq=False, slots=True)
class Repeat(Node):
    """The item from `least` to `most` times; None is no limit."""

    item: Node
    least: int
    most: int | None

    def children(self) -> tuple[Node, ...]:
        return (self.item,)


@dataclass(frozen=True, eq=False, slots=True)
class Look(Node):
    """Holds where `body` matches just after a position, or just behind it. It takes no text, so it has no children."""

    body: Node
    behind: bool
    negated: bool


class Anchor(Node, Enum):
    """Holds at certain positions, and takes no text."""

    START = auto()
    END = auto()
    END_BUT_FOR_NEWLINE = auto()  # Python's `$`, which also holds before a newline that ends the text
    LINE_START = auto()
    LINE_END = auto()
    WORD_EDGE = auto()
    NOT_WORD_EDGE = auto()
    ASCII_WORD_EDGE = auto()
    NOT_ASCII_WORD_EDGE = auto()


EMPTY = Text("")
NOTHING = Choice(())  # The simplifying functions keep it from being a part of anything else.


def group(*branches: Iterable[Node]) -> Choice:
    """Alternatives as they were written: each is a Sequence, however short."""
    return Choice(tuple(Sequence(tuple(branch)) for branch in branches))


def chars(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Node:
    """One character in the ranges, or outside them."""
    kept = charsets.invert(ranges) if negated else charsets.of(ranges)
    if len(kept) == 1 and kept[0][0] == kept[0][1]:
        return Text(chr(kept[0][0]))
    return Chars(kept) if kept else NOTHING


def one_of(characters: str) -> Node:
    """Any one of the characters."""
    return chars(charsets.of_text(characters))


def sequence(*items: Node) -> Node:
    """The items in turn, with neighbouring plain texts joined."""
    if NOTHING in items:
        return NOTHING
    joined: list[Node] = []
    for plain, run in itertools.groupby(items, lambda item: isinstance(item, Text) and not item.marker):
        if not plain:
            joined += run
        elif value := "".join(item.value for item in run if isinstance(item, Text)):
            joined.append(Text(value))
    return Sequence(tuple(joined)) if len(joined) > 1 else joined[0] if joined else EMPTY


def choice(*items: Node) -> Node:
    """Any one of the items."""
    possible = tuple(item for item in items if item is not NOTHING)
    return Choice(possible) if len(possible) > 1 else possible[0] if possible else NOTHING


def repeat(item: Node, least: int = 0, most: int | None = None) -> Node:
    """The item from `least` to `most` times."""
    if max(least, most or 0) > MAX_REPEAT_COUNT:
        raise GrammarLimitError(f"the repeat count {max(least, most or 0)} is over the limit of {MAX_REPEAT_COUNT}")
    if item is NOTHING or (most is not None and most < least):
        return NOTHING if least else EMPTY
    if most == 0 or (isinstance(item, Text) and not item.value):
        return EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


def walk(root: Node) -> list[Node]:
    """Every node once, each after its children except where a cycle forbids it."""
    order, seen, stack = [], {root}, [(root, iter(root.children()))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(child.children())))
                break
        else:
            order.append(stack.pop()[0])
    return order


def is_recursive(root: Node) -> bool:
    """Whether some node is a part of itself."""
    seen: set[Node] = set()
    for node in walk(root):
        if not seen.issuperset(node.children()):
            return True
        seen.add(node)
    return False


def depth(root: Node) -> int:
    """The longest chain of nodes, each a part of the one before, that closes no cycle."""
    depths: dict[Node, int] = {}
    for node in walk(root):
        depths[node] = 1 + max((depths.get(child, 0) for child in node.children()), default=0)
    return depths[root]


def shortest_lengths(root: Node) -> dict[Node, float]:
    """For each node, the fewest characters that it matches: infinity if it can never end."""
    lengths = dict.fromkeys(walk(root), math.inf)
    changed = True
    while changed:
        changed = False
        for node, known in lengths.items():
            lengths[node] = _shortest(node, [lengths[child] for child in node.children()])
            changed |= lengths[node] < known
    return lengths


def _shortest(node: Node, parts: list[float]) -> float:
    match node:
        case Choice():
            return min(parts, default=math.inf)
        case Repeat(least=least):
            return least and least * parts[0]
    return node.min_chars + sum(parts)
