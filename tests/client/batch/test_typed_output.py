"""Parquet and XLSX hold each value in the schema's type, or as text where that would lose something."""

import io
from datetime import UTC, date, datetime, time
from decimal import Decimal

import openpyxl
import pyarrow.parquet
import pytest
from openpyxl.utils.escape import unescape
from pydantic import BaseModel

from structgen.client import exact_json
from structgen.client.batch.records import Record
from structgen.client.batch.write import workbook
from structgen.client.batch.write.formats import TypedTable
from structgen.client.extract.schemas import Schema

NUMBER, INTEGER, TEXT = {"type": "number"}, {"type": "integer"}, {"type": "string"}
DATE, MOMENT = {"type": "string", "format": "date"}, {"type": "string", "format": "date-time"}


def written(suffix, schema, values):
    file, records = io.BytesIO(), (Record(number, value) for number, value in enumerate(values, 1))
    TypedTable(Schema(schema), None, suffix).write(file, records, has_verdicts=False)
    return pyarrow.parquet.read_table(file) if suffix == ".parquet" else openpyxl.load_workbook(file)


def one_column(suffix, node, values):
    values = exact_json.loads(values) if isinstance(values, str) else values
    return written(suffix, {"properties": {"a": node}}, [{"a": value} for value in values])


@pytest.mark.parametrize(
    ("node", "values", "kind", "cells"),
    [
        (INTEGER, "[9007199254740993, null, 2.0]", "int64", [9007199254740993, None, 2]),
        (INTEGER, f"[1, {2**63}]", "decimal128(38, 0)", [1, 2**63]),
        (INTEGER, f"[1, {10**38}]", "string", ["1", str(10**38)]),
        ({"type": ["number", "null"]}, "[38.60, 2]", "double", [38.6, 2]),
        (NUMBER, "[0.5, 1234567890123456.78]", "decimal128(38, 2)", [Decimal("0.5"), Decimal("1234567890123456.78")]),
        (NUMBER, "[1.50, 1e999999999999999999999]", "string", ["1.50", "1e999999999999999999999"]),
        (NUMBER, "[]", "double", []),
        (TEXT, '["007", "\\ud800"]', "string", ["007", "\\ud800"]),
        ({"enum": [1, 2]}, "[1, 2]", "int64", [1, 2]),
        ({}, '[1, true, "a", {"b": 1.0}]', "string", ["1", "true", "a", '{"b": 1.0}']),
        (DATE, '["2024-02-29"]', "date32[day]", [date(2024, 2, 29)]),
        (DATE, '["2024-02-29", "2023-02-29"]', "string", ["2024-02-29", "2023-02-29"]),
        (MOMENT, '["2024-01-01T12:00:00+02:00"]', "timestamp[us, tz=UTC]", [datetime(2024, 1, 1, 10, tzinfo=UTC)]),
        (MOMENT, '["2024-01-01T12:00:00Z", "2024-01-01T12:00:00"]', "string", None),
        (MOMENT, '["2024-01-01T12:00:00.123456789Z"]', "string", None),
    ],
)
def test_a_parquet_columns_type(node, values, kind, cells):
    column = one_column(".parquet", node, values)["a"]
    assert (str(column.type), column.to_pylist()) == (kind, exact_json.loads(values) if cells is None else cells)


class Line(BaseModel):
    price: Decimal
    parts: list["Line"] = []


class Bill(BaseModel):
    at: time | None
    paid: bool
    lines: list[Line]


def test_a_class_gives_nested_columns_and_a_failed_record_nulls():
    bill = {"at": "14:30:00", "paid": True, "lines": [{"price": "1234.50", "parts": []}]}
    good, failed = written(".parquet", Bill, [bill, None]).select(["id", "at", "paid", "lines"]).to_pylist()
    assert good == {"id": 1, "at": time(14, 30), "paid": True, "lines": [{"price": Decimal("1234.5"), "parts": []}]}
    assert str(good["lines"][0]["price"]) == "1234.50"
    assert failed == {"id": 2, "at": None, "paid": None, "lines": None}


def test_text_stays_text_in_a_spreadsheet():
    texts = ["=1+1", "+1", "@A1", "#N/A", "007", "2024-01-01", " a\tb\n", "a\r\n\0\x1b\uffff", "_x0041_", "<r>&</r>"]
    _, *cells = one_column(".xlsx", TEXT, texts).active["B"]
    assert [(cell.data_type, unescape(cell.value)) for cell in cells] == [("s", text) for text in texts]


def test_a_spreadsheet_gets_the_numbers_and_dates_that_it_can_hold():
    _, price, *rest = one_column(".xlsx", NUMBER, "[1234.50, -7, 1234567890123456, 1e400]").active["B"]
    assert (price.value, price.number_format) == (1234.5, "0.00")
    assert [cell.value for cell in rest] == [-7, "1234567890123456", "1e400"]
    _, *days = one_column(".xlsx", DATE, ["2024-02-29", "1850-01-01"]).active["B"]
    assert [cell.value for cell in days] == [datetime(2024, 2, 29), "1850-01-01"]
    assert one_column(".xlsx", MOMENT, ["2024-01-01T12:00:00Z"]).active["B2"].value == "2024-01-01T12:00:00Z"


@pytest.mark.parametrize("text", ["ab " * 25_000, "a😀" * 12_000, "a\x01" * 5000], ids=["plain", "emoji", "control"])
def test_a_long_text_goes_on_in_further_columns(text):
    header, long, short = one_column(".xlsx", TEXT, [text, "short"]).active.values
    pieces = [cell for title, cell in zip(header, long, strict=True) if title == "a" or title.startswith("a (")]
    assert "".join(map(unescape, pieces)) == text and short[1] == "short"
    assert all(len(piece.encode("utf-16-le")) <= 2 * 32_767 for piece in pieces)


@pytest.mark.parametrize(("count", "ids"), [(0, [[]]), (2, [[1, 2]]), (5, [[1, 2], [3, 4], [5]])])
def test_rows_beyond_a_sheets_limit_go_on_in_another(monkeypatch, count, ids):
    monkeypatch.setattr(workbook, "_SHEET_ROWS", 3)
    sheets = one_column(".xlsx", TEXT, ["a"] * count).worksheets
    assert [[cell.value for cell in sheet["A"]] for sheet in sheets] == [["id", *some] for some in ids]
