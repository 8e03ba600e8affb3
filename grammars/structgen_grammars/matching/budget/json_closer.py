"""Proposes endings for a JSON text: finish what is open, then write only what each enclosing value still needs."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from structgen_grammars.jsontext.strings import quoted
from structgen_grammars.matching.budget.json_reader import JsonReader, LayoutFrame, Phase, Reading
from structgen_grammars.matching.budget.ways import RecordWay, after_value
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.schema.ir.terms import Term

_COMPARED_KEYS = 3  # Optional members that are tried for each unit of variety


class JsonCloser(JsonReader):
    def endings(self, state: Reading, variety: int, work: Work) -> list[bytes]:
        try:
            return [text for text in dict.fromkeys(self._endings(state, variety, work)) if text is not None]
        except ValueError:  # In a tag, text that only looks like the start of a string
            return []

    def is_whole(self, state: Reading, work: Work) -> bool:
        """Whether the value may end here."""
        ended = None if state.frame.parent else self.read(state, b" ", work)
        return ended is not None and ended.frame.phase is Phase.VALUE

    def _endings(self, state: Reading, variety: int, work: Work) -> Iterator[bytes | None]:
        frame, text, begun, values = state.frame, state.text, state.lexer.begun, self._values
        gap = values.gap if not begun and text.endswith((b",", b":")) else b""
        if not begun and frame.phase in (Phase.OPENING, Phase.VALUE):
            if frame.parent is None:
                yield b""
                return
            for way in frame.ways:
                if rest := values.rest(way, work):
                    yield self._outwards(frame.parent, way.plan.term, text, frame.start, rest, work)
        elif frame.awaits_key:
            for ending in dict.fromkeys(self._key_endings(frame, begun, variety, work)):
                keyed = self.after_key(frame, begun + ending, work)
                yield from self._with_value(keyed, text, gap + ending + values.colon, variety, work)
        elif not begun:
            yield from self._with_value(frame, text, values.colon if frame.phase is Phase.KEY else gap, variety, work)
        else:
            for term in self.awaited(frame):
                for shape in values.shapes[term]:
                    for ending in islice(values.scalars.endings(shape, begun, work), variety):
                        yield self._outwards(frame, term, text, len(text) - len(begun), ending, work)

    def _key_endings(self, frame: LayoutFrame, begun: bytes, variety: int, work: Work) -> Iterator[bytes]:
        for way in frame.ways:
            assert isinstance(way, RecordWay)
            record, members, last = way.plan.record, way.unwritten(), way.next_required()
            work.spend(5 + len(members))
            is_free = last == len(record.ordered)
            reachable = members if is_free else members[: last + 1 - way.position]
            fitting = [(key[len(begun) :], m) for m in reachable if (key := quoted(m.name)).startswith(begun)]
            required = [ending for ending, member in fitting if member.required]
            yield from required[:variety]
            if required and variety == 1:  # It has to be written anyway.
                continue
            optional = {
                ending + self._values.colon + value: ending
                for ending, member in fitting
                for value in self._values.examples(member.value, 1, work)
            }
            yield from (optional[text] for text in self._values.prices.ranked(optional)[: _COMPARED_KEYS * variety])
            for extras in (record.extras, record.joint_witnesses, *record.witnesses) if is_free else ():
                for extra in extras:
                    yield from (ending for _, ending in islice(self._values.new_keys(way, extra, begun, work), variety))

    def _with_value(
        self, frame: LayoutFrame, text: bytes, lead: bytes, variety: int, work: Work
    ) -> Iterator[bytes | None]:
        for term in self.awaited(frame):
            for value in self._values.examples(term, variety, work):
                yield self._outwards(frame, term, text, len(text) + len(lead), lead + value, work)

    def _outwards(
        self, frame: LayoutFrame, term: Term, text: bytes, start: int, ending: bytes, work: Work
    ) -> bytes | None:
        """Extend an ending of the value that opens at `start`, in one of the frame's slots, to the whole document."""
        endings = {term: ending}
        while frame.parent:
            work.spend(5 + 3 * len(frame.slots))
            options = defaultdict(list)
            for inner, slot_way in frame.slots:
                way = after_value(slot_way, text + endings[inner], start) if inner in endings else None
                if way and (rest := self._values.rest(way, work)):
                    options[way.plan.term].append(endings[inner] + rest)
            endings = {outer: self._values.prices.ranked(texts)[0] for outer, texts in options.items()}
            frame, start = frame.parent, frame.start
        return endings.get(self._values.root)
