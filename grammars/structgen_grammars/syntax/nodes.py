"""What grammars and tags add to the tree of a regex."""

from dataclasses import dataclass

from structgen_grammars.regex.tree import Node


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


@dataclass(frozen=True, eq=False, slots=True)
class Json(Node):
    """One JSON value under a schema, which sits at `pointer` of the constraint."""

    schema_text: str
    pointer: str = "#"
    min_chars = 1
