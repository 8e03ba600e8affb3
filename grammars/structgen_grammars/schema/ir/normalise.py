"""Multiplies a term out into a union of shapes, one level at a time and only where it is asked to."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations

from structgen_grammars.regex.automata import Automata
from structgen_grammars.schema import limits
from structgen_grammars.schema.ir import numbers, strings
from structgen_grammars.schema.ir.algebra import Algebra, covers
from structgen_grammars.schema.ir.shapes import (
    EVERYTHING,
    WHOLE,
    Arrays,
    Atom,
    Constants,
    Numbers,
    Objects,
    Rank,
    Rule,
    Shape,
    Strings,
)
from structgen_grammars.schema.ir.terms import (
    ALWAYS,
    NEVER,
    AllOf,
    AnyOf,
    Condition,
    Link,
    Not,
    OneOf,
    Term,
    Terms,
    followed,
    operands,
)
from structgen_grammars.schema.limits import Budget

Shapes = Sequence[Shape]

_MAX_LOOK_DEPTH = 16  # How far into required members a contradiction is sought, to spare a union its branches


class Normaliser:
    """The unions may hold shapes that no value has, where that is not cheap to see.

    They are exact unless `is_partial`, which keeps only the plainest of the ways for an object to fail a schema.
    """

    def __init__(self, terms: Terms, budget: Budget, is_partial: bool = False) -> None:
        self.is_partial = is_partial
        self._num_cuts = 0  # How often `_plainest` has dropped shapes. After a drop, an empty union proves nothing.
        self._cut: set[Term] = set()  # The terms whose unions lost shapes in that way
        self.terms = terms
        self.budget = budget
        self.automata = Automata(budget)
        self.algebra = Algebra(terms, self.automata, self.admits)
        self._shapes: dict[Term, Shapes] = {ALWAYS: EVERYTHING, NEVER: ()}
        self._possible: dict[Term, bool] = {ALWAYS: True, NEVER: False}
        self._admitted: dict[tuple[Term, str], bool] = {}
        self._branching: dict[Term, bool] = {}
        self._open: set[Term] = set()
        self._depth = 0

    def shapes(self, term: Term) -> Shapes:
        term = followed(term)
        if isinstance(term, Atom):
            return term.shapes
        if term not in self._shapes:
            self._open.add(term)
            num_cuts = self._num_cuts
            self._shapes[term] = self.restrict(EVERYTHING, term, ())
            self._open.discard(term)
            if self._num_cuts > num_cuts:
                self._cut.add(term)
        return self._shapes[term]

    def admits(self, term: Term, text: str) -> bool:
        if term is ALWAYS:
            return True
        if (term, text) not in self._admitted:
            self._admitted[term, text] = bool(self.restrict([Constants("string", (text,))], term, None))
        return self._admitted[term, text]

    def keys(self, term: Term) -> Shapes:
        """The shapes of the strings that satisfy the term."""
        return [shape for shape in self.restrict([WHOLE["string"]], term, None) if self.may_hold(shape)]

    def restrict(self, shapes: Shapes, term: Term, rank: Rank | None) -> Shapes:
        """The values of `shapes` that satisfy the term, which stands at `rank` in the schema's text."""
        self.budget.spend(2)
        if not shapes:
            return shapes
        match term:
            case Atom():
                met = self._meet(shapes, term.shapes, rank)
                return self.tidy(met, term) if len(met) > max(len(shapes), len(term.shapes)) else met
            case AllOf():
                # What does not branch goes first, and spares the rest many of its branches.
                for index, part in sorted(enumerate(term.parts), key=lambda item: self._branches(item[1])):
                    shapes = self.restrict(shapes, part, None if rank is None else (*rank, index))
                return shapes
            case AnyOf():
                return self.tidy((met for part in term.parts for met in self.restrict(shapes, part, rank)), term)
            case OneOf():
                return self._exactly_one(shapes, term, rank)
            case Not():
                return self._all_without(shapes, term.target, term)
        assert isinstance(term, Link | Condition)
        return self.restrict(shapes, term.target, rank if isinstance(term, Link) else None)

    def is_possible(self, term: Term) -> bool:
        """False only if no value satisfies the term."""
        term = followed(term)
        if term not in self._possible:
            if term in self._open or self._depth >= _MAX_LOOK_DEPTH:
                return True
            self._depth += 1
            self._possible[term] = True
            self._possible[term] = any(map(self.may_hold, self.shapes(term))) or term in self._cut
            self._depth -= 1
        return self._possible[term]

    def may_hold(self, shape: Shape) -> bool:
        """False only if no value has the shape."""
        match shape:
            case Objects():
                self.budget.spend(1 + len(shape.required) // 2)
                return self._may_hold_object(shape)
            case Arrays():
                needed = map(shape.item, range(min(shape.min_items, len(shape.prefix) + 1)))
                fits = shape.min_items <= shape.max_items and all(map(self.is_possible, needed))
                return fits and self._may_meet_tallies(shape)
            case Strings():
                return not strings.is_empty(shape, self.automata, surely=False)
            case Numbers():
                return not numbers.is_empty(shape)
        return True

    def witnessing_names(self, shape: Objects, witness: Rule) -> list[str]:
        """The properties that could be the member that a witness asks for."""
        self.budget.spend(len(shape.properties))
        return [
            name
            for name, value in shape.properties.items()
            if self.admits(witness.keys, name) and self.is_possible(self.terms.both(value, witness.value))
        ]

    def key_classes(self, shape: Objects, within: Rule) -> list[Rule]:
        """Split the keys of `within` that are not properties into classes whose values are treated alike."""
        terms = self.terms
        classes = [within]
        for rule in sorted(shape.rules, key=lambda rule: rule.value is not NEVER):
            if rule.value is ALWAYS:
                continue
            split = []
            for keys, value in classes:
                split.append(Rule(terms.both(keys, rule.keys), terms.both(value, rule.value)))
                split.append(Rule(terms.both(keys, terms.negate(rule.keys)), value))
            classes = [found for found in split if found.value is not NEVER and self.keys(found.keys)]
            self._check_size(len(classes), rule.keys)
        return [Rule(terms.both(keys, self.algebra.other_keys(shape)), value) for keys, value in classes]

    def _may_hold_object(self, shape: Objects) -> bool:
        if max(shape.min_properties, len(shape.required)) > shape.max_properties:
            return False
        if not all(self.is_possible(shape.properties[name]) for name in shape.required):
            return False
        return all(
            self.witnessing_names(shape, witness)
            or any(self.is_possible(value) and self.keys(keys) for keys, value in self.key_classes(shape, witness))
            for witness in shape.witnesses
        )

    def _may_meet_tallies(self, shape: Arrays) -> bool:
        for tally in shape.tallies:
            if tally.low > tally.high or (tally.low and tally.start + tally.low > shape.max_items):
                return False
            items = (*shape.prefix[tally.start :], shape.rest)
            if tally.low and not any(self.is_possible(self.terms.both(item, tally.term)) for item in items):
                return False
        return True

    def _meet(self, shapes: Shapes, others: Shapes, rank: Rank | None) -> list[Shape]:
        self.budget.spend(len(shapes) * len(others) // 8)
        meet = self.algebra.meet
        return [met for a in shapes for b in others if a.kind == b.kind and (met := meet(a, b, rank))]

    def _all_without(self, shapes: Shapes, failed: Term, whole: Term) -> Shapes:
        left = self.tidy((part for shape in shapes for part in self._without(shape, failed)), whole)
        return self._plainest(left) if len(left) > len(shapes) else left

    def _without(self, shape: Shape, term: Term) -> Shapes:
        """The values of the shape that fail the term."""
        if isinstance(shape, Strings) and isinstance(followed(term), Not | AnyOf):
            return self._failing(shape, term)  # To ask if they overlap would negate patterns that are then affirmed.
        num_cuts = self._num_cuts
        if not any(map(self.may_hold, self.restrict([shape], term, None))) and self._num_cuts == num_cuts:
            return [shape]
        return self._plainest(self._failing(shape, term))

    def _plainest(self, shapes: Shapes) -> Shapes:
        objects = [shape for shape in shapes if isinstance(shape, Objects)]
        if len(objects) <= limits.MAX_KEPT_ALTERNATIVES:
            return shapes
        if not self.is_partial:
            self.budget.could_keep_fewer = True
            return shapes
        self._num_cuts += 1
        objects.sort(key=lambda shape: (len(shape.required), len(shape.witnesses)))
        return [*objects[: limits.MAX_KEPT_ALTERNATIVES], *(s for s in shapes if not isinstance(s, Objects))]

    def _failing(self, shape: Shape, term: Term) -> Shapes:
        terms = self.terms
        match term:
            case Atom():
                left: Shapes = [shape]
                for other in term.shapes:
                    if other.kind == shape.kind:
                        left = self.tidy((part for rest in left for part in self._subtract(rest, other)), term)
                return left
            case AllOf():
                return self.tidy((part for failed in term.parts for part in self._without(shape, failed)), term)
            case AnyOf():
                return self.restrict([shape], terms.all_of(map(terms.negate, term.parts)), None)
            case OneOf():
                self.budget.spend(len(term.parts) ** 2)
                pairs = (terms.all_of(pair) for pair in combinations(term.parts, 2))
                none = terms.all_of(map(terms.negate, term.parts))
                return self.restrict([shape], terms.any_of((none, *pairs), term.pointer), None)
            case Not():
                return self.restrict([shape], term.target, None)
        assert isinstance(term, Link | Condition)
        return self._without(shape, term.target)

    def _subtract(self, shape: Shape, other: Shape) -> Shapes:
        if not any(map(self.may_hold, self._meet([shape], [other], None))):
            return [shape]
        return self._meet([shape], list(self.algebra.complement(other)), None)

    def _exactly_one(self, shapes: Shapes, term: OneOf, rank: Rank | None) -> Shapes:
        branches = [list(filter(self.may_hold, self.restrict(shapes, part, rank))) for part in term.parts]
        if self.is_partial:
            branches = self._with_tag_required(branches)
        tag = self._tag([shape for branch in branches for shape in branch if isinstance(shape, Objects)])
        # Two shapes can only overlap if they share a mark, so a large union of constants or tags costs no pairs.
        holders: dict[Hashable, set[int]] = defaultdict(set)
        marks = [[self._marks(shape, tag) for shape in branch] for branch in branches]
        for index, branch in enumerate(branches):
            for shape, own in zip(branch, marks[index], strict=True):
                for mark in (shape.kind, *(own or [(shape.kind,)])):
                    holders[mark].add(index)
        found: list[Shape] = []
        for index, branch in enumerate(branches):
            for shape, own in zip(branch, marks[index], strict=True):
                rivals = holders[(shape.kind,)].union(*map(holders.__getitem__, own)) if own else holders[shape.kind]
                left: Shapes = [shape]
                for rival in sorted(rivals - {index}):
                    left = self._all_without(left, term.parts[rival], term)
                found += left
        return self.tidy(found, term)

    def _with_tag_required(self, branches: list[list[Shape]]) -> list[list[Shape]]:
        """If an optional key has other listed values in most branches, keep only the objects that have the key."""
        shapes = [shape for branch in branches for shape in branch if isinstance(shape, Objects)]
        marks = defaultdict(set)
        for shape in shapes:
            self.budget.spend(len(shape.properties))
            for name in shape.properties.keys() - shape.required.keys():
                if found := self._marks(shape._replace(required={name: True}), name):
                    marks[name].add(tuple(found))
        tag = max(sorted(marks), key=lambda name: len(marks[name]), default=None)
        if tag is None or len(marks[tag]) <= max(2, len(shapes) // 2):
            return branches
        self._num_cuts += 1

        def tagged(shape: Shape) -> Shape:
            if not isinstance(shape, Objects) or shape.properties.get(tag, NEVER) is NEVER:
                return shape
            return shape._replace(required={**shape.required, tag: True})

        return [list(map(tagged, branch)) for branch in branches]

    def _tag(self, shapes: list[Objects]) -> str | None:
        """The required key whose listed values tell most of the objects apart."""
        marks = defaultdict(set)
        for shape in shapes if len(shapes) > 2 else ():
            for name in shape.required:
                marks[name].add(tuple(self._marks(shape, name)))
        return max(marks, key=lambda name: len(marks[name]), default=None)

    def _marks(self, shape: Shape, tag: str | None) -> list[Hashable]:
        """The listed values of a scalar, or of an object's tag. None at all if they are not listed."""
        listed: Shapes = [shape]
        if (
            isinstance(shape, Objects)
            and tag is not None
            and tag in shape.required
            and followed(shape.properties[tag]) not in self._open
        ):
            listed = self.shapes(shape.properties[tag])
        constants = [found for found in listed if isinstance(found, Constants)]
        if len(constants) < len(listed):
            return []
        return [(shape.kind, found.kind, value) for found in constants for value in found.values]

    def _branches(self, term: Term) -> bool:
        if term not in self._branching:
            is_conjunction = isinstance(term, AllOf | Link | Condition)
            self._branching[term] = (
                any(map(self._branches, operands(term))) if is_conjunction else not isinstance(term, Atom)
            )
        return self._branching[term]

    def tidy(self, shapes: Iterable[Shape], term: Term) -> Shapes:
        """The same union without shapes that are empty or covered by another."""
        self.budget.pointer = term.pointer
        constants: dict[tuple[str, bool], dict[object, None]] = defaultdict(dict)
        objects: dict[Hashable, list[Objects]] = defaultdict(list)
        others: dict[Shape, None] = {}
        for shape in shapes:
            if isinstance(shape, Constants):
                constants[shape.kind, shape.bare_integers].update(dict.fromkeys(shape.values))
            elif not self.may_hold(shape):
                continue
            elif isinstance(shape, Objects):
                self._add_object(objects[shape.declared, shape.invited], shape, term)
            else:
                others[shape] = None
        found = [*(shape for group in objects.values() for shape in group), *others]
        self._check_size(len(found) - 8 * len(operands(term)), term)
        return [*found, *(Constants(kind, tuple(values), bare) for (kind, bare), values in constants.items())]

    def _add_object(self, group: list[Objects], shape: Objects, term: Term) -> None:
        if len(group) < limits.MAX_ALTERNATIVES // 8:  # Beyond this, comparing all pairs costs more than it saves.
            self.budget.spend(2 * len(group))
            if any(covers(other, shape) for other in group):
                return
            group[:] = [other for other in group if not covers(shape, other)]
        group.append(shape)

    def _check_size(self, size: int, term: Term) -> None:
        if size > limits.MAX_ALTERNATIVES:
            hint = "Give the branches a required key with a const that tells them apart, or use anyOf for oneOf."
            raise limits.exceeded(
                "the combinators multiply out to too many cases", "MAX_ALTERNATIVES", term.pointer, hint
            )
