"""A set of texts, as a graph of nodes. Nodes compare by identity and may be shared; only a Rule closes a cycle."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from structgen_grammars.errors import GrammarError, GrammarLimitError

Ranges = tuple[tuple[int, int], ...]  # Of code points: inclusive, sorted and apart.
MAX_REPEAT_COUNT = 1_000_000


@dataclass(frozen=True, eq=False, slots=True)
class Text:
    """Exactly this text. If it is a `marker`, a control token may stand for its name within it."""

    value: str
    marker: bool = False

    def __post_init__(self) -> None:
        if not self.value.isascii() and any("\ud800" <= char <= "\udfff" for char in self.value):
            raise GrammarError(f"{self.value[:40]!r} holds a lone surrogate, which UTF-8 cannot encode")


@dataclass(frozen=True, eq=False, slots=True)
class Chars:
    """Any one of these characters."""

    ranges: Ranges

    def __contains__(self, char: str) -> bool:
        return any(low <= ord(char) <= high for low, high in self.ranges)


@dataclass(frozen=True, eq=False, slots=True)
class Sequence:
    """Each item in turn."""

    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Choice:
    """Any one item."""

    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Repeat:
    """The item from `least` to `most` times; None is no limit."""

    item: Expression
    least: int
    most: int | None


@dataclass(eq=False, slots=True)
class Rule:
    """A named expression, whose body is filled in after it is first referred to."""

    name: str
    body: Expression


@dataclass(frozen=True, eq=False, slots=True)
class FreeText:
    """Any text that holds none of `excludes`. One of `before` follows it, and must not complete an exclusion early."""

    excludes: tuple[str, ...] = ()
    before: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class Json:
    """One JSON value under a schema, which sits at `pointer` of the constraint."""

    schema_text: str
    pointer: str = "#"


Expression = Text | Chars | Sequence | Choice | Repeat | Rule | FreeText | Json

EMPTY = Text("")
NOTHING = Choice(())  # The functions below keep it from being a part of anything else.


def chars(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Expression:
    """One character in the ranges, or outside them. Surrogates are never characters."""
    inside = complement(ranges) if negated else ranges
    kept = complement([*complement(inside), (0xD800, 0xDFFF)])
    if len(kept) == 1 and kept[0][0] == kept[0][1]:
        return Text(chr(kept[0][0]))
    return Chars(kept) if kept else NOTHING


def one_of(characters: str) -> Expression:
    """Any one of the characters."""
    return chars((ord(char), ord(char)) for char in characters)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The code points in none of the ranges, which may overlap."""
    gaps, start = [], 0
    for low, high in (*sorted(ranges), (0x110000, 0x110000)):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def sequence(*items: Expression) -> Expression:
    """The items in turn, with neighbouring plain texts joined."""
    if NOTHING in items:
        return NOTHING
    joined: list[Expression] = []
    for plain, run in itertools.groupby(items, lambda item: isinstance(item, Text) and not item.marker):
        if not plain:
            joined += run
        elif value := "".join(item.value for item in run if isinstance(item, Text)):
            joined.append(Text(value))
    return Sequence(tuple(joined)) if len(joined) > 1 else joined[0] if joined else EMPTY


def choice(*items: Expression) -> Expression:
    """Any one of the items."""
    possible = tuple(item for item in items if item is not NOTHING)
    return Choice(possible) if len(possible) > 1 else possible[0] if possible else NOTHING


def repeat(item: Expression, least: int = 0, most: int | None = None) -> Expression:
    """The item from `least` to `most` times."""
    if max(least, most or 0) > MAX_REPEAT_COUNT:
        raise GrammarLimitError(f"the repeat count {max(least, most or 0)} is over the limit of {MAX_REPEAT_COUNT}")
    if item is NOTHING or (most is not None and most < least):
        return NOTHING if least else EMPTY
    if most == 0 or (isinstance(item, Text) and not item.value):
        return EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


def children(node: Expression) -> tuple[Expression, ...]:
    """The nodes that this one is made of."""
    if isinstance(node, (Sequence, Choice)):
        return node.items
    if isinstance(node, Repeat):
        return (node.item,)
    return (node.body,) if isinstance(node, Rule) else ()


def walk(root: Expression) -> list[Expression]:
    """Every node once, each after its children except where a cycle forbids it."""
    order, seen, stack = [], {root}, [(root, iter(children(root)))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order


def is_recursive(root: Expression) -> bool:
    """Whether some rule refers to itself."""
    seen: set[Expression] = set()
    for node in walk(root):
        if not seen.issuperset(children(node)):
            return True
        seen.add(node)
    return False


def depth(root: Expression) -> int:
    """The longest chain of nodes, each a part of the one before, that closes no cycle."""
    depths: dict[Expression, int] = {}
    for node in walk(root):
        depths[node] = 1 + max((depths.get(child, 0) for child in children(node)), default=0)
    return depths[root]


def shortest_lengths(root: Expression) -> dict[Expression, float]:
    """For each node, the fewest characters that it matches: infinity if it can never end."""
    lengths = dict.fromkeys(walk(root), math.inf)
    changed = True
    while changed:
        changed = False
        for node, known in lengths.items():
            lengths[node] = _shortest(node, [lengths[child] for child in children(node)])
            changed |= lengths[node] < known
    return lengths


def _shortest(node: Expression, parts: list[float]) -> float:
    match node:
        case Text(value):
            return len(value)
        case Chars() | Json():
            return 1
        case Choice():
            return min(parts, default=math.inf)
        case Repeat(least=least):
            return least and least * parts[0]
    return sum(parts)
