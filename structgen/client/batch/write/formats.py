"""The output formats. Each turns records into text; fixture files in the tests pin both."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import Any

from structgen.client import exact_json
from structgen.client.batch.records import Record
from structgen.client.errors import InputError
from structgen.client.extract.result import least_confidence
from structgen.client.extract.schemas import Schema
from structgen.client.pointers import child, is_within

# Where a formula could begin: at the cell's start, or after a semicolon, tab or line break, where some locales cut it.
_FORMULA_START = re.compile(r"^(?=[\t\r]|[\s\0]*[-+=@－＋＝＠])|(?<=[;\t])(?=[-+=@])|(?<=[\r\n])(?==)")
_OWN_COLUMNS = ("id", "confidence", "review", "error")
_OPEN_KEYWORDS = ("allOf", "anyOf", "oneOf", "if", "patternProperties", "dependentSchemas", "dependencies")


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


class Table:
    """CSV or TSV: the id, a column for each property, their confidences, the review flag, the error and the verdict."""

    def __init__(self, schema: Schema, threshold: float | None, delimiter: str) -> None:
        self._properties = _closed_properties(schema)
        self.threshold = threshold
        self._delimiter = delimiter
        self._has_verdicts = False

    def start(self, *, has_verdicts: bool) -> str:
        """Begin a file, and give its header. Only a job with verdicts has a column for them, and that is the last."""
        self._has_verdicts = has_verdicts
        names = [f"value.{name}" if name.lower() in _OWN_COLUMNS else name for name in self._properties]
        review = [] if self.threshold is None else ["review"]
        titles = ["id", *(names or ["value"]), "confidence", *(f"{name}.confidence" for name in names)]
        reviewed = ["record.reviewed" if "reviewed" in map(str.lower, names) else "reviewed"] * has_verdicts
        # Without the mark, Excel misreads UTF-8.
        return "\ufeff" + table_line([*titles, *review, "error", *reviewed], self._delimiter)

    def line(self, record: Record) -> str:
        members = record.value if isinstance(record.value, dict) else {}
        values = [members.get(name) for name in self._properties] or [record.value]
        confidences = [confidence_at(record, pointer) for pointer in ("", *(child("", n) for n in self._properties))]
        review = [] if self.threshold is None else [record.needs_review(self.threshold)]
        reviewed = [record.reviewed] * self._has_verdicts
        return table_line([record.id, *values, *confidences, *review, record.error, *reviewed], self._delimiter)


Format = JsonLines | Table


def format_for(output: str, schema: Schema, threshold: float | None) -> Format:
    """The format that an output's name asks for. Records whose confidence is below `threshold` are flagged."""
    suffix = Path(output).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".xz", ".zip"):
        raise InputError(f"{output}: cannot write {suffix} files; name a .jsonl, .csv or .tsv file")
    if suffix in (".csv", ".tsv"):
        return Table(schema, threshold, "," if suffix == ".csv" else "\t")
    return JsonLines(threshold)


def _closed_properties(schema: Schema) -> list[str]:
    """The keys of a record, or none where it could have others, which columns would lose."""
    root = schema.resolve(schema.json)
    names = list(root.get("properties") or ())
    is_open = (
        root.get("type", "object") != "object"
        or any(keyword in root for keyword in (*_OPEN_KEYWORDS, "minProperties"))
        or root.get("additionalProperties", False) is not False
        or root.get("unevaluatedProperties", False) is not False
        or any(name not in names for name in root.get("required") or ())
    )
    return [] if is_open else names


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
