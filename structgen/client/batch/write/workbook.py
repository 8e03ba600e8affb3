"""Writing a typed table as an XLSX workbook, within what a spreadsheet can hold."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain, islice
from typing import Any, BinaryIO

from structgen.client.batch.write.columns import ColumnType, settled, text_of
from structgen.client.errors import InputError

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_DIGITS = 15  # A spreadsheet rounds a number to these.
_FIRST_DAY = "1900-03-01"  # Spreadsheets disagree on the days before it.
# XML cannot hold these, or would not give them back. The format spells them _x0001_, so that spelling is escaped too.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SAFE_LENGTH = _CELL_CHARACTERS // len("_x0001_")


def write_workbook(
    file: BinaryIO, titles: Sequence[str], types: Sequence[ColumnType], rows: Iterable[list[Any]]
) -> None:
    """A text that overfills its cell goes on in columns at the far right, and rows that overfill a sheet in another."""
    import openpyxl

    widths = [1] * len(titles)
    left = settled(_measured(rows, widths), types)
    first = next(left, None)
    more = [f"{title} ({part})" for title, width in zip(titles, widths, strict=True) for part in range(2, width + 1)]
    if len(titles) + len(more) > _SHEET_COLUMNS:
        raise InputError(f"a sheet holds {_SHEET_COLUMNS} columns, and these records need more; write another format")
    book = openpyxl.Workbook(write_only=True)
    while first or not book.worksheets:
        sheet = _new_sheet(book, [*titles, *more])
        for row in islice(chain([first], left), _SHEET_ROWS - 1) if first else ():
            cells = [_cells(sheet, value, column) for value, column in zip(row, types, strict=True)]
            rest = [[*own[1:], *[None] * (width - len(own))] for own, width in zip(cells, widths, strict=True)]
            sheet.append([*(own[0] for own in cells), *chain.from_iterable(rest)])
        first = next(left, None)
    book.save(file)


def _measured(rows: Iterable[list[Any]], widths: list[int]) -> Iterator[list[Any]]:
    """Passes the rows on, and raises each column's width to the cells that its longest value takes."""
    for row in rows:
        for index, value in enumerate(row):
            if value is not None and len(text_of(value)) > _SAFE_LENGTH:
                widths[index] = max(widths[index], len(_pieces(value)))
        yield row


def _new_sheet(book: Any, titles: Sequence[str]) -> Any:
    from openpyxl.utils import get_column_letter

    sheet = book.create_sheet(f"records ({len(book.worksheets) + 1})" if book.worksheets else "records")
    sheet.freeze_panes = "A2"
    for index in range(len(titles)):  # A date that is too wide for its column shows as ####.
        sheet.column_dimensions[get_column_letter(index + 1)].width = 20
    sheet.append([_text_cell(sheet, _pieces(title)[0]) for title in titles])
    return sheet


def _pieces(value: Any) -> list[str]:
    """A value's text, escaped and cut to fit cells. A spreadsheet counts an emoji as two characters."""
    text, pieces = text_of(value), []
    while True:
        length = _CELL_CHARACTERS
        while (excess := len((piece := _escaped(text[:length])).encode("utf-16-le")) // 2 - _CELL_CHARACTERS) > 0:
            length = max(length - excess, _SAFE_LENGTH)
        pieces.append(piece)
        if not (text := text[length:]):
            return pieces


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _cells(sheet: Any, value: Any, column: ColumnType) -> list[Any]:
    """A number or date is one if the spreadsheet would keep all of it, and is otherwise text."""
    if value is None or isinstance(value, bool):
        return [value]
    if column.kind in ("date", "time", "date-time") and _fits(moment := column.typed(value)):
        return [moment]
    if isinstance(value, int | float) or column.kind == "decimal":
        number = _number_cell(sheet, text_of(value))
        if number is not None:
            return [number]
    return [_text_cell(sheet, piece) for piece in _pieces(value)]


def _fits(moment: date | time) -> bool:
    if isinstance(moment, datetime | time) and (moment.tzinfo or moment.microsecond):
        return False
    return isinstance(moment, time) or moment.isoformat() >= _FIRST_DAY


def _number_cell(sheet: Any, spelling: str) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if not re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d\d?)?", spelling):
        return None
    _, digits, exponent = Decimal(spelling).as_tuple()
    if len(digits) > _DIGITS or int(exponent) < -30:
        return None
    cell = WriteOnlyCell(sheet, float(spelling))
    if "e" not in spelling.lower():  # Shown as it was written: 1234.50, and not 1234.5 or 1.23E+11.
        cell.number_format = "0." + "0" * -int(exponent) if exponent else "0"
    return cell


def _text_cell(sheet: Any, text: str) -> Any:
    from openpyxl.cell import WriteOnlyCell

    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl would take "=1+1" for a formula, and "#N/A" for an error.
    if text.lstrip().startswith(("=", "+", "-", "@")):
        cell.quotePrefix = True  # So that it stays text when someone edits the cell.
    return cell
