"""Rewrites `unevaluatedProperties` and `unevaluatedItems` as ordinary terms.

What has been evaluated depends on which branches hold. Each case assumes some branches, and applies the keyword to
whatever those leave over. More branches only ever evaluate more, so a value is valid if any one case admits it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from structgen_grammars.errors import InvalidSchemaError
from structgen_grammars.schema import limits
from structgen_grammars.schema.ir.shapes import Arrays, Atom, Objects, Rule, having, when
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Condition, Term, Terms
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.read.atoms import Keywords
from structgen_grammars.schema.read.document import Place, SchemaDocument
from structgen_grammars.schema.read.keywords import REFERENCES
from structgen_grammars.schema.read.links import Links


class _Case(NamedTuple):
    assumed: tuple[Term, ...] = ()
    names: tuple[str, ...] = ()  # Evaluated properties
    num_items: int = 0  # Evaluated leading items
    matching: tuple[Term, ...] = ()  # Other keys, or items, that satisfy one of these are evaluated

    def plus(self, other: _Case) -> _Case:
        num_items = max(self.num_items, other.num_items)
        return _Case(self.assumed + other.assumed, self.names + other.names, num_items, self.matching + other.matching)


def term(keywords: Keywords, keyword: str, links: Links, terms: Terms, budget: Budget) -> Term:
    """What the subschema's `keyword` adds to its other keywords."""
    pointer = keywords.pointer(keyword)
    leftover = links.to(keywords.child(keyword))
    options = []
    for case in _Cases(keywords.document, links, terms, budget, keyword, pointer).of(keywords, top=True):
        shape: Arrays | Objects
        if keyword == "unevaluatedItems":
            shape = Arrays(prefix=(ALWAYS,) * case.num_items, rest=terms.any_of((leftover, *case.matching)))
        else:
            rule = Rule(terms.all_of(map(terms.negate, case.matching)), leftover)
            invited = () if leftover is NEVER else (ALWAYS,)
            shape = Objects(properties=dict.fromkeys(case.names, ALWAYS), rules=(rule,), invited=invited)
        options.append(terms.all_of((*case.assumed, Atom(pointer, when(shape)))))
    return terms.any_of(options, pointer)


@dataclass
class _Cases:
    _document: SchemaDocument
    _links: Links
    _terms: Terms
    _budget: Budget
    _keyword: str
    _pointer: str
    _open: set[object] = field(default_factory=set)

    def of(self, keywords: Keywords, top: bool = False) -> list[_Case]:
        """The ways in which a subschema that holds may have evaluated a value."""
        identity = keywords.place.identity
        if identity in self._open:
            raise InvalidSchemaError("a reference leads back here for the same value", keywords.place.pointer, "$ref")
        self._open.add(identity)
        cases = [self._own(keywords, top)]
        for options in self._choices(keywords):
            if len(cases) * len(options) > limits.MAX_ALTERNATIVES:
                raise limits.exceeded(
                    f"{self._keyword} depends on too many branches", "MAX_ALTERNATIVES", self._pointer
                )
            cases = [case.plus(option) for case in cases for option in options]
            self._budget.spend(10 * len(cases))
        self._open.remove(identity)
        return cases

    def _own(self, keywords: Keywords, top: bool) -> _Case:
        links, present = self._links, keywords.values
        of_items = self._keyword == "unevaluatedItems"
        if ("items" if of_items else "additionalProperties") in present or (self._keyword in present and not top):
            return _Case(matching=(ALWAYS,))
        if not of_items:
            return _Case(names=tuple(keywords.get("properties", dict)), matching=tuple(links.key_patterns(keywords)))
        counts_contains = "contains" in present and keywords.place.draft != 2019
        matching = (links.to(keywords.child("contains")),) if counts_contains else ()
        return _Case(num_items=len(keywords.get("prefixItems", list)), matching=matching)

    def _choices(self, keywords: Keywords) -> Iterator[list[_Case]]:
        """For each keyword that applies subschemas to the same value, the cases that it chooses from."""
        links, present = self._links, keywords.values
        followed = [keywords.followed(keyword) for keyword in REFERENCES if keyword in present]
        for place in (*followed, *keywords.children("allOf")):
            yield self._at(place)
        for place in keywords.children("anyOf"):
            yield _optional(self._at(place, links.to(place)))
        if "oneOf" in present:
            branches = keywords.children("oneOf")
            yield _optional([case for place in branches for case in self._at(place, links.to(place))])
        for name, place in keywords.named_children("dependentSchemas").items():
            yield _optional(self._at(place, Atom(place.pointer, (having([name]),))))
        if "if" in present:
            test, then, otherwise = (keywords.child(keyword) for keyword in ("if", "then", "else"))
            holds = links.to(test)
            passed = [case.plus(other) for case in self._at(test, holds) for other in self._at(then)]
            yield _optional(passed + self._at(otherwise, self._terms.negate(holds)))

    def _at(self, place: Place, assumed: Term | None = None) -> list[_Case]:
        cases = self.of(Keywords(place, self._document)) if isinstance(place.schema, dict) else [_Case()]
        assumption = _Case(assumed=(Condition(place.pointer, assumed),) if assumed else ())
        return [assumption.plus(case) for case in cases]


def _optional(cases: list[_Case]) -> list[_Case]:
    """Assume nothing, or one of the cases that evaluate something."""
    return [_Case(), *(case for case in cases if case.names or case.num_items or case.matching)]
