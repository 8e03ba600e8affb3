"""Prints recursive rules for llguidance."""

import json
from collections.abc import Callable

from structgen_grammars.backends.notation import char_class, counts
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Text
from structgen_grammars.syntax.nodes import GrammarRule


class RecursiveRules:
    """Rules whose every lexeme is one character, so that no boundary is in doubt."""

    def __init__(self, define: Callable[[str, str], str]) -> None:
        self._define = define
        self._names: dict[Node, str] = {}
        self._rules: list[GrammarRule] = []

    def name(self, node: Node) -> str:
        """The name of a rule for the node's texts."""
        if node not in self._names:
            if isinstance(node, GrammarRule):
                self._names[node] = f"recursive{len(self._rules)}"
                self._rules.append(node)
            else:
                self._names[node] = self._define(compose(node, list(map(self.name, node.children()))), "c")
        return self._names[node]

    def lines(self) -> list[str]:
        """The rules that have been named, and those that they refer to."""
        return [f"{self._names[rule]}: {self.name(rule.body)}" for rule in self._rules]  # The list grows meanwhile.


def compose(node: Node, parts: list[str]) -> str:
    """The node in Lark's notation, given the names of its children."""
    match node:
        case Text(value):
            return " ".join(map(json.dumps, value)) or '""'
        case Chars():
            return f"/{char_class(node)}/"
        case Choice():
            return " | ".join(parts)
        case Repeat():
            return parts[0] + counts(node)
    return " ".join(parts)
