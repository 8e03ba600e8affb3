"""Telling a quoted cell of several lines from the rows that lie between two stray quotes. Both are valid CSV."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence

_NUMBERED = re.compile(r"(\D*)(\d{1,30})(\D*)")
_NOTICES = {
    "rows": "has a quote at line {0} that the next quote, at line {1}, would close. The ids count on between them, so "
    "each line is read as a row.",
    "doubt": "has a quoted cell from line {0} to line {1} whose lines look like rows. It is read as one text; if they "
    "are rows, remove the quote in line {0}.",
}


class StrayQuotes:
    """Judges the records of one table that take several lines."""

    def __init__(self, names: Sequence[str], delimiter: str, id_column: str | None) -> None:
        self._width, self._delimiter = len(names), delimiter
        self._id_index = names.index(id_column) if id_column in names else None
        self._first: dict[str, tuple[int, int]] = {}
        self._counts: Counter[str] = Counter()

    def check(self, lines: Sequence[tuple[int, str]]) -> None:
        """Raises a csv.Error if a record's numbered lines are rows of their own."""
        if len(lines) == 1 or not (finding := self._finding([line for _, line in lines if line.strip()])):
            return
        self._first.setdefault(finding, (lines[0][0], lines[-1][0]))
        self._counts[finding] += 1
        if finding == "rows":
            raise csv.Error(f"the next one is in another row, at line {lines[-1][0]}")

    def notices(self) -> Iterator[str]:
        """Words that follow the file's name."""
        for finding, count in self._counts.items():
            yield _NOTICES[finding].format(*self._first[finding]) + f" It is the first of {count}." * (count > 1)

    def _finding(self, lines: list[str]) -> str | None:
        rows = [line.split(self._delimiter) for line in lines]
        if self._width == 1 or any(len(cells) < self._width for cells in rows):
            return None
        if self._id_index is not None:
            # A delimiter in a text shifts the cells after it, so an id in the last column is taken from the end.
            index = -1 if self._id_index == self._width - 1 else self._id_index
            ids = [found for cells in rows if (found := _NUMBERED.fullmatch(cells[index].strip()))]
            if len(ids) == len(rows) and len({(found[1], found[3]) for found in ids}) == 1:
                return "rows" if len({int(found[2]) - step for step, found in enumerate(ids)}) == 1 else "doubt"
        return "doubt" if self._delimiter == "\t" else None  # Commas are common in prose, and tabs are not.
