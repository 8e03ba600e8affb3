"""The output formats, and the columns that the tables among them share."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from structgen.client import exact_json
from structgen.client.batch.read.rows import same_name
from structgen.client.batch.records import Record
from structgen.client.batch.write.columns import ColumnType, closed_properties, column_type
from structgen.client.batch.write.parquet import write_parquet
from structgen.client.batch.write.workbook import write_workbook
from structgen.client.errors import InputError
from structgen.client.extract.result import least_confidence
from structgen.client.extract.schemas import Schema
from structgen.client.extras import needing
from structgen.client.pointers import child, is_within

# Where a formula could begin: at the cell's start, or after a semicolon, tab or line break, where some locales cut it.
_FORMULA_START = re.compile(r"^(?=[\t\r]|[\s\0]*[-+=@－＋＝＠])|(?<=[;\t])(?=[-+=@])|(?<=[\r\n])(?==)")
_OWN_COLUMNS = ("id", "confidence", "review", "error")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_TYPED = {".parquet": ("pyarrow.parquet", write_parquet), ".xlsx": ("openpyxl", write_workbook)}


class JsonLines:
    """{"id", "value", "fields", "error"} a line. The other members are there only where they apply."""

    def __init__(self, threshold: float | None) -> None:
        self.threshold = threshold
        self.kept: Sequence[str] = ()  # The names of the input's columns that are carried over.

    def start(self, *, has_verdicts: bool) -> str:
        return ""

    def line(self, record: Record) -> str:
        members = {"id": record.id, "value": record.value, "fields": record.fields, "error": record.error}
        if self.kept:
            members["kept"] = dict(zip(self.kept, _kept_cells(record, self.kept), strict=True))
        if record.cut_text:
            members["cut_text"] = record.cut_text
        if record.steered:
            members["steered"] = True
        if self.threshold is not None:
            members["review"] = record.needs_review(self.threshold)
        if record.reviewed:
            members["reviewed"] = record.reviewed
        return json_line(members)


class _Columns:
    """The id, the kept columns, each property, their confidences, the review flag, the error and the verdict."""

    def __init__(self, schema: Schema, threshold: float | None) -> None:
        self.threshold = threshold
        self.kept: Sequence[str] = ()
        self._schema = Schema(schema.marked())
        self._properties = closed_properties(self._schema.resolve(self._schema.json))
        self._has_verdicts = False  # Only a job with verdicts has a column for them.

    def refuse_clashes(self, keep: Sequence[str]) -> None:
        for title, _ in self._columns():
            if name := next((name for name in keep if same_name(name, title)), None):
                raise InputError(
                    f"--keep {name}: the output has its own column {title!r}. Leave it out, rename it in the input, "
                    'or write JSON Lines, where kept columns stand apart under "kept"'
                )

    def _columns(self) -> list[tuple[str, ColumnType]]:
        names = [f"value.{name}" if name.lower() in _OWN_COLUMNS else name for name in self._properties]
        nodes = list(self._properties.values()) or [self._schema.json]
        reviewed = "record.reviewed" if "reviewed" in map(str.lower, (*names, *self.kept)) else "reviewed"
        return [
            *((title, ColumnType()) for title in ("id", *self.kept)),
            *((name, column_type(self._schema, node)) for name, node in zip(names or ["value"], nodes, strict=True)),
            *((title, ColumnType("number")) for title in ("confidence", *(f"{name}.confidence" for name in names))),
            *[("review", ColumnType("boolean"))] * (self.threshold is not None),
            ("error", ColumnType("text")),
            *[(reviewed, ColumnType("text"))] * self._has_verdicts,
        ]

    def _cells(self, record: Record) -> list[Any]:
        members = record.value if isinstance(record.value, dict) else {}
        values = [members.get(name) for name in self._properties] or [record.value]
        confidences = [confidence_at(record, pointer) for pointer in ("", *(child("", n) for n in self._properties))]
        confidences[0] = 0.0 if record.steered else confidences[0]
        review = [] if self.threshold is None else [record.needs_review(self.threshold)]
        reviewed = [record.reviewed] * self._has_verdicts
        return [record.id, *_kept_cells(record, self.kept), *values, *confidences, *review, record.error, *reviewed]


class Table(_Columns):
    """CSV or TSV."""

    def __init__(self, schema: Schema, threshold: float | None, delimiter: str) -> None:
        super().__init__(schema, threshold)
        self._delimiter = delimiter

    def start(self, *, has_verdicts: bool) -> str:
        """Begin a file, and give its header."""
        self._has_verdicts = has_verdicts
        # Without the mark, Excel misreads UTF-8.
        return "\ufeff" + table_line([title for title, _ in self._columns()], self._delimiter)

    def line(self, record: Record) -> str:
        cells = self._cells(record)
        for index in range(1, 1 + len(self.kept)):  # An input's -5 is text if it came from a CSV, yet is no formula.
            if isinstance(cells[index], str) and re.fullmatch(r"-[0-9]+(\.[0-9]+)?", cells[index]):
                cells[index] = exact_json.SpeltNumber(cells[index])
        return table_line(cells, self._delimiter)


class TypedTable(_Columns):
    """Parquet or XLSX. Neither can be added to, so it is only ever written whole."""

    def __init__(self, schema: Schema, threshold: float | None, suffix: str) -> None:
        super().__init__(schema, threshold)
        library, self._write = _TYPED[suffix]
        with needing(f"writing {suffix} files"):  # Now, and not when the work is done.
            import_module(library)

    def write(self, file: BinaryIO, records: Iterable[Record], *, has_verdicts: bool) -> None:
        self._has_verdicts = has_verdicts
        titles, types = zip(*self._columns(), strict=True)
        self._write(file, titles, types, map(self._cells, records))


Format = JsonLines | Table | TypedTable


def format_for(output: str, schema: Schema, threshold: float | None, keep: Sequence[str] = ()) -> Format:
    """The format that an output's name asks for. Records whose confidence is below `threshold` are flagged.

    Raises if it could not carry the input's columns in `keep`.
    """
    suffix = Path(output).suffix.lower()
    if suffix in (".xls", ".ods", ".gz", ".xz", ".zip"):
        raise InputError(f"{output}: cannot write {suffix} files; name a .jsonl, .csv, .tsv, .xlsx or .parquet file")
    if suffix not in (*_TYPED, *_DELIMITERS):
        return JsonLines(threshold)
    table = TypedTable(schema, threshold, suffix) if suffix in _TYPED else Table(schema, threshold, _DELIMITERS[suffix])
    table.refuse_clashes(keep)
    return table


def _kept_cells(record: Record, names: Sequence[str]) -> list[Any]:
    """They go by position, since two sheets may spell a name differently. A row that could not be read has none."""
    return [*record.kept.values(), *[None] * len(names)][: len(names)]


def json_line(members: dict[str, Any]) -> str:
    # Many readers also end a line at these.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", exact_json.dumps(members)) + "\n"


def table_line(values: list[Any], delimiter: str) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerow(map(_cell, values))
    return buffer.getvalue()


def confidence_at(record: Record, pointer: str) -> float | None:
    """The confidence of the least certain value at or below a pointer."""
    reports = [report for report in record.fields if is_within(report["pointer"], pointer)]
    return round(least_confidence(reports), 4) if reports else None


def _cell(value: Any) -> str:
    """A cell's text. An apostrophe goes before whatever a spreadsheet would run; a number is left a number."""
    if value is None:
        return ""
    if isinstance(value, int | float):
        return exact_json.dumps(value)
    return _FORMULA_START.sub("'", value if isinstance(value, str) else exact_json.dumps(value))
