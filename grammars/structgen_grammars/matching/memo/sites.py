"""What the memo needs to know of a schema: where the text of a value has no bearing on what may follow it."""

from __future__ import annotations

import json
import math
from typing import NamedTuple

from structgen_grammars.schema.ir.shapes import Strings
from structgen_grammars.schema.ir.terms import Term, followed
from structgen_grammars.schema.layout.layouts import Layout, RecordLayout, SeriesLayout
from structgen_grammars.schema.layout.space import ValueSpace


class Site(NamedTuple):
    """A place for a value. A field is None where a value of that type must be remembered as it was written."""

    length: int | None = None  # Of a string, only the length counts, and only up to this.
    members: dict[str, int] | None = None  # An object's members are independent. The site of each, by key
    items: int | None = None  # So are an array's items, which have this site.


OPAQUE, ROOT = 0, 1  # Indices in a list of sites. A member that is not listed is opaque.
_OPEN = RecordLayout | SeriesLayout | Strings


def write_sites(space: ValueSpace) -> str:
    """The sites as JSON, or the empty string if the schema is not worth a memo."""
    indices: dict[Term | int | None, int] = {followed(space.root): ROOT, None: OPAQUE}
    found = [_independent(space, space.root)]

    def index_of(term: Term) -> int:
        if (term := followed(term)) not in indices:
            length, record, series = parts = _independent(space, term)
            key = term if record or series else length  # Scalars of one length share a site.
            if key not in indices:
                found.append(parts)
            indices[term] = indices.setdefault(key, len(found))
        return indices[term]

    sites = [Site()]
    for length, record, series in found:  # The list grows as it is read.
        members = record and {m.name: index for m in record.members if (index := index_of(m.value))}
        items = series and (OPAQUE if series.shape.prefix else index_of(series.shape.rest))
        sites.append(Site(length, members, items))
    if sites[ROOT] == sites[OPAQUE] and any(isinstance(layout, _OPEN) for layout in space.choices(space.root)):
        return ""
    return json.dumps(sites)


def read_sites(text: str) -> list[Site]:
    """What `write_sites` wrote."""
    return [Site(*fields) for fields in json.loads(text)]


def _independent(space: ValueSpace, term: Term) -> tuple[int | None, RecordLayout | None, SeriesLayout | None]:
    """The term's `Site.length`, and its object and array layouts if their entries are independent.

    A type with several layouts gives None, since what was written decides which of them still apply.
    """
    only: dict[str, Layout | None] = {}
    for layout in space.choices(term):
        only[layout.kind] = None if layout.kind in only else layout
    text, record, series = only.get("string"), only.get("object"), only.get("array")
    length = None
    if isinstance(text, Strings) and not (text.patterns or text.barred or text.excluded):
        length = text.min_length if text.max_length == math.inf else int(text.max_length)
    return (
        length,
        record if isinstance(record, RecordLayout) and not record.witnesses else None,
        series if isinstance(series, SeriesLayout) and not (series.stages or series.shape.unique) else None,
    )
