"""Reading CSV and TSV as spreadsheets and people save them."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TextIO

from structgen.client.batch.read.rows import Columns, Row, is_filler, same_name
from structgen.client.batch.read.stray_quotes import StrayQuotes

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
_LONGEST_CELL = 2**31 - 1  # The csv module's own limit is 131,072 characters, less than many a document.


@dataclass(frozen=True)
class Header:
    """The line that names the columns, and the habits that it shows."""

    line_number: int
    names: list[str]
    delimiter: str = ""
    spaced: bool = False  # A space follows each delimiter.


def find_header(file: TextIO, text_column: str, delimiters: str = DELIMITERS) -> Header | None:
    csv.field_size_limit(_LONGEST_CELL)
    return choose_header(_candidates(file, delimiters), text_column)


def choose_header(headers: list[Header], text_column: str) -> Header | None:
    """The first of the top lines that has the text column. Titles and notes may stand above it."""
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        if _has(header, text_column):
            is_title = following and _width(header) == 1 < _width(following) and _has(following, text_column)
            return following if is_title else header
    return None


def widest(headers: list[Header]) -> Header | None:
    """The likeliest header of a table that lacks the text column."""
    return max(headers, key=_width, default=None)


def read_table(file: TextIO, wanted: Columns, delimiters: str, notify: Callable[[str], None]) -> Iterator[Row]:
    """A row for each line, or group of lines with a quoted line break, below the header.

    `notify` gets words that follow the file's name.
    """
    header = find_header(file, wanted.text, delimiters) or widest(_candidates(file, delimiters))
    if header is None:
        return
    columns = wanted.locate(header.names)
    file.seek(0)
    quotes = StrayQuotes(header.names, header.delimiter, columns.id)
    for number, cells, swallowed in _records(islice(enumerate(file, 1), header.line_number, None), header, quotes):
        if row := _row(f"line {number}", cells, header, columns):
            whole = swallowed and _row(row.place, swallowed, header, columns)
            yield replace(row, earlier=(whole,)) if whole else row
    for notice in quotes.notices():
        notify(notice)


def _row(place: str, cells: list[str] | csv.Error, header: Header, columns: Columns) -> Row | None:
    if isinstance(cells, csv.Error):
        return Row(place, problem=f"a quote is not closed, or not doubled inside a quoted cell ({cells})")
    if any(cell.strip() for cell in cells[_used_width(header) :]):
        problem = f"it has {len(cells)} cells but the header has {_used_width(header)}"
        return Row(place, problem=f"{problem}; put quotes around a text that holds {header.delimiter!r}")
    if is_filler("".join(cells)) or [cell.lstrip("\ufeff") for cell in cells] == header.names:
        return None
    return columns.row(place, dict(zip(header.names, cells, strict=False)))


def _candidates(file: TextIO, delimiters: str) -> list[Header]:
    """Each of the first lines that is not blank, split by the delimiter that gives it the most cells."""
    file.seek(0)
    lines = enumerate(islice(file, HEADER_WITHIN_LINES), 1)
    headers = (max((_header(number, line, d) for d in delimiters), key=_size) for number, line in lines)
    return [header for header in headers if not is_filler("".join(header.names))]


def _header(number: int, line: str, delimiter: str) -> Header:
    names = next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
    return Header(number, names, delimiter, spaced=delimiter + " " in line)


def _has(header: Header, column: str) -> bool:
    return any(same_name(name, column) for name in header.names)


def _size(header: Header) -> int:
    return len(header.names)


def _width(header: Header) -> int:
    return sum(bool(name.strip()) for name in header.names)


def _used_width(header: Header) -> int:
    """The number of cells up to the last that has a name."""
    return max(index for index, name in enumerate(header.names, 1) if name.strip())


def _records(
    lines: Iterable[tuple[int, str]], header: Header, quotes: StrayQuotes
) -> Iterator[tuple[int, list[str] | csv.Error, list[str] | None]]:
    """Each record's first line number and cells. A stray quote costs its own line, and does not swallow the next.

    Where a second stray quote would have closed it, the cells that this would give come third.
    """
    source, returned = iter(lines), deque[tuple[int, str]]()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while item := (returned.popleft() if returned else next(source, None)):
            taken.append(item)
            yield item[1]

    while True:
        taken.clear()
        cells: list[str] | csv.Error = []
        swallowed = None
        try:
            cells = next(csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True))
            quotes.check(taken)
        except StopIteration:
            return
        except csv.Error as error:
            returned.extendleft(reversed(taken[1:]))
            swallowed = cells if isinstance(cells, list) else None
            cells = _literal_cells(taken[0][1], header) or error
        if len(header.names) == 1 and isinstance(cells, list) and len(cells) > 1:
            cells = ["".join(line for _, line in taken).rstrip("\n")]  # With one column, a comma is just text.
        yield taken[0][0], cells, swallowed


def _literal_cells(line: str, header: Header) -> list[str] | None:
    """The cells of a line whose quotes are part of the text, as in most TSV, where that reading is the clear one."""
    cells = line.rstrip("\n").split(header.delimiter) if len(header.names) > 1 else [line.rstrip("\n")]
    balanced = all(cell.count('"') % 2 == 0 for cell in cells)
    if len(cells) != len(header.names) or not (balanced or header.delimiter == "\t"):
        return None
    return [_unquoted(cell) for cell in cells]


def _unquoted(cell: str) -> str:
    stripped = cell.strip()
    is_quoted = len(stripped) > 1 and stripped[0] == stripped[-1] == '"' and '"' not in stripped[1:-1].replace('""', "")
    return stripped[1:-1].replace('""', '"') if is_quoted else cell
