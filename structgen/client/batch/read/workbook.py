"""Reading the rows of an XLSX workbook as people save it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime, time
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from structgen.client import exact_json
from structgen.client.batch.read.cells import plain_cell
from structgen.client.batch.read.rows import Columns, Row
from structgen.client.batch.read.tables import HEADER_WITHIN_LINES, Header, choose_header, widest
from structgen.client.errors import InputError
from structgen.client.extras import needing

_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_")  # How the format spells a control character, and its own underscore.


class _CellError(str):
    """What a spreadsheet shows for a formula that failed, such as #N/A."""


_UNSAVED = _CellError("a formula whose result was not saved; open the file in a spreadsheet program and save it again")

Lines = Iterator[tuple[int, list[Any]]]


def read_workbook(path: Path, wanted: Columns, notify: Callable[[str], None]) -> Iterator[Row]:
    """The rows of each visible sheet that has the columns. `notify` gets words that follow the file's name."""
    with needing("reading XLSX"):
        import openpyxl

    with ExitStack() as stack:

        @cache
        def book(*, results: bool) -> Any:
            file = stack.enter_context(path.open("rb"))  # Given a name, openpyxl would insist on its suffix.
            with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
                opened = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
            return stack.enter_context(closing(opened))

        try:
            yield from _rows(book, wanted, notify)
        except InputError:
            raise
        except Exception as error:  # What a damaged file raises comes from zipfile, zlib, an XML parser or openpyxl.
            raise InputError(
                f"it cannot be read as XLSX ({error}). It may be damaged, have a password, or be in another format "
                "(see --format)"
            ) from None


def _rows(book: Callable[..., Any], wanted: Columns, notify: Callable[[str], None]) -> Iterator[Row]:
    sheets = book(results=False).worksheets
    read: list[str] = []
    passed: dict[str, str] = {}
    for sheet in sheets:
        if sheet.sheet_state != "visible":
            passed[sheet.title] = "it is hidden"
            continue
        lines = _lines(book, sheet.title)
        top = list(islice(lines, HEADER_WITHIN_LINES))
        headers = [Header(number, _names(cells)) for number, cells in top]
        if (header := choose_header(headers, wanted.text) or widest(headers)) is None:
            continue
        try:
            columns = wanted.locate(header.names)
        except InputError as error:
            passed[sheet.title] = str(error)
            continue
        read.append(sheet.title)
        prefix = f"sheet {sheet.title!r}, " * (len(sheets) > 1)
        for number, cells in chain(top, lines):
            if number > header.line_number and _names(cells) != header.names:
                yield _row(f"{prefix}row {number}", dict(zip(header.names, cells, strict=False)), columns)
    if passed and not read:
        raise InputError("\n  ".join(f"sheet {title!r}: {cause}" for title, cause in passed.items()))
    if passed or len(read) > 1:
        causes = (f"\n  Not read: {title!r}: {cause.partition('; ')[0]}." for title, cause in passed.items())
        notify(f"has several sheets. Read: {', '.join(map(repr, read))}.{''.join(causes)}")


def _row(place: str, record: dict[str, Any], columns: Columns) -> Row:
    """As in a CSV of the sheet, a number may be the text. A cell with no value spoils a row only if it is needed."""
    text = record.get(columns.text)
    if isinstance(text, int | float) and columns.text != columns.id:
        record[columns.text] = exact_json.dumps(text)
    row = columns.row(place, {name: None if cell is _UNSAVED else cell for name, cell in record.items()})
    for name in columns.names():
        is_only_kept = name not in (columns.text, columns.id, columns.expected)
        if (cell := record.get(name)) is _UNSAVED or (isinstance(cell, _CellError) and not is_only_kept):
            return replace(row, text="", problem=f"{name!r} holds {cell}")
    return row


def _names(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]


def _lines(book: Callable[..., Any], title: str) -> Lines:
    """The rows that are not blank. openpyxl gives either formulas or their results, so formulas take a second pass."""
    results = None
    for number, cells in _numbered(book(results=False)[title]):
        if any(cell.data_type == "f" for cell in cells):
            results = results or _numbered(book(results=True)[title])
            saved = next(found for at, found in results if at == number)
            values = [_value(result, cell.data_type == "f") for cell, result in zip(cells, saved, strict=True)]
        else:
            values = [_value(cell, is_formula=False) for cell in cells]
        while values and not str("" if values[-1] is None else values[-1]).strip():
            values.pop()
        if values:
            yield number, values


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some writers state a wrong size, and rows beyond it would be lost.
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with warnings.catch_warnings(action="ignore"):  # The filter is global, so it must not be held over a yield.
            some = list(islice(rows, 64))
        if not some:
            return
        yield from some


def _value(cell: Any, is_formula: bool) -> Any:
    value = cell.value
    if value is None:
        return _UNSAVED if is_formula and cell.data_type == "n" else None
    if cell.data_type == "e":
        return _CellError(value)
    if isinstance(value, str):
        return re.sub("\r\n?", "\n", _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value))
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date().isoformat()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # An id or postcode that is shown with its zeros.
    return plain_cell(value)
