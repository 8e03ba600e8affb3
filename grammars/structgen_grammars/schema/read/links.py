"""The terms that many places of a schema share: the targets of references, and the keys that a pattern is for."""

from structgen_grammars.errors import InvalidSchemaError
from structgen_grammars.schema.ir.shapes import Atom, Strings
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Link, Term, operands
from structgen_grammars.schema.read.atoms import Keywords, pattern
from structgen_grammars.schema.read.document import Place


class Links:
    """Gives out each such term once. The reader sets the targets of the `unread` links."""

    def __init__(self) -> None:
        self.unread: list[tuple[Link, Place]] = []
        self._links: dict[object, Link] = {}
        self._patterns: dict[str, Term] = {}

    def to(self, place: Place, pointer: str | None = None) -> Term:
        """The place's term, to be read later, since it may be one that is being read now."""
        if isinstance(place.schema, bool):
            return ALWAYS if place.schema else NEVER
        if place.identity not in self._links:
            self._links[place.identity] = link = Link(pointer or place.pointer, NEVER)
            self.unread.append((link, place))
        return self._links[place.identity]

    def key_patterns(self, keywords: Keywords) -> dict[Term, Place]:
        """The keys that each of patternProperties is for."""
        found = {}
        for text, place in keywords.named_children("patternProperties").items():
            shape = Strings(patterns=(pattern(text, place.pointer, "patternProperties"),))
            found[self._patterns.setdefault(text, Atom(place.pointer, (shape,)))] = place
        return found

    def refuse_loops(self) -> None:
        """Refuse a reference that leads back to itself without entering a member or item: no validator would end."""
        links = self._links.values()
        finished: dict[Term, bool] = {}
        pending: list[tuple[Term, bool]] = [(link, False) for link in links]
        while pending:
            term, leaving = pending.pop()
            if leaving or term not in finished:
                finished[term] = leaving
                if not leaving:
                    pending += [(term, True), *((part, False) for part in operands(term))]
            elif not finished[term]:
                link = next(link for link in links if finished.get(link) is False)
                cause = "the reference leads back to itself for the same value"
                raise InvalidSchemaError(cause, link.pointer, "$ref")
