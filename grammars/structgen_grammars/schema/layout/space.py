"""The values that are written for a schema: its normalised IR, with everything that cannot be completed cut away."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from structgen_grammars.errors import GrammarError, UnsatisfiableSchemaError, UnsupportedSchemaError
from structgen_grammars.schema.ir import numbers, strings
from structgen_grammars.schema.ir.normalise import Normaliser
from structgen_grammars.schema.ir.shapes import (
    EVERYTHING,
    WHOLE,
    Arrays,
    Atom,
    Constants,
    Numbers,
    Objects,
    Shape,
    Strings,
)
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, AllOf, Term, Terms, followed
from structgen_grammars.schema.layout.layouts import Fault, Layout, Options
from structgen_grammars.schema.layout.records import RecordPlanner, is_intrusive
from structgen_grammars.schema.layout.series import SeriesPlanner
from structgen_grammars.schema.limits import MAX_STEPS, Budget
from structgen_grammars.schema.read.document import SchemaDocument
from structgen_grammars.schema.read.keywords import KNOWN_KEYWORDS
from structgen_grammars.schema.read.reader import SchemaReader
from structgen_grammars.schema.source import Source


class ValueSpace:
    """Start at `root` and call `choices`; the layouts name the terms of their members and items.

    Building one raises every refusal that concerns the root. All else is worked out on demand and remembered.
    Until `narrow_to`, it is assumed that the source will hold whatever verbatim strings are wanted.
    `is_partial` is the normaliser's.
    """

    def __init__(self, document: SchemaDocument, options: Options, *, is_partial: bool, budget: Budget) -> None:
        terms = Terms()
        self.options = options
        self.root = self._as_root(SchemaReader(document, terms, budget).read())
        self.normaliser = Normaliser(terms, budget, is_partial)
        self.records = RecordPlanner(self.normaliser, options, self.has_value)
        self.series = SeriesPlanner(self.normaliser, self.has_value, self.variety)
        self._settled: dict[Term, list[Shape]] = {}
        self._doubted: set[Term] = set()  # Taken to have no value until one is found
        self._counting: set[Term] = set()
        self._cut_afresh(None)

    def narrow_to(self, source: Source) -> None:
        """Cut away what the source has no pieces for. The terms stay multiplied out as they are."""
        self.normaliser.budget.grant(MAX_STEPS)
        self._cut_afresh(source)

    def choices(self, term: Term) -> list[Layout]:
        """The ways to write a value of the term. They may overlap. There is one at least if `has_value(term)`."""
        term = followed(term)
        if term not in self._choices:
            self._choices[term] = [self._layout(shape) for shape in self._written(term)]
        return self._choices[term]

    def has_value(self, term: Term) -> bool:
        """Whether some finite value is written for the term."""
        term = followed(term)
        known = self._has_value.get(term)
        if known is not None:
            return known
        if self._doubted:
            return self._find_value(term)
        while True:  # A least fixed point: what was doubted may turn out to have a value, and others through it.
            num_known = len(self._has_value)
            found = self._find_value(term)
            doubted, self._doubted = self._doubted, set()
            if found:
                return True
            if len(self._has_value) == num_known:
                self._has_value.update(dict.fromkeys(doubted, False))
                return False

    def variety(self, term: Term, limit: int) -> int:
        """How many different values the term surely has, counted up to `limit`."""
        if term in self._counting or limit <= 1:
            return min(limit, int(self.has_value(term)))
        self._counting.add(term)
        counts: dict[str, int] = defaultdict(int)
        for shape in self._written(term):
            counts[shape.kind] = max(counts[shape.kind], self.variety_of(shape, limit))
        self._counting.remove(term)
        return min(limit, sum(counts.values()))

    def variety_of(self, shape: Shape, limit: int) -> int:
        """The same for one shape that has a value."""
        self.normaliser.budget.spend(10)
        match shape:
            case Constants():
                return len(shape.values)
            case Numbers():
                return len(numbers.examples(shape, limit))
            case Strings() if shape.verbatim and self._source:
                return self._source.pieces(shape.verbatim).count(shape, limit, self.normaliser.automata)
            case Strings():
                return len(strings.listing(shape, limit, self.normaliser.automata) or range(limit))
            case Arrays() if not shape.tallies and not shape.unique:
                lengths = min(shape.max_items - shape.min_items + 1, limit) if self.has_value(shape.rest) else 1
                items = map(shape.item, range(min(shape.min_items, len(shape.prefix) + 16)))
                return max(1 if shape.prefix else int(lengths), math.prod(self.variety(item, limit) for item in items))
            case Arrays() if not shape.tallies and not shape.prefix:
                count = self.variety(shape.rest, limit + shape.min_items)
                sizes = range(shape.min_items, int(min(shape.max_items, count)) + 1)
                return sum(math.perm(count, min(size, 8)) for size in sizes[:limit])
            case Objects() if len(shape.required) < shape.max_properties == math.inf and not shape.witnesses:
                return self._variety_of_objects(shape, limit)
        return 1

    def _as_root(self, term: Term) -> Term:
        return term

    def _shapes(self, term: Term) -> Sequence[Shape]:
        """Those that the notation can spell, which for JSON is all."""
        return self.normaliser.shapes(term)

    def _cut_afresh(self, source: Source | None) -> None:
        self._source = source
        self._choices: dict[Term, list[Layout]] = {}
        self._has_value: dict[Term, bool] = {ALWAYS: True, NEVER: False}
        if not self.has_value(self.root):
            raise self._refusal()

    def _variety_of_objects(self, shape: Objects, limit: int) -> int:
        if all(rule.keys is ALWAYS and self.has_value(rule.value) for rule in shape.rules):
            return limit
        count, may_omit = 1, shape.min_properties <= len(shape.required)
        for name, value in shape.properties.items():
            if count < limit:
                count *= max(1, self.variety(value, limit) + (may_omit and name not in shape.required))
        return count

    def _find_value(self, term: Term) -> bool:
        if term in self._doubted:
            return False
        self._doubted.add(term)
        found = any(self._fault(shape) is None for shape in self._settle(term))
        if found:
            self._has_value[term] = True
        return found

    def _settle(self, term: Term) -> list[Shape]:
        term = followed(term)
        if term not in self._settled:
            shapes: list[Shape] = []
            for shape in self._shapes(term):
                shapes += self.records.settle(shape, term) if isinstance(shape, Objects) else [shape]
            self._settled[term] = shapes
        return self._settled[term]

    def _written(self, term: Term) -> list[Shape]:
        shapes = self._settle(term)
        if len(shapes) == 1:
            return shapes if self.has_value(term) else []
        shapes = [shape for shape in shapes if self._fault(shape) is None]
        if self.options.extra_keys:
            return shapes
        tidy = {shape.declared for shape in shapes if isinstance(shape, Objects) and not is_intrusive(shape)} - {()}
        return [s for s in shapes if not (isinstance(s, Objects) and s.declared in tidy and is_intrusive(s))]

    def _layout(self, shape: Shape) -> Layout:
        if isinstance(shape, Objects):
            return self.records.layout(shape)
        return self.series.layout(shape) if isinstance(shape, Arrays) else shape

    def _fault(self, shape: Shape) -> Fault | None:
        if shape is WHOLE[shape.kind]:  # Such as a bare `type`, which most parts of a schema are
            return None
        match shape:
            case Objects():
                return self.records.fault(shape)
            case Arrays():
                return self.series.fault(shape)
            case Strings() if strings.is_empty(shape, self.normaliser.automata):
                cause = "no string that can be written fits its length, pattern and format together"
                return Fault(cause, is_gap=self.normaliser.may_hold(shape))
            case Strings(verbatim="words") if shape.patterns and strings.is_empty(
                strings.single_spaced(shape), self.normaliser.automata
            ):
                return Fault('no piece fits, since "words" has no whitespace but single spaces', "x-verbatim")
            case Strings() if shape.verbatim and (shape.max_length < 1 or not self.variety_of(shape, 1)):
                return Fault("no piece of the source fits the verbatim string", "x-verbatim")
            case Numbers() if (shape.low or shape.high or shape.off_steps) and not numbers.examples(shape, 1):
                cause = "no finite number fits its bounds and multipleOf together"
                return Fault(cause, is_gap=self.normaliser.may_hold(shape))
        return None

    def _refusal(self) -> GrammarError:
        """Follow what is required down to the place that has no value."""
        term, visited = self.root, set()
        while True:
            visited.add(term)
            faults = [fault for shape in self._settle(term) or self._last_shapes(term) if (fault := self._fault(shape))]
            fault = max(faults, key=lambda fault: fault.is_gap, default=None)
            if fault is None or (part := fault.part) is None or part is NEVER:
                break
            if part in visited:
                fault = Fault("every value must hold another like it, without end", fault.keyword)
                break
            term = part
        term = followed(term)
        if fault is None:
            return _contradiction(self.normaliser, term)
        kind = UnsupportedSchemaError if fault.is_gap else UnsatisfiableSchemaError
        return kind(fault.cause, term.pointer, fault.keyword, "Loosen the schema here.")

    def _last_shapes(self, term: Term) -> list[Shape]:
        """The shapes of a conjunction's plain parts, which may show a fault that its branches merely inherit."""
        term = followed(term)
        if not isinstance(term, AllOf):
            return []
        return self._settle(self.normaliser.terms.all_of(part for part in term.parts if isinstance(part, Atom)))


def _contradiction(normaliser: Normaliser, term: Term) -> GrammarError:
    """Name the first part of a term that leaves no shape."""
    shapes: Any = EVERYTHING
    for part in term.parts if isinstance(term, AllOf) else ():
        if not (shapes := normaliser.restrict(shapes, part, None)):
            term = part
            break
    keyword = term.pointer.rpartition("/")[2]
    cause = "the schema admits no value" if term is NEVER else "no value satisfies this and the keywords beside it"
    return UnsatisfiableSchemaError(cause, term.pointer, keyword if keyword in KNOWN_KEYWORDS else None)
