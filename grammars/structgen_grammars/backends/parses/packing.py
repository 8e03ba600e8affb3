"""An expression as JSON data, so that the process that decodes need not read the constraint again."""

import dataclasses
from typing import Any

from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Sequence, Text, walk
from structgen_grammars.syntax.nodes import FreeText, GrammarRule, Json, Token

_KINDS = {kind.__name__: kind for kind in (Text, Chars, Sequence, Choice, Repeat, GrammarRule, FreeText, Token, Json)}


def pack_tree(root: Node) -> list[Any]:
    """A row for each node, in the order of `walk`."""
    numbers = {node: number for number, node in enumerate(walk(root))}

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(plain, value))
        return {"node": numbers[value]} if isinstance(value, Node) else value

    return [[type(node).__name__, *(plain(getattr(node, name)) for name in _names(node))] for node in numbers]


def unpack_tree(rows: list[Any]) -> Node:
    """The root again. Nodes are made before they are filled in, since they may form cycles."""
    nodes: list[Node] = [object.__new__(_KINDS[row[0]]) for row in rows]

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(rebuilt, value))
        return nodes[value["node"]] if isinstance(value, dict) else value

    for node, (_, *values) in zip(nodes, rows, strict=True):
        for name, value in zip(_names(node), values, strict=True):
            object.__setattr__(node, name, rebuilt(value))
    return nodes[-1]


def _names(node: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(node)]
