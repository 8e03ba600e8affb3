"""Rows from XLSX workbooks and Parquet files."""

import gzip
import io
import json
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from structgen import InputError
from structgen.client.batch.read.definitions import load_examples
from structgen.client.batch.read.labels import load_labels
from structgen.client.batch.read.reading import Reader
from structgen.client.batch.read.rows import Columns

HEADER, BODY = ["id", "text"], [[1, "Café"], [2, "two\nlines"]]
ROWS = [(1, "Café"), (2, "two\nlines")]


def workbook(path, *sheets, edits=(), prepare=None):
    """`edits` change the first sheet's XML into what other programs write."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in zip("ABCD", sheets, strict=False):
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if prepare:
        prepare(book)
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name).decode().replace(" />", "/>").replace("<v></v>", "<v/>")
            for old, new in edits if name.endswith("sheet1.xml") else ():
                assert old in content
                content = content.replace(old, new)
            target.writestr(name, content)
    return path


def read(path, columns=None, notify=pytest.fail, **options):
    return list(Reader(columns or Columns(), notify, **options).rows(str(path)))


def pairs(rows):
    return [(row.id, row.problem or row.text) for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *BODY],
        [["Reviews of May"], [], ["Text"], HEADER, *BODY],
        [[None, *row] for row in ([" ID", "Text "], *BODY)],
        [HEADER, BODY[0], [], [None, "  "], HEADER, [*BODY[1], None, "a note"]],
    ],
)
def test_layouts_of_a_sheet(tmp_path, rows):
    assert pairs(read(workbook(tmp_path / "a.XLSX", rows, []))) == ROWS


def test_what_other_programs_write(tmp_path):
    edits = [("A1:B3", "A1:A1"), ("<v>1</v>", "<v>1.0</v>"), ("two\n", "two_x000D_\n")]
    assert pairs(read(workbook(tmp_path / "a.xlsx", [HEADER, *BODY], edits=edits))) == ROWS


def test_each_visible_sheet_with_the_columns_is_read(tmp_path):
    def hide(book):
        book["D"].sheet_state = "hidden"

    sheets = [[["Notes"]], [HEADER, BODY[0]], [HEADER[::-1], BODY[1][::-1]], [HEADER, [3, "old"]]]
    path, notices = workbook(tmp_path / "a.xlsx", *sheets, prepare=hide), []
    rows = read(path, notify=notices.append)
    assert pairs(rows) == ROWS and rows[1].place == "sheet 'C', row 2"
    assert "Read: 'B', 'C'" in notices[0] and "'A': no column 'text'" in notices[0] and "hidden" in notices[0]
    with pytest.raises(InputError, match="sheet 'B': no column 'body', only 'id', 'text'"):
        read(path, Columns("body"))


def test_a_formula_gives_its_saved_result_or_says_that_there_is_none(tmp_path):
    rows = [HEADER, [1, "=C1"], [2, "plain"], ["=C2", "=C3"], [4, "#N/A"], [None, "=C4"]]
    edits = [
        ('"B2"><f>C1</f><v/>', '"B2" t="str"><f>C1</f><v>saved</v>'),
        ('"B6"><f>C4</f>', '"B6" t="str"><f>C4</f>'),  # A formula that was filled down, and gave "".
    ]
    saved, plain, unsaved, error = read(workbook(tmp_path / "a.xlsx", rows, edits=edits))
    assert (saved.text, plain.text) == ("saved", "plain")
    assert unsaved.place == "row 4" and "result was not saved" in unsaved.problem
    assert error.id == 4 and "#N/A" in error.problem
    path = workbook(tmp_path / "b.xlsx", [["text", "note"], ["a", "#N/A"], ["b", "=A1"]])
    carried, lacking = read(path, Columns(keep=("note",)))
    assert (carried.text, carried.kept) == ("a", '{"note": "#N/A"}') and "'note' holds a formula" in lacking.problem


def test_cells_are_read_as_they_show(tmp_path):
    def pad(book):
        book["A"]["A2"].number_format = "00000"

    cells = [date(2024, 3, 1), datetime(2024, 3, 1), time(14, 30), timedelta(hours=30), 1.5, True]
    path = workbook(tmp_path / "a.xlsx", [[*HEADER, *"abcdef"], [42, 12.5, *cells]], prepare=pad)
    (row,) = read(path, Columns(keep=tuple("ABCDEF")))
    assert (row.id, row.text) == ("00042", "12.5")
    assert [*json.loads(row.kept).values()] == ["2024-03-01", "2024-03-01T00:00:00", "14:30:00", "P1DT6H", 1.5, True]


def test_parquet_cells(tmp_path):
    table = {
        "ID": [2**60 + 1, 2, 3],
        "text": pyarrow.array(["a", None, "c"]).dictionary_encode(),
        "sum": [Decimal("12345678901234567890.10"), None, None],
        "more": [{"day": date(2024, 3, 1), "rates": [0.5, float("nan")]}, None, None],
    }
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet", row_group_size=2)
    first, empty, last = read(tmp_path / "a.parquet", Columns(keep=("SUM", "more")))
    assert pairs([first, last]) == [(2**60 + 1, "a"), (3, "c")]
    assert first.kept == '{"sum": 12345678901234567890.10, "more": {"day": "2024-03-01", "rates": [0.5, null]}}'
    assert empty.place == "row 2" and "empty" in empty.problem


def test_a_table_on_standard_input(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table(list(zip(*BODY, strict=True)), names=HEADER), tmp_path / "a")
    workbook(tmp_path / "b", [HEADER, *BODY])
    for name, kind in (("a", None), ("b", "xlsx")):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress((tmp_path / name).read_bytes()))))
        assert pairs(read("-", format=kind)) == ROWS


def test_examples_and_labels_come_in_these_formats(tmp_path):
    table = pyarrow.table({"id": [7], "text": ["a"], "value": [{"n": 1}]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    workbook(tmp_path / "a.xlsx", [["id", "text", "Expected"], [7, "a", '{"n": 1}']])
    for name in (str(tmp_path / "a.parquet"), str(tmp_path / "a.xlsx")):
        assert load_examples(name, Columns(), pytest.fail) == [("a", {"n": 1})]
        assert load_labels(name, None, pytest.fail)["7"].expected == '{"n": 1}'
