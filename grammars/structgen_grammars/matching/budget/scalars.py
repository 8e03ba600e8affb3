"""Recognises and finishes the values that are not objects or arrays."""

import json
from collections.abc import Iterator
from itertools import islice

from structgen_grammars.matching.budget.number_endings import number_endings, number_value
from structgen_grammars.matching.budget.prices import Prices
from structgen_grammars.matching.budget.string_endings import free_endings, verbatim_endings
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.schema.ir import numbers, strings
from structgen_grammars.schema.ir.shapes import Constants, Numbers, Scalar, Strings
from structgen_grammars.schema.source import Source

_COMPARED = 16  # Listed values, or pieces of the source, that are priced against each other


class Scalars:
    """For the shapes of one schema. They are remembered by id, so they must outlive it."""

    def __init__(self, prices: Prices, source: Source | None) -> None:
        self._prices = prices
        self._source = source
        self._listings: dict[int, dict[bytes, None]] = {}  # By the shape's id, since a long list is slow to hash

    def admits(self, shape: Scalar, text: bytes, work: Work) -> bool:
        """Whether a whole JSON value has the shape."""
        if shape.kind == "number":
            number = number_value(text.decode())
            if isinstance(shape, Numbers):
                return number is not None and numbers.contains(shape, number)
            return number is not None and json.loads(text) in shape.values  # type: ignore[union-attr]
        if isinstance(shape, Constants):
            return text in self._listing(shape)
        if not (isinstance(shape, Strings) and text.startswith(b'"')):
            return False
        value = json.loads(text)
        if shape.verbatim and not (self._source and value in self._source.pieces(shape.verbatim)):
            return False
        if not shape.patterns and not shape.barred:
            return shape.min_length <= len(value) <= shape.max_length and value not in shape.excluded
        return value not in shape.excluded and work.automata.matches(strings.language(shape), value)

    def endings(self, shape: Scalar, begun: bytes, work: Work) -> Iterator[bytes]:
        """Texts that make `begun`, which may be empty, a value of the shape. Cheap ones come first."""
        if isinstance(shape, Constants):
            work.spend(len(shape.values) // 8)
            return self._best_first(text[len(begun) :] for text in self._listing(shape) if text.startswith(begun))
        if isinstance(shape, Numbers):
            return number_endings(shape, begun.decode(), work) if begun[:1] in b"-0123456789" else iter(())
        if begun[:1] not in b'"':
            return iter(())
        opening = b"" if begun else b'"'
        if shape.verbatim and self._source:
            endings = verbatim_endings(shape, self._source.pieces(shape.verbatim), begun[1:], work)
            return self._best_first(opening + ending for ending in endings)
        return (opening + ending for ending in free_endings(shape, begun[1:], work))

    def _best_first(self, texts: Iterator[bytes]) -> Iterator[bytes]:
        seen: set[bytes] = set()
        while batch := list(islice(texts, _COMPARED)):
            yield from self._prices.ranked(text for text in batch if text not in seen)
            seen.update(batch)

    def _listing(self, shape: Constants) -> dict[bytes, None]:
        if id(shape) not in self._listings:
            values = (
                int(v) if shape.bare_integers and shape.kind == "number" and v == int(v) else v for v in shape.values
            )
            texts = (json.dumps(value, ensure_ascii=False).encode() for value in values)
            self._listings[id(shape)] = dict.fromkeys(self._prices.ranked(texts))
        return self._listings[id(shape)]
