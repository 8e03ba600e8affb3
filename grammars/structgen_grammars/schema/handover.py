"""Carries a schema's value space from the process that lowered it to the one that decodes.

Two things cannot be settled before a request's own text is known: which branches its source closes off, and how to
end its output within a budget. Both work on the value space, so neither reads the schema again.
"""

import io
import pickle
from functools import cached_property
from types import MappingProxyType
from typing import Any

from structgen_grammars.regex.automata import Automata
from structgen_grammars.schema.compile import Blueprint, SchemaRules, write_rules
from structgen_grammars.schema.ir.shapes import Strings
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Term
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.source import Source


def pack(blueprint: Blueprint) -> bytes:
    """A pickle, so it may go to our own processes but must never be read from a file."""
    pickler = _FlatPickler(data := io.BytesIO())
    pickler.dump(blueprint)
    for term in pickler.terms:  # The list grows as it is read.
        pickler.dump((term, [getattr(term, name) for name in term.__match_args__]))
    return data.getvalue()


class PackedSchema:
    """What `pack` gave. Threads may share it, since each use that changes a value space unpacks its own."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def space(self, source: Source | None) -> ValueSpace:
        """The values that are written, given the source."""
        space = self._unpack().space
        if source and not self._holds_for(source):
            space.narrow_to(source)
        return space

    def rules_for(self, source: Source) -> SchemaRules | None:
        """Rules without the branches that the source closes off, or None if those of the program will do."""
        if self._holds_for(source):
            return None
        blueprint = self._unpack()
        blueprint.space.narrow_to(source)
        return write_rules(blueprint.space, blueprint.name, blueprint.padded, blueprint.tokens)[0]

    def _holds_for(self, source: Source) -> bool:
        """Whether the source has a piece for every verbatim string, so that it closes off no branch."""
        shapes, counts_pieces = self._demands
        automata = Automata(Budget())
        return not counts_pieces and all(source.pieces(shape.verbatim).count(shape, 1, automata) for shape in shapes)

    @cached_property
    def _demands(self) -> tuple[list[Strings], bool]:
        blueprint = self._unpack()
        return blueprint.verbatim, blueprint.counts_pieces

    def _unpack(self) -> Blueprint:
        unpickler = pickle.Unpickler(data := io.BytesIO(self._data))
        blueprint = unpickler.load()
        while data.tell() < len(self._data):
            term, fields = unpickler.load()
            term.__init__(*fields)
        return blueprint


class _FlatPickler(pickle.Pickler):
    """Writes each term empty, to be filled in later: pickle recurses, and a chain of terms can be thousands long."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.terms: list[Term] = []

    def reducer_override(self, obj: Any) -> Any:
        if obj is ALWAYS or obj is NEVER:
            return "ALWAYS" if obj is ALWAYS else "NEVER"  # By name, since they are compared by identity
        if isinstance(obj, Term):
            self.terms.append(obj)
            return object.__new__, (type(obj),)
        if isinstance(obj, Automata):
            return Automata, (obj.budget,)  # Its states are many, and only a cache.
        return (dict, (dict(obj),)) if isinstance(obj, MappingProxyType) else NotImplemented
