"""Shapes: sets of JSON values of one type, with no combinator left at their top. The defaults admit the whole type."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from structgen_grammars.regex.expressions import Regex
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Term

Exact = int | Fraction
Quoting = bool | Literal["words"]  # The values of x-verbatim
Rank = tuple[int, ...]  # A place in the schema's text: the path through conjunctions


class Constants(NamedTuple):
    """Listed values of one scalar type."""

    kind: str
    values: tuple[Any, ...]
    bare_integers: bool = False  # As in Numbers


class Bound(NamedTuple):
    value: Exact
    exclusive: bool = False


class Numbers(NamedTuple):
    kind: str = "number"
    low: Bound | None = None
    high: Bound | None = None
    step: Exact | None = None  # The number is a multiple of this; 1 for an integer
    off_steps: frozenset[Exact] = frozenset()  # It is a multiple of none of these
    bare_integers: bool = False  # Draft 4 does not take 1.0 for an integer


class Pattern(NamedTuple):
    """A set of strings that lies between two regular ones. They differ only for a format."""

    surely: Regex
    possibly: Regex
    format: str | None = None


class Strings(NamedTuple):
    kind: str = "string"
    min_length: int = 0
    max_length: float = math.inf
    patterns: tuple[Pattern, ...] = ()  # The string is in all of these,
    barred: tuple[Pattern, ...] = ()  # in none of these,
    excluded: tuple[str, ...] = ()  # and is none of these.
    verbatim: Quoting = False


class Tally(NamedTuple):
    """From `low` to `high` of the items at index `start` and after satisfy `term`."""

    term: Term
    start: int = 0
    low: int = 1
    high: float = math.inf


class Arrays(NamedTuple):
    kind: str = "array"
    prefix: tuple[Term, ...] = ()
    rest: Term = ALWAYS
    min_items: int = 0
    max_items: float = math.inf
    tallies: tuple[Tally, ...] = ()
    unique: bool = False
    repeats: bool = False  # Two items are equal: the complement of `unique`

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Rule(NamedTuple):
    """Speaks of the members whose key satisfies `keys`."""

    keys: Term
    value: Term


class Objects(NamedTuple):
    kind: str = "object"
    properties: Mapping[str, Term] = MappingProxyType({})  # All that is asked of these keys, required ones included
    required: Mapping[str, bool] = MappingProxyType({})  # False where only a negation brought the key in
    rules: tuple[Rule, ...] = ()  # For the keys that are not in `properties`
    witnesses: tuple[Rule, ...] = ()  # For each of these, some member has such a key and such a value
    min_properties: int = 0
    max_properties: float = math.inf
    # The rest says nothing about validity. It orders the keys, and tells which ones the schema asks for.
    declared: tuple[tuple[Rank, tuple[str, ...]], ...] = ()  # Each `properties` keyword, with its place
    invited: tuple[Term, ...] = ()  # Keys that additionalProperties or patternProperties provide for

    def declared_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, names in sorted(self.declared) for name in names))


Scalar = Constants | Numbers | Strings
Shape = Scalar | Arrays | Objects


@dataclass(eq=False, slots=True, repr=False)
class Atom(Term):
    """The term that says that the value has one of the shapes."""

    shapes: tuple[Shape, ...]


WHOLE: Mapping[str, Shape] = MappingProxyType(
    {
        "object": Objects(),
        "array": Arrays(),
        "string": Strings(),
        "number": Numbers(),
        "boolean": Constants("boolean", (True, False)),
        "null": Constants("null", (None,)),
    }
)
EVERYTHING = tuple(WHOLE.values())
NO_OTHER_KEY = Rule(ALWAYS, NEVER)


def when(shape: Shape) -> tuple[Shape, ...]:
    """The values that have the shape or are of another type, which is how most keywords work."""
    return tuple({**WHOLE, shape.kind: shape}.values())


def having(names: list[str]) -> Objects:
    """The objects that have these keys."""
    return Objects(properties=dict.fromkeys(names, ALWAYS), required=dict.fromkeys(names, True))
