"""The output formats, and the columns that the tables among them share."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from structgen.client import exact_json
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
_TYPED = {".parquet": ("pyarrow.parquet", write_parquet), ".xlsx": ("openpyxl", write_workbook)}


class JsonLines:
    """{"id", "value", "fields", "error"} a line; "review" where there is a threshold, "reviewed" after a verdict."""

    def __init__(self, threshold: float | None) -> None:
        self.threshold = threshold

    def start(self, *, has_verdicts: bool) -> str:
        return ""

    def line(self, record: Record) -> str:
        members = {"id": record.id, "value": record.value, "fields": record.fields, "error": record.error}
        if self.threshold is not None:
            members["review"] = record.needs_review(self.threshold)
        if record.reviewed:
            members["reviewed"] = record.reviewed
        return json_line(members)


class _Columns:
    """The id, a column for each property, their confidences, the review flag, the error and the verdict."""

    def __init__(self, schema: Schema, threshold: float | None) -> None:
        self.threshold = threshold
        self._schema = Schema(schema.marked())
        self._properties = closed_properties(self._schema.resolve(self._schema.json))
        self._has_verdicts = False  # Only a job with verdicts has a column for them.

    def _columns(self) -> list[tuple[str, ColumnType]]:
        names = [f"value.{name}" if name.lower() in _OWN_COLUMNS else name for name in self._properties]
        nodes = list(self._properties.values()) or [self._schema.json]
        reviewed = "record.reviewed" if "reviewed" in map(str.lower, names) else "reviewed"
        return [
            ("id", ColumnType()),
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
        review = [] if self.threshold is None else [record.needs_review(self.threshold)]
        reviewed = [record.reviewed] * self._has_verdicts
        return [record.id, *values, *confidences, *review, record.error, *reviewed]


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
        return table_line(self._cells(record), self._delimiter)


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


Format = JsonLines | Table


def format_for(output: str, schema: Schema, threshold: float | None) -> Format:
    """The format that an output's name asks for. Records whose confidence is below `threshold` are flagged."""
    suffix = Path(output).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".xz", ".zip"):
        raise InputError(f"{output}: cannot write {suffix} files; name a .jsonl, .csv or .tsv file")
    if suffix in (".csv", ".tsv"):
        return Table(schema, threshold, "," if suffix == ".csv" else "\t")
    return JsonLines(threshold)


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
