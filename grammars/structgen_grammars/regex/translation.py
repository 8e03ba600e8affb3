"""A tree's nodes as expressions, for the questions that automata answer."""

import math

from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.expressions import Regex
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Text


def regex_of(node: Node, parts: list[Regex]) -> Regex:
    """The texts of a node that is no assertion, given those of its children."""
    match node:
        case Text(value):
            return rx.literal(value)
        case Chars(ranges):
            return rx.one_of(ranges)
        case Choice():
            return rx.either(*parts)
        case Repeat(_, least, most):
            return rx.repeat(parts[0], least, math.inf if most is None else most)
    return rx.sequence(*parts)
