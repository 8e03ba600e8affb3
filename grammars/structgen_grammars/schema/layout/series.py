"""Lays out array shapes: how long they can get, and the automaton that counts items for `contains`."""

import math
from collections.abc import Callable, Iterator
from itertools import product

from structgen_grammars.schema.ir.normalise import Normaliser
from structgen_grammars.schema.ir.shapes import Arrays, Tally
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Term
from structgen_grammars.schema.layout.layouts import Fault, SeriesLayout, Stage

_Counts = tuple[int, tuple[int, ...]]  # The index, until all items are alike, and each tally's count


class SeriesPlanner:
    """`variety(term, limit)` counts a term's distinct values up to a limit, and may count too few."""

    def __init__(
        self, normaliser: Normaliser, has_value: Callable[[Term], bool], variety: Callable[[Term, int], int]
    ) -> None:
        self._normaliser = normaliser
        self._terms = normaliser.terms
        self._has_value = has_value
        self._variety = variety

    def fault(self, shape: Arrays) -> Fault | None:
        """Why the shape has no value, if it has none."""
        if shape.min_items > shape.max_items:
            return Fault("minItems is greater than maxItems", "minItems")
        for item in map(shape.item, range(min(shape.min_items, len(shape.prefix) + 1))):
            if not self._has_value(item):
                return Fault("an item that minItems needs can have no value", "minItems", item)
        if shape.repeats:
            return Fault("an array that must repeat an item cannot be enforced", "uniqueItems", is_gap=True)
        if shape.tallies and not self._stages(shape):
            return Fault("no array has as many matching items as contains asks for", "contains")
        if shape.unique and not self.can_be_distinct(shape):
            is_gap = bool(shape.prefix or shape.tallies) or not self._is_counted_exactly(shape.rest)
            return Fault("too few different items are known to exist for uniqueItems", "uniqueItems", is_gap=is_gap)
        return None

    def layout(self, shape: Arrays) -> SeriesLayout:
        """The series of a shape that has no fault."""
        items = (*shape.prefix, shape.rest)[: int(min(shape.max_items, len(shape.prefix) + 1))]
        end = min(shape.max_items, next((i for i, item in enumerate(items) if not self._has_value(item)), math.inf))
        if end <= len(shape.prefix):
            shape = shape._replace(
                prefix=shape.prefix[: int(end)], rest=NEVER, max_items=end, unique=shape.unique and end > 1
            )
        return SeriesLayout(shape, self._stages(shape) if shape.tallies else ())

    def can_be_distinct(self, shape: Arrays) -> bool:
        """Whether distinct items can be found for as long as the array may not end, whichever were chosen before."""
        both, num_leading = self._terms.both, len(shape.prefix)
        length = max(
            [shape.min_items, *(max(num_leading, tally.start) + tally.low for tally in shape.tallies if tally.low)]
        )
        length = int(min(length, shape.max_items))
        for index in {*range(1, min(length, num_leading)), length - 1} if length > 1 else ():
            item = shape.item(index)
            taken = sum(self._normaliser.is_possible(both(item, earlier)) for earlier in shape.prefix[:index])
            taken += max(0, index - num_leading)
            if item is not NEVER and self._variety(item, taken + 1) <= taken:
                return False
        for tally in shape.tallies:
            needs = [(tally.term, tally.low + tally.start if tally.low else 0)]
            if tally.high < math.inf:
                needs.append((self._terms.negate(tally.term), length - tally.low))
            if any(count > 1 and self._variety(both(shape.rest, term), count) < count for term, count in needs):
                return False
        return True

    def _is_counted_exactly(self, item: Term) -> bool:
        kinds = [shape.kind for shape in self._normaliser.shapes(item)]
        return len(set(kinds)) == len(kinds) and "array" not in kinds and "object" not in kinds

    def _stages(self, shape: Arrays) -> tuple[Stage, ...]:
        """The stages from which the tallies can be met, or none if they cannot be from the start."""
        tallies = [tally._replace(high=math.inf) if tally.high >= shape.max_items else tally for tally in shape.tallies]
        start: _Counts = (0, (0,) * len(tallies))
        moves: dict[_Counts, list[tuple[Term, _Counts]]] = {}
        pending = [start]
        while pending:
            if (state := pending.pop()) not in moves:
                moves[state] = list(self._moves(shape, tallies, state))
                pending += (target for _, target in moves[state])
        spans: dict[_Counts, tuple[int, float]] = {}
        for state in sorted(moves, reverse=True):  # A move leads to the same state or a greater one.
            onward = [(spans[target][0] + 1, spans[target][1] + 1) for _, target in moves[state] if target in spans]
            if all(count >= tally.low for count, tally in zip(state[1], tallies, strict=True)):
                onward.append((0, 0))
            if onward:
                loops = any(target == state for _, target in moves[state])
                spans[state] = (min(onward)[0], math.inf if loops else max(most for _, most in onward))
        if start not in spans or spans[start][0] > shape.max_items or spans[start][1] < shape.min_items:
            return ()
        index = {state: number for number, state in enumerate(sorted(spans))}
        live = {state: tuple((item, index[to]) for item, to in moves[state] if to in index) for state in index}
        return tuple(Stage(live[state], *spans[state]) for state in index)

    def _moves(self, shape: Arrays, tallies: list[Tally], state: _Counts) -> Iterator[tuple[Term, _Counts]]:
        position, counts = state
        alike_from = max(len(shape.prefix), *(tally.start for tally in tallies))
        ways = (self._ways(tally, position, count) for tally, count in zip(tallies, counts, strict=True))
        for chosen in product(*ways):
            self._normaliser.budget.spend(30)
            item = self._terms.all_of([shape.item(position), *(term for term, _ in chosen)])
            if self._has_value(item):
                yield item, (min(position + 1, alike_from), tuple(count for _, count in chosen))

    def _ways(self, tally: Tally, position: int, count: int) -> list[tuple[Term, int]]:
        """What the next item may be as far as one tally goes, each with the new count."""
        if position < tally.start:
            return [(ALWAYS, count)]
        if tally.high == math.inf:  # Nothing is lost by leaving a match uncounted.
            return [(ALWAYS, count), (tally.term, count + 1)][: 1 + (count < tally.low)]
        return [(self._terms.negate(tally.term), count), (tally.term, count + 1)][: 1 + (count < tally.high)]
