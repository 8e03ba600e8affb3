"""Short texts for the values of a schema, and for what remains of an object or array."""

import json
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice, product, zip_longest

from cachetools import FIFOCache

from structgen_grammars.jsontext.strings import quoted
from structgen_grammars.matching.budget.prices import Prices
from structgen_grammars.matching.budget.scalars import Scalars
from structgen_grammars.matching.budget.ways import RecordPlan, RecordWay, SeriesPlan, SeriesWay, Way, after_value
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.schema.ir.shapes import Scalar
from structgen_grammars.schema.ir.terms import Term, followed
from structgen_grammars.schema.layout.layouts import Extra, RecordLayout, SeriesLayout
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.source import Source
from structgen_grammars.vocabulary import Vocabulary

_MAX_REMEMBERED = 512
_VARIED_DEPTH = 3  # Below this, values that must differ are all alike.


class Values:
    """Does all that needs the value space at the start, so that threads may share it afterwards."""

    def __init__(self, space: ValueSpace, vocabulary: Vocabulary, source: Source | None, work: Work) -> None:
        self.gap = b" " * (space.options.whitespace == "standard")
        self.comma, self.colon = b"," + self.gap, b":" + self.gap
        self.prices = Prices(vocabulary, b'"' + self.colon, self.comma + b'"')
        self.scalars = Scalars(self.prices, source)
        self.root = followed(space.root)
        self.shapes: dict[Term, list[Scalar]] = {}
        self.openings: dict[Term, list[Way]] = {}
        self._shortest: dict[Term, bytes] = {}
        self._rests: FIFOCache[Way, bytes | None] = FIFOCache(_MAX_REMEMBERED)
        self._lock = threading.Lock()  # For writing to that cache. Reading does not change it.
        self._find_shortest(self._gather(space), work)

    def examples(self, term: Term, count: int, work: Work, depth: int = _VARIED_DEPTH) -> list[bytes]:
        """Up to `count` different values, from each layout in turn, the cheapest first."""
        term = followed(term)
        if term not in self._shortest:
            return []
        found = {self._shortest[term]: None}
        scalars = (self.scalars.endings(shape, b"", work) for shape in self.shapes[term])
        containers = (self._varied(way, count, work, depth - 1) for way in self.openings[term] if depth)
        others = filter(None, chain.from_iterable(zip_longest(*scalars, *containers))) if count > 1 else iter(())
        while len(found) < count and (text := next(others, None)):
            work.spend(5)
            found[text] = None
        return self.prices.ranked(found)

    def rest(self, way: Way, work: Work) -> bytes | None:
        """What closes the object or array from between two entries, or None if nothing is known to."""
        try:
            return self._rests[way]
        except KeyError:
            rest = self._rest(way, work)
            with self._lock:
                self._rests[way] = rest
            return rest

    def new_keys(self, way: RecordWay, extra: Extra, begun: bytes, work: Work) -> Iterator[tuple[str, bytes]]:
        """Unused keys of the extra that begin so, each with the rest of its text."""
        for shape in extra.keys:
            for ending in self.scalars.endings(shape, begun, work):
                if (key := json.loads(begun + ending)) not in way.keys and key not in way.plan.members:
                    yield key, ending

    def _gather(self, space: ValueSpace) -> list[Term]:
        """Every term that has a value and may be written, the outer ones first."""
        terms, seen = [self.root], {self.root}
        for term in terms:  # The list grows as it is read.
            self.shapes[term], self.openings[term] = [], []
            for layout in space.choices(term):
                inner: list[Term] = []
                if isinstance(layout, RecordLayout):
                    self.openings[term].append(RecordWay(RecordPlan(term, layout)))
                    inner = layout.values()
                elif isinstance(layout, SeriesLayout):
                    self.openings[term].append(SeriesWay(SeriesPlan(term, layout)))
                    staged = [item for stage in layout.stages for item, _ in stage.moves]
                    inner = staged or [*layout.shape.prefix, layout.shape.rest]
                else:
                    self.shapes[term].append(layout)
                terms += (child for child in dict.fromkeys(map(followed, inner)) if child not in seen)
                seen.update(map(followed, inner))
        return terms

    def _find_shortest(self, terms: list[Term], work: Work) -> None:
        """A fixed point, since terms may hold each other."""
        for term in terms:
            self._offer(term, (next(self.scalars.endings(shape, b"", work), None) for shape in self.shapes[term]))
        containers = [term for term in reversed(terms) if self.openings[term]]
        while sum(self._offer(term, (self._whole(way, work) for way in self.openings[term])) for term in containers):
            pass

    def _offer(self, term: Term, texts: Iterable[bytes | None]) -> bool:
        known = self._shortest.get(term)
        if best := self.prices.cheapest([known, *texts]):
            self._shortest[term] = best
        return best != known

    def _whole(self, way: Way, work: Work) -> bytes | None:
        rest = self._rest(way, work)
        return rest and (b"{" if isinstance(way, RecordWay) else b"[") + rest

    def _rest(self, way: Way, work: Work) -> bytes | None:
        if isinstance(way, RecordWay):
            members = self._members(way, work)
            entries, has_begun, closing = None if members is None else list(members.values()), bool(way.keys), b"}"
        else:
            entries, has_begun, closing = self._items(way, work), bool(way.length), b"]"
        return None if entries is None else self.comma.join([b""] * has_begun + entries) + closing

    def _members(self, way: RecordWay, work: Work) -> dict[str, bytes] | None:
        """The text of each member that the object still needs."""
        record, named = way.plan.record, way.unwritten()
        work.spend(5 + len(named))
        chosen = {member.name: self._member(member.name, member.value) for member in named if member.required}
        needed = [extras for index, extras in enumerate(record.witnesses) if index not in way.served]
        for extras in [record.joint_witnesses] if record.joint_witnesses and not way.served else needed:
            options = self._extras(way._replace(keys=way.keys.union(chosen)), extras, 1, work)
            if not options:
                return None
            chosen.update([min(options.items(), key=lambda pair: self.prices.of(pair[1]))])
        if (missing := record.min_optional - way.num_optional) > 0:
            options = self._extras(way._replace(keys=way.keys.union(chosen)), record.extras, missing, work)
            options |= {m.name: text for m in named if not m.required and (text := self._member(m.name, m.value))}
            if len(options) < missing:
                return None
            chosen.update(sorted(options.items(), key=lambda pair: self.prices.of(pair[1]))[:missing])
        in_order = dict.fromkeys([*(member.name for member in named if member.name in chosen), *chosen])
        return {name: chosen[name] for name in in_order} if all(chosen.values()) else None

    def _member(self, name: str, value: Term) -> bytes:
        """Empty while the value has no known text."""
        text = self._shortest.get(followed(value), b"")
        return text and quoted(name) + self.colon + text

    def _extras(self, way: RecordWay, extras: Iterable[Extra], count: int, work: Work) -> dict[str, bytes]:
        keys = ((key, extra) for extra in extras for key, _ in islice(self.new_keys(way, extra, b"", work), count))
        return {key: text for key, extra in keys if (text := self._member(key, extra.value))}

    def _items(self, way: SeriesWay, work: Work) -> list[bytes] | None:
        """The items that the array still needs."""
        shape, items = way.plan.series.shape, []
        count = max(shape.min_items, way.length + sum(tally.low for tally in shape.tallies)) if shape.unique else 1
        supplies: dict[Term, Iterator[bytes]] = {}
        while not way.may_end:
            work.spend(5)
            for term, after in way.next_items():
                if term not in supplies or not shape.unique:
                    supplies[term] = iter(self.examples(term, count, work))
                fitting = ((text, to) for text in supplies[term] if (to := after_value(after, text)))
                if found := next(fitting, None):
                    assert isinstance(found[1], SeriesWay)
                    items.append(found[0])
                    way = found[1]
                    break
            else:
                return None
        return items

    def _varied(self, way: Way, count: int, work: Work, depth: int) -> Iterator[bytes]:
        """Different objects or arrays of one layout."""
        if isinstance(way, SeriesWay):
            yield from self._varied_series(way, count, work, depth)
            return
        needed = self._members(way, work)
        if needed is None:
            return
        record = way.plan.record
        spare = record.max_optional - record.min_optional
        values = {member.name: member.value for member in way.unwritten()}
        for extra in record.extras if not record.witnesses else ():
            values |= {key: extra.value for key, _ in islice(self.new_keys(way, extra, b"", work), count)}
        optional = [name for name in values if name not in needed][: int(min(spare, count))]
        examples = cache(lambda term: self.examples(term, count, work, depth))
        columns = [
            [b""] * (name in optional) + [quoted(name) + self.colon + t for t in examples(term)]
            for name, term in values.items()
            if name in needed or name in optional
        ]
        columns += ([text] for name, text in needed.items() if name not in values)
        yield from (b"{" + self.comma.join(filter(None, row[::-1])) + b"}" for row in product(*columns[::-1]))

    def _varied_series(self, opening: SeriesWay, count: int, work: Work, depth: int) -> Iterator[bytes]:
        pending: list[tuple[bytes, Way | None]] = [(b"[", opening)]
        examples = cache(lambda term: self.examples(term, count, work, depth))
        for text, way in pending:  # The list grows as it is read.
            work.spend(5)
            if isinstance(way, SeriesWay) and (rest := self._rest(way, work)):
                yield text + rest
                for term, after in way.next_items():
                    lead, items = text + self.comma * bool(way.length), examples(term)
                    pending += ((lead + item, after_value(after, item)) for item in items)
