"""Intersection and complement of single shapes."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeVar

from structgen_grammars.regex.automata import Automata
from structgen_grammars.schema.ir import numbers, strings
from structgen_grammars.schema.ir.shapes import (
    WHOLE,
    Arrays,
    Atom,
    Bound,
    Constants,
    Numbers,
    Objects,
    Rank,
    Rule,
    Shape,
    Strings,
    Tally,
)
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Term, Terms, conjuncts

T = TypeVar("T")


def _joined(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


class Algebra:
    """`admits(term, key)` says whether a string satisfies a term."""

    def __init__(self, terms: Terms, automata: Automata, admits: Callable[[Term, str], bool]) -> None:
        self._terms = terms
        self._automata = automata
        self._budget = automata.budget
        self._admits = admits
        self._name_sets: dict[tuple[str, ...], Term] = {}

    def meet(self, first: Shape, second: Shape, rank: Rank | None) -> Shape | None:
        """The values of two shapes of one kind, or None if there plainly are none.

        `rank` is where `second` stands in the schema's text, or None if it declares no keys there.
        """
        self._budget.spend(4)
        if isinstance(first, Objects) and isinstance(second, Objects):
            return self._meet_objects(first, second, rank)
        if first is WHOLE[first.kind] or second is WHOLE[first.kind]:
            return second if first is WHOLE[first.kind] else first
        if isinstance(first, Constants):
            return self._meet_constants(first, second)
        if isinstance(second, Constants):
            return self._meet_constants(second, first)
        if isinstance(first, Numbers) and isinstance(second, Numbers):
            return _meet_numbers(first, second)
        if isinstance(first, Strings) and isinstance(second, Strings):
            return _meet_strings(first, second)
        assert isinstance(first, Arrays) and isinstance(second, Arrays)
        return self._meet_arrays(first, second)

    def value_of(self, shape: Objects, key: str) -> Term:
        """All that the shape asks of a key's value."""
        if key in shape.properties:
            return shape.properties[key]
        if not shape.rules:
            return ALWAYS
        return self._terms.all_of(rule.value for rule in shape.rules if self._admits(rule.keys, key))

    def other_keys(self, shape: Objects) -> Term:
        """The keys that are not among the shape's properties."""
        names = tuple(shape.properties)
        if names and names not in self._name_sets:
            self._name_sets[names] = Atom("#", (Strings(excluded=names),))
        return self._name_sets[names] if names else ALWAYS

    def complement(self, shape: Shape) -> Iterator[Shape]:
        """Shapes that together hold the other values of the same kind."""
        match shape:
            case Constants():
                return _other_constants(shape)
            case Numbers():
                return _other_numbers(shape)
            case Strings():
                return _other_strings(shape)
            case Arrays():
                return self._other_arrays(shape)
            case Objects():
                return self._other_objects(shape)

    def _meet_constants(self, listed: Constants, other: Shape) -> Shape | None:
        self._budget.spend(len(listed.values))
        if isinstance(other, Strings):
            excluded = set(other.excluded)
            values = [v for v in listed.values if v not in excluded and strings.contains(other, v, self._automata)]
            if values and other.verbatim:
                return Strings(patterns=(strings.listed(tuple(values)),), verbatim=other.verbatim)
            return Constants("string", tuple(values)) if values else None
        if isinstance(other, Numbers):
            values = [value for value in listed.values if numbers.contains(other, numbers.exact(value))]
        else:
            assert isinstance(other, Constants)
            self._budget.spend(len(other.values) // 16)
            values = list(filter(set(other.values).__contains__, listed.values))
        return Constants(listed.kind, tuple(values), listed.bare_integers or other.bare_integers) if values else None

    def _meet_arrays(self, first: Arrays, second: Arrays) -> Arrays | None:
        both, length = self._terms.both, max(len(first.prefix), len(second.prefix))
        self._budget.spend(4 + length)
        shape = Arrays(
            prefix=tuple(both(first.item(index), second.item(index)) for index in range(length)),
            rest=both(first.rest, second.rest),
            min_items=max(first.min_items, second.min_items),
            max_items=min(first.max_items, second.max_items),
            tallies=_joined(first.tallies, second.tallies),
            unique=first.unique or second.unique,
            repeats=first.repeats or second.repeats,
        )
        return None if shape.min_items > shape.max_items or (shape.unique and shape.repeats) else shape

    def _meet_objects(self, first: Objects, second: Objects, rank: Rank | None) -> Objects | None:
        properties = dict(first.properties)
        affected = {**first.properties, **second.properties} if second.rules else second.properties
        self._budget.spend(4 + 2 * len(affected) + len(properties) // 32)
        if first.properties or first.rules:
            for name in affected:
                properties[name] = self._terms.both(self.value_of(first, name), self.value_of(second, name))
        else:
            properties.update(second.properties)
        required = dict(first.required)
        for name, asked in second.required.items():
            required[name] = asked or required.get(name, False)
        declared = first.declared
        if rank is not None and second.declared:
            declared += tuple((rank + place, names) for place, names in second.declared)
        return Objects(
            properties=properties,
            required=required,
            rules=_joined(first.rules, second.rules),
            witnesses=_joined(first.witnesses, second.witnesses),
            min_properties=max(first.min_properties, second.min_properties),
            max_properties=min(first.max_properties, second.max_properties),
            declared=declared,
            invited=first.invited if rank is None else _joined(first.invited, second.invited),
        )

    def _other_arrays(self, shape: Arrays) -> Iterator[Shape]:
        negate = self._terms.negate
        if shape.min_items:
            yield Arrays(max_items=shape.min_items - 1)
        if shape.max_items < math.inf:
            yield Arrays(min_items=int(shape.max_items) + 1)
        for index, item in enumerate(shape.prefix):
            if item is not ALWAYS:
                yield Arrays(prefix=(ALWAYS,) * index + (negate(item),), min_items=index + 1)
        if shape.rest is not ALWAYS:
            tallies = () if shape.rest is NEVER else (Tally(negate(shape.rest), len(shape.prefix)),)
            yield Arrays(min_items=len(shape.prefix) + 1, tallies=tallies)
        for tally in shape.tallies:
            if tally.low:
                yield Arrays(tallies=(tally._replace(low=0, high=tally.low - 1),))
            if tally.high < math.inf:
                yield Arrays(tallies=(tally._replace(low=int(tally.high) + 1, high=math.inf),))
        if shape.unique:
            yield Arrays(min_items=2, repeats=True)

    def _other_objects(self, shape: Objects) -> Iterator[Shape]:
        terms = self._terms
        for name, value in shape.properties.items():
            if name in shape.required:  # Absent or wrong, in one shape: this is what keeps most unions small.
                yield Objects(properties={name: terms.negate(value)})
            elif value is not ALWAYS:
                yield Objects(properties={name: terms.negate(value)}, required={name: False})
        for keys, value in shape.rules:
            if value is not ALWAYS:
                yield Objects(witnesses=(Rule(terms.both(keys, self.other_keys(shape)), terms.negate(value)),))
        if shape.min_properties:
            yield Objects(max_properties=shape.min_properties - 1)
        if shape.max_properties < math.inf:
            yield Objects(min_properties=int(shape.max_properties) + 1)


def covers(wide: Objects, narrow: Objects) -> bool:
    """Whether it is plain from their terms that every object of `narrow` is one of `wide`."""
    if not wide.required.keys() <= narrow.required.keys() or not wide.properties.keys() <= narrow.properties.keys():
        return False
    for name, value in wide.properties.items():
        other = narrow.properties[name]
        if other is not value and other is not NEVER and not set(conjuncts(value)).issubset(conjuncts(other)):
            return False
    return (
        wide.min_properties <= narrow.min_properties
        and wide.max_properties >= narrow.max_properties
        and set(wide.witnesses).issubset(narrow.witnesses)
        and (not wide.rules or (wide.rules == narrow.rules and _obeys_rules(wide, narrow)))
    )


def _obeys_rules(wide: Objects, narrow: Objects) -> bool:
    """Whether the properties that only `narrow` has are as strict as any of the rules could ask."""
    asked = {part for rule in wide.rules for part in conjuncts(rule.value)}
    added = (value for name, value in narrow.properties.items() if name not in wide.properties)
    return all(value is NEVER or asked.issubset(conjuncts(value)) for value in added)


def _meet_numbers(first: Numbers, second: Numbers) -> Numbers | None:
    shape = Numbers(
        low=numbers.tightest_low(first.low, second.low),
        high=numbers.tightest_high(first.high, second.high),
        step=numbers.common_step(first.step, second.step),
        off_steps=first.off_steps | second.off_steps,
        bare_integers=first.bare_integers or second.bare_integers,
    )
    return None if numbers.is_empty(shape) else shape


def _meet_strings(first: Strings, second: Strings) -> Strings | None:
    shape = Strings(
        min_length=max(first.min_length, second.min_length),
        max_length=min(first.max_length, second.max_length),
        patterns=_joined(first.patterns, second.patterns),
        barred=_joined(first.barred, second.barred),
        excluded=_joined(first.excluded, second.excluded),
        verbatim=first.verbatim or second.verbatim,
    )
    if {first.verbatim, second.verbatim} == {True, "words"}:
        shape = strings.single_spaced(shape._replace(verbatim=True))
    return None if shape.min_length > shape.max_length or not set(shape.patterns).isdisjoint(shape.barred) else shape


def _other_constants(shape: Constants) -> Iterator[Shape]:
    if shape.kind == "string":
        yield Strings(excluded=shape.values)
    elif shape.kind == "number":
        cuts = [Bound(value, exclusive=True) for value in sorted(map(numbers.exact, shape.values))]
        yield from (Numbers(low=low, high=high) for low, high in pairwise([None, *cuts, None]))
    elif shape.kind == "boolean" and len(shape.values) == 1:
        yield Constants("boolean", (not shape.values[0],))


def _other_numbers(shape: Numbers) -> Iterator[Shape]:
    if shape.low:
        yield Numbers(high=Bound(shape.low.value, not shape.low.exclusive))
    if shape.high:
        yield Numbers(low=Bound(shape.high.value, not shape.high.exclusive))
    if shape.step:
        yield Numbers(off_steps=frozenset({shape.step}))


def _other_strings(shape: Strings) -> Iterator[Shape]:
    if shape.min_length:
        yield Strings(max_length=shape.min_length - 1)
    if shape.max_length < math.inf:
        yield Strings(min_length=int(shape.max_length) + 1)
    yield from (Strings(barred=(pattern,)) for pattern in shape.patterns)
    if shape.excluded:
        yield Constants("string", shape.excluded)
