"""Chooses the mention in the source that each verbatim string of an output stands for.

An output says what was quoted and not from where, so this goes by how documents are written: the items of a list
come in reading order, each from a mention of its own, and the strings of one item stand close together.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from jsonpointer import escape

from structgen_grammars.schema.ir.shapes import Quoting
from structgen_grammars.schema.source import Source, Span

_MAX_MENTIONS = 20_000  # That are looked for in all, beyond one for each string
_MAX_COMPARED = 8  # Mentions at which an item is tried, before going back to the start of the source
_MAX_SENTENCE_CHARS = 500
_OUT_OF_ORDER = 1.5  # A mention counts as this much further off if the output has it on the other side.
_SENTENCE_END = re.compile(r"[\n\r;\u3002]|[.!?]\s")
_INSIDE_TERM = re.compile(r"(?<=\w)\w|(?<=\d)[.,:/-]\d|(?<=\d[.,:/-])\d")


class _Quote(NamedTuple):
    text: str
    quoting: Quoting


def place_quotes(value: Any, quotings: Mapping[str, Quoting], source: Source) -> dict[str, Span]:
    """The span of each string in `value` whose JSON pointer is in `quotings`."""
    quotes = {
        pointer: _Quote(part, quotings[pointer])
        for pointer, part in _parts(value, "", into_lists=True)
        if pointer in quotings and isinstance(part, str)
    }
    placer = _Placer(source, quotes)
    placer.place_item(value, "", column="")
    return {pointer: placer.spans[pointer] for pointer in quotes if pointer in placer.spans}


def _parts(value: Any, pointer: str, into_lists: bool) -> Iterator[tuple[str, Any]]:
    """The scalars of a value in the order written; without `into_lists`, each list stands as one."""
    if isinstance(value, dict) or (into_lists and isinstance(value, list)):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(member, f"{pointer}/{escape(str(key))}", into_lists)
    else:
        yield pointer, value


class _Placer:
    """An item is the whole output or an entry of a list. A column is an item's pointer with the indices left out."""

    def __init__(self, source: Source, quotes: dict[str, _Quote]) -> None:
        self.spans: dict[str, Span] = {}
        self._text = source.text
        self._mentions: dict[_Quote, list[Span]] = {}
        counts = Counter(quotes.values())
        for quote, count in counts.items():
            found = list(islice(source.pieces(quote.quoting).spans(quote.text), count + _MAX_MENTIONS // len(counts)))
            # The 2 of "2.50" or "A2" is the one that was meant only if too few stand alone.
            alone = [span for span in found if not any(_INSIDE_TERM.match(self._text, at) for at in span)]
            self._mentions[quote] = alone if len(alone) >= count else found
        self._quotes = {pointer: quote for pointer, quote in quotes.items() if self._mentions[quote]}
        self._unused: dict[tuple[str, _Quote], list[Span]] = {}  # By column
        self._read_to: dict[str, int] = defaultdict(int)  # By column: where its last item was found

    def place_item(self, value: Any, pointer: str, column: str) -> None:
        """Place an item's own strings, and then the items of the lists in it."""
        parts = dict(_parts(value, pointer, into_lists=False))
        own = [at for at in parts if at in self._quotes]
        if own:
            self.spans.update(zip(own, self._choose([self._quotes[at] for at in own], column), strict=True))
        for at, items in parts.items():
            inner = f"{column}{at.removeprefix(pointer)}/"
            if own and column:
                self._read_to[inner] = min(self.spans[at][0] for at in own)
            for index, item in enumerate(items if isinstance(items, list) else ()):
                self.place_item(item, f"{at}/{index}", inner)

    def _choose(self, quotes: list[_Quote], column: str) -> list[Span]:
        """Start from the rarest string, at its next mention that keeps most of the others in one sentence."""
        rarest = min(range(len(quotes)), key=lambda index: len(self._mentions[quotes[index]]))
        free = self._unused_mentions(column, quotes[rarest]) or self._mentions[quotes[rarest]]
        first = bisect_left(free, (self._read_to[column], 0))
        starts = dict.fromkeys(free[first : first + _MAX_COMPARED] + free[:_MAX_COMPARED])
        best, fewest_apart = [], len(quotes)
        for start in starts:
            spans = self._around(start, rarest, quotes, column)
            if (num_apart := sum(self._are_apart(start, span) for span in spans)) < fewest_apart:
                best, fewest_apart = spans, num_apart
            if not num_apart:
                break
        self._read_to[column] = best[rarest][1]
        for quote, span in zip(quotes, best, strict=True):
            unused = self._unused_mentions(column, quote)
            if unused[(index := bisect_left(unused, span)) : index + 1] == [span]:
                del unused[index]
        return best

    def _around(self, start: Span, fixed: int, quotes: list[_Quote], column: str) -> list[Span]:
        """With `quotes[fixed]` at `start`, work outwards and put each of the others near its neighbour."""
        spans, taken = {fixed: start}, {start}
        for index in (*range(fixed + 1, len(quotes)), *reversed(range(fixed))):
            is_later = index > fixed
            neighbour = spans[index - 1 if is_later else index + 1]
            unused = _near(self._unused_mentions(column, quotes[index]), neighbour)
            costs = {}
            for span in (*unused, *_near(self._mentions[quotes[index]], neighbour)):
                gap = max(0, span[0] - neighbour[1], neighbour[0] - span[1])
                distance = gap if (span > neighbour) == is_later else gap * _OUT_OF_ORDER
                # Items may share a mention in their own sentence, as in "Kim bought tea and cake".
                costs[span] = (span in taken, self._are_apart(span, neighbour), span not in unused, distance)
            spans[index] = min(costs, key=costs.__getitem__)
            taken.add(spans[index])
        return [spans[index] for index in range(len(quotes))]

    def _unused_mentions(self, column: str, quote: _Quote) -> list[Span]:
        if (column, quote) not in self._unused:
            self._unused[column, quote] = self._mentions[quote].copy()
        return self._unused[column, quote]

    def _are_apart(self, one: Span, other: Span) -> bool:
        """Whether a sentence or line ends between the two."""
        start, end = min(one[1], other[1]), max(one[0], other[0])
        return end - start > _MAX_SENTENCE_CHARS or bool(_SENTENCE_END.search(self._text, start, end))


def _near(spans: list[Span], place: Span) -> list[Span]:
    index = bisect_left(spans, place)
    return spans[max(0, index - 2) : index + 2]
