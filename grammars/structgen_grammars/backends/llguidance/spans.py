"""Where JSON values stand in an expression, which matters to llguidance's lexer and to a guard."""

import itertools
import math
import os
from functools import cache, reduce

from structgen_grammars.regex.tree import Choice, Node, Repeat, Sequence, Text, choice, sequence, walk
from structgen_grammars.syntax.nodes import GrammarRule, Json

_MAX_BRANCHES = 8


def find_spans(root: Node) -> list[tuple[Json, str]]:
    """Each JSON value, with the fixed text that is sure to come just before it. None may be in a recursive rule."""
    holders: set[Node] = set()
    for node in walk(root):
        if isinstance(node, Json) or not holders.isdisjoint(node.children()):
            holders.add(node)
    spans: list[tuple[Json, str]] = []

    @cache
    def follow(node: Node, lead: str) -> str:
        match node:
            case Text(value):
                return lead + value
            case Sequence(items):
                return reduce(lambda text, item: follow(item, text), items, lead)
            case Choice(items):
                return os.path.commonprefix([follow(item, lead)[::-1] for item in items])[::-1]  # noqa: RUF071
            case Repeat(item, most=most) if item in holders:
                follow(item, lead if most == 1 else "")
            case GrammarRule(body=body) if body in holders:
                follow(body, "")
            case Json():
                spans.append((node, lead))
        return ""

    follow(root, "")
    return spans


def split_branches(node: Node) -> list[Node]:
    """Alternatives that add up to the node, to be matched side by side.

    A schema's rules cut `{"name": ` into lexemes in their own way. Beside an alternative that begins with the same
    characters, the greedy lexer would follow the longer lexeme and lose the other alternative. A few
    branches are quicker than keeping every parse, and a choice between a call and an answer is common.
    """
    match node:
        case Sequence(items):
            parts = [split_branches(item) for item in items]
            if 1 < math.prod(map(len, parts)) <= _MAX_BRANCHES:
                return [sequence(*picked) for picked in itertools.product(*parts)]
        case Choice(items):
            branches = [branch for item in items for branch in split_branches(item)]
            if len(branches) == len(items):
                others = [item for item in items if not _opens_with_json(item)]
                branches = [item for item in items if _opens_with_json(item)] + ([choice(*others)] if others else [])
            if 1 < len(branches) <= _MAX_BRANCHES:
                return branches
    return [node]


def _opens_with_json(node: Node) -> bool:
    match node:
        case Sequence(items):
            return _opens_with_json(next((i for i in items if not isinstance(i, Text) or i.value), items[0]))
        case Choice(items):
            return any(map(_opens_with_json, items))
        case Repeat(item):
            return _opens_with_json(item)
    return isinstance(node, Json)
