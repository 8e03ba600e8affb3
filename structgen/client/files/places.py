"""Where a piece of a file's text stands on its pages."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator

from structgen.client.extract.result import Box
from structgen.client.files.contents import BOX_UNITS, Contents, Page

_PIECE = re.compile(r"\S(?:[^\t\n]*\S)?")  # Of one line and one cell.


def boxes_of(contents: Contents, start: int, end: int) -> Iterator[tuple[Page, Box]]:
    """A box for each line or cell that a span covers, with its page."""
    first = bisect_right(contents.pages, start, key=lambda page: page.span[1])
    for page in contents.pages[first:]:
        if page.span[0] >= end:
            return
        edges = memoryview(page.boxes or b"").cast("H")
        for piece in _PIECE.finditer(contents.text, max(start, page.span[0]), min(end, page.span[1])):
            places = [4 * (at - page.span[0]) for at in range(*piece.span()) if contents.text[at] != " "]
            left, top, right, bottom = (
                round(outermost(edges[place + side] for place in places) / BOX_UNITS, 4)
                for side, outermost in enumerate((min, min, max, max))
            )
            yield page, Box(page=page.number, left=left, top=top, right=right, bottom=bottom)
