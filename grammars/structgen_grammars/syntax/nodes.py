"""What grammars and tags add to the tree of a regex."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from structgen_grammars.regex.expressions import Regex
from structgen_grammars.regex.tree import Choice, Node


@dataclass(eq=False, slots=True)
class GrammarRule(Node):
    """A named part, whose body is filled in after it is first referred to. Only a rule closes a cycle."""

    name: str
    body: Node

    def children(self) -> tuple[Node, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, slots=True)
class FreeText(Node):
    """Any text that holds none of `excludes`. One of `before` follows it, and must not complete an exclusion early."""

    excludes: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    max_chars: float = math.inf
    max_tokens: float = math.inf

    @property
    def barred_endings(self) -> tuple[str, ...]:
        """What it may not end with, for then an excluded string would end within the text after it."""
        cuts = ((text[:cut], text[cut:]) for text in self.excludes for cut in range(1, len(text)))
        return tuple(head for head, rest in cuts if any(text.startswith(rest) and text != rest for text in self.before))


@dataclass(frozen=True, eq=False, slots=True)
class Language(Node):
    """The strings of an expression with intersection or complement, such as `example`. It is always a whole regex."""

    regex: Regex
    example: str

    @property
    def min_chars(self) -> int:
        return len(self.example)


@dataclass(frozen=True, eq=False, slots=True)
class Token(Node):
    """One of these tokens or, if `negated`, any other. Each is an id or a token's whole spelling."""

    tokens: tuple[int | str, ...]
    negated: bool = False
    pointer: str | None = None
    min_chars = 1


@dataclass(frozen=True, eq=False, slots=True)
class Json(Node):
    """One value under a schema, which sits at `pointer` of the constraint. `style` names the notation it is in."""

    schema_text: str
    pointer: str = "#"
    style: str = "json"
    any_order: bool = False
    max_whitespace: int | None = None
    excludes: tuple[str, ...] = ()
    min_chars = 1

    @property
    def key(self) -> Hashable:
        """Equal for values that can share their rules."""
        return self.schema_text, self.style, self.any_order, self.max_whitespace, self.excludes


def options_of(node: Node) -> list[Node]:
    """The node's alternatives, through any choices and rules at its top."""
    options, pending, seen = [], [node], set()
    while pending:
        if (option := pending.pop()) not in seen:
            seen.add(option)
            if isinstance(option, Choice | GrammarRule):
                pending += reversed(option.children())
            else:
                options.append(option)
    return options
