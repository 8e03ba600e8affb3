"""The text around a call's name and arguments, which a model may have several ways to write."""

import re
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Loose:
    """Any match of `pattern`, of which `usual` is one. A token of its own, such as <tool_call>, cannot be in it."""

    usual: str
    pattern: str


@dataclass(frozen=True)
class AnyOf:
    """The first option is the usual one."""

    options: tuple["Markup", ...]


Markup: TypeAlias = "str | Loose | AnyOf | tuple[Markup, ...]"  # A tuple is its parts in turn.


def any_of(*options: Markup) -> AnyOf:
    return AnyOf(options)


def flattened(markup: Markup) -> list[str | Loose | AnyOf]:
    """What comes in turn, with nothing that is empty."""
    if isinstance(markup, tuple):
        return [part for inner in markup for part in flattened(inner)]
    return [markup] if markup else []


def usual_text(markup: Markup) -> str:
    """The spelling that the family's template has."""
    if isinstance(markup, tuple):
        return "".join(map(usual_text, markup))
    if isinstance(markup, AnyOf):
        return usual_text(markup.options[0])
    return markup if isinstance(markup, str) else markup.usual


def pattern_of(markup: Markup) -> str:
    """A regex for every spelling."""
    if isinstance(markup, tuple):
        return "".join(map(pattern_of, markup))
    if isinstance(markup, AnyOf):
        return f"(?:{'|'.join(map(pattern_of, markup.options))})"
    return re.escape(markup) if isinstance(markup, str) else f"(?:{markup.pattern})"
