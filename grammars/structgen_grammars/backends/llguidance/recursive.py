"""Prints recursive rules for llguidance."""

import json
from collections.abc import Callable

from structgen_grammars.backends.llguidance.recursive_lexemes import cut_into_lexemes
from structgen_grammars.backends.llguidance.recursive_rows import Lexeme, Loop
from structgen_grammars.backends.notation import char_class, counts
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Text, walk
from structgen_grammars.syntax.nodes import GrammarRule, options_of


class NoLexemesError(Exception):
    """A recursive rule has no lexemes that are both right and quick."""


class RecursiveRules:
    """Each is right on its own. The caller must see that the lexer cannot run across its ends."""

    def __init__(self, define: Callable[[str, str], str]) -> None:
        self._define = define
        self._names: dict[Node, str] = {}
        self._terminals: dict[Node, str] = {}
        self._rules: list[GrammarRule] = []

    def name(self, node: Node) -> str:
        """The name of a rule for the texts of a node that reaches a cycle."""
        if node not in self._names:
            if (cut := cut_into_lexemes(node)) is None:
                raise NoLexemesError
            self._names[node] = self._name(cut)
        return self._names[node]

    def lines(self) -> list[str]:
        """The rules that have been named, and those that they refer to."""
        return [f"{self._names[rule]}: {self._name(rule.body)}" for rule in self._rules]  # The list grows meanwhile.

    def _name(self, node: Node) -> str:
        if node not in self._names:
            match node:
                case GrammarRule():
                    name = f"recursive{len(self._rules)}"
                    self._rules.append(node)
                case Lexeme(source, pieces=pieces):
                    name = self._name(pieces) if pieces else self._terminal(source)
                case Loop(least=least):
                    options = " | ".join(map(self._name, node.children())) or '""'
                    name = self._define(f"({options}){'+' if least else '*'}", "c")
                case _:
                    name = self._define(compose(node, list(map(self._name, node.children()))), "c")
            self._names[node] = name
        return self._names[node]

    def _terminal(self, root: Node) -> str:
        for node in walk(root):
            if node not in self._terminals:
                parts = [self._terminals[part] for part in terminal_parts(node)]
                self._terminals[node] = self._define(compose(node, parts), "T")
        return self._terminals[root]


def terminal_parts(node: Node) -> list[Node]:
    """The node's children, but a choice's innermost options: llguidance fails on nested ones with like classes."""
    return options_of(node) if isinstance(node, Choice) else list(node.children())


def compose(node: Node, parts: list[str]) -> str:
    """The node in Lark's notation, given the names of its children."""
    match node:
        case Text(value):
            return json.dumps(value)
        case Chars():
            return f"/{char_class(node)}/"
        case Choice():
            return " | ".join(parts)
        case Repeat():
            return parts[0] + counts(node)
    return " ".join(parts)
