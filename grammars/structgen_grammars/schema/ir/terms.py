"""Terms: what a schema says of one value, as a formula whose leaves are the atoms of `shapes`.

Shapes refer to the terms of their members and items, so a recursive schema is a cyclic graph. Terms compare by
identity, and `Terms` gives the same object for the same formula. That is what makes intersection and complement
come to an end on such a graph.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain


@dataclass(eq=False, slots=True, repr=False)
class Term:
    pointer: str  # Where the schema says this


@dataclass(eq=False, slots=True, repr=False)
class AllOf(Term):
    parts: tuple[Term, ...]  # In the order of the schema's text


@dataclass(eq=False, slots=True, repr=False)
class AnyOf(Term):
    parts: tuple[Term, ...]


@dataclass(eq=False, slots=True, repr=False)
class OneOf(Term):
    parts: tuple[Term, ...]


@dataclass(eq=False, slots=True, repr=False)
class Not(Term):
    target: Term


@dataclass(eq=False, slots=True, repr=False)
class Link(Term):
    """A reference. Its target is set once that has been read."""

    target: Term


@dataclass(eq=False, slots=True, repr=False)
class Condition(Term):
    """The target holds, but as a test (`if`): the keys that it names are not thereby declared."""

    target: Term


ALWAYS = AllOf("#", ())
NEVER = AnyOf("#", ())


def followed(term: Term) -> Term:
    """The term at the end of any references."""
    while isinstance(term, Link):
        term = term.target
    return term


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.parts if isinstance(term, AllOf) else (term,)


def operands(term: Term) -> tuple[Term, ...]:
    """The terms that `term` applies to the same value."""
    if isinstance(term, AllOf | AnyOf | OneOf):
        return term.parts
    return (term.target,) if isinstance(term, Not | Link | Condition) else ()


class Terms:
    """Builds the formulas of one compile."""

    def __init__(self) -> None:
        self._all: dict[tuple[Term, ...], Term] = {(): ALWAYS}
        self._any: dict[tuple[Term, ...], Term] = {(): NEVER}
        self._not: dict[Term, Term] = {ALWAYS: NEVER, NEVER: ALWAYS}

    def both(self, first: Term, second: Term) -> Term:
        if first is ALWAYS or first is second:
            return second
        return first if second is ALWAYS else self.all_of((first, second))

    def all_of(self, terms: Iterable[Term], pointer: str | None = None) -> Term:
        parts = tuple(dict.fromkeys(chain.from_iterable(map(conjuncts, terms))))
        if NEVER in parts:
            return NEVER
        if len(parts) == 1:
            return parts[0]
        if parts not in self._all:
            self._all[parts] = AllOf(pointer or parts[0].pointer, parts)
        return self._all[parts]

    def any_of(self, terms: Iterable[Term], pointer: str | None = None) -> Term:
        parts = tuple(dict.fromkeys(term for term in terms if term is not NEVER))
        if len(parts) == 1:
            return parts[0]
        if parts not in self._any:
            self._any[parts] = AnyOf(pointer or parts[0].pointer, parts)
        return self._any[parts]

    def negate(self, term: Term) -> Term:
        if term not in self._not:
            self._not[term] = negation = Not(term.pointer, term)
            self._not[negation] = term
        return self._not[term]
