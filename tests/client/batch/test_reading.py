"""Files as people really save them give the clean file's rows, or a message."""

import gzip
import io
import json
import lzma

import pytest

from structgen import InputError
from structgen.client.batch.read.reading import Reader
from structgen.client.batch.read.rows import Columns

ROWS = [("1", "Café Rouge, “by” the river; £5"), ("2", 'Two\n"lines"'), ("3", "plain")]
CSV = 'id,text\n1,"Café Rouge, “by” the river; £5"\n2,"Two\n""lines"""\n3,plain\n'
JSONL = "".join(json.dumps({"id": row_id, "text": text}, ensure_ascii=False) + "\n" for row_id, text in ROWS)


def delimited(delimiter):
    return CSV.replace("id,", f"id{delimiter}").replace(',"', f'{delimiter}"').replace(",p", f"{delimiter}p")


@pytest.fixture
def read(tmp_path):
    def rows(name, content, columns=None, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(Reader(columns or Columns(), rows.notices.append, **options).rows(str(tmp_path / name)))

    rows.notices = []
    return rows


def pairs(rows):
    return [(row.id, row.problem or row.text) for row in rows]


@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.txt", delimited("\t"))])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, name, content, encoding, line_end):
    assert pairs(read(name, content.replace("\n", line_end).encode(encoding))) == ROWS
    assert bool(read.notices) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "content",
    [
        *(delimited(delimiter) for delimiter in (";", "\t", "|", ", ")),
        "sep=;\n" + delimited(";"),
        "Reviews, as exported in May\n,\n\n" + CSV,
        "Text\n" + CSV,
        CSV.replace("id,text", " ID ,Text "),
        CSV.replace("\n3", "\n\n   \n,\n3") + ",\n\n",
        CSV.replace("text\n", "text,\n").replace("plain", "plain,,"),
        CSV.replace("\n3", "\n\ufeffid,text\n3"),
        f"```csv\n{CSV}```\n",
        CSV.rstrip(),
    ],
)
def test_table_layouts(read, content):
    assert pairs(read("A.CSV", content)) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        JSONL.replace('"text"', '"Text"', 1),
        f"```json\n{JSONL}\n  \n```",
        json.dumps([json.loads(line) for line in JSONL.splitlines()]),
        json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2),
    ],
)
def test_json_layouts(read, content):
    assert pairs(read("a.jsonl", content)) == ROWS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 9, "text": "cut', "not JSON"),
        (b"{", "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"id": 9}', "'text' is missing"),
        (b'{"id": 9, "text": 5}', "'text' is 5"),
        (b'{"text": "a"}', "'id' is missing"),
        (b'{"id": 9, "text": "\\ud800"}', "not valid text"),
        (b'{"id": 9, "text": "\xff"}', "not valid text"),
    ],
    ids=range(9),
)
def test_a_bad_json_line_costs_one_row(read, line, cause):
    bad, *rest = read("a.jsonl", b"\n" + line + b"\n" + JSONL.encode(), encoding="utf-8")
    assert bad.place == "line 2" and cause in bad.problem
    assert pairs(rest) == ROWS


@pytest.mark.parametrize(
    ("line", "cause"), [('9,"never closed', "quote"), ("9,one,two", "3 cells"), ("9,", "empty"), ("9", "missing")]
)
@pytest.mark.parametrize(("before", "number"), [("1,", 2), ("3,", 5)])
def test_a_bad_table_line_costs_one_row(read, line, cause, before, number):
    rows = read("a.csv", CSV.replace(f"\n{before}", f"\n{line}\n{before}"))
    (bad,) = [row for row in rows if row.problem]
    assert bad.place == f"line {number}" and cause in bad.problem
    assert pairs(row for row in rows if row is not bad) == ROWS


def test_quotes_that_are_part_of_the_text(read):
    texts = ['"Great" food', 'A 12" pizza', '"Never closed', "last"]
    assert [row.text for row in read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))] == texts


@pytest.mark.parametrize("ids", [["1", "2", "3", "4"], ["A-098", "A-099", "A-100", "A-101"]])
@pytest.mark.parametrize("layout", ["{id}\t{text}\n", "{text}\t{id}\n"])
def test_two_stray_quotes_swallow_no_rows(read, ids, layout):
    rows = list(zip(ids, ['"Best ever, he said', "plain", 'It is 27"', "last"], strict=True))
    content = "".join(layout.format(id=row_id, text=text) for row_id, text in [("id", "text"), *rows])
    assert pairs(read("a.tsv", content)) == rows
    assert "line 2" in read.notices[0]


def test_two_stray_quotes_in_a_csv_cost_one_row(read):
    bad, *rest = read("a.csv", 'id,text\n1,"Best ever\n2,plain\n3,It is 27"\n')
    assert bad.place == "line 2" and "quote" in bad.problem
    assert pairs(rest) == [("2", "plain"), ("3", 'It is 27"')]


@pytest.mark.parametrize(
    ("delimiter", "text", "is_told"),
    [
        ("\t", "Best\n70\tplain\n31\tIt is 27", True),
        ("\t", "Best\nf3a9\tIt is 27", True),
        (",", "Best\n70,It is 27", True),
        (",", "Dear Kim,\nthanks, and all the best", False),
        ("\t", "Bill\n2\tapples\nThank you", False),
    ],
)
def test_a_quoted_cell_stays_whole_and_a_doubt_names_its_line(read, delimiter, text, is_told):
    assert pairs(read("a.csv", f'id{delimiter}text\n1{delimiter}"{text}"\n')) == [("1", text)]
    assert ["line 2" in notice for notice in read.notices] == [True] * is_told


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), (".XZ", lzma.compress), ("", gzip.compress)])
@pytest.mark.parametrize(("name", "content"), [("a.csv", delimited(";")), ("a.jsonl", JSONL), ("a", JSONL)])
def test_compressed_files(read, suffix, pack, name, content):
    assert pairs(read(name + suffix, pack(content.encode("utf-16")))) == ROWS


def test_a_delimiter_that_is_given(read):
    assert pairs(read("a.txt", delimited("^"), delimiter="^")) == ROWS
    assert pairs(read("a.csv", "id;text;a,b,c,d\n1;one, two\n", delimiter=";")) == [("1", "one, two")]
    with pytest.raises(InputError, match="--delimiter does not apply"):
        read("a.jsonl", JSONL, delimiter=";")


def test_a_central_european_table(read):
    text = "Wczoraj złożyłam zamówienie na żółtą łódź i proszę o odpowiedź."
    assert pairs(read("a.csv", f"id,text\n1,{text}\n".encode("cp1250"))) == [("1", text)]
    assert "cp1250" in read.notices[0] and "--encoding" in read.notices[0]


def test_kept_cells_go_by_the_files_names_and_stay_with_a_bad_row(read):
    rows = read("a.jsonl", '{"text": "a", "Sum": 1.50}\n{"sum": "x"}\n{"text": "c"}', Columns(keep=("Sum",)))
    assert [row.kept for row in rows] == ['{"Sum": 1.50}', '{"Sum": "x"}', '{"Sum": null}']
    with pytest.raises(InputError, match=r"no column 'town', only 'id', 'text'; .* --keep"):
        read("a.csv", CSV, Columns(keep=("town",)))


def test_one_column_keeps_its_commas_and_a_cell_may_be_long(read):
    texts = ["one, two; three", "x" * 200_000]
    assert [row.text for row in read("a.csv", "\n".join(["text", *texts]))] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\nid;review\n1;a\n", "no column 'text', only 'id', 'review'; .* --text-column"),
        ("a.jsonl", '{"body": "a"}', "no column 'text', only 'body'"),
        ("a.csv", "text,text\na,b\n", "2 columns are called 'text'"),
        ("a.csv", b"PK\x03\x04", "not text but application/zip"),
        ("a.xlsx", b"PK\x03\x04", "cannot be read as XLSX"),
        ("a.xlsx", CSV, "see --format"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as XLSX or CSV"),
        ("a.parquet", b"PAR1\x15", "cannot be read as Parquet"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "damaged or cut off"),
        ("a.csv.xz", lzma.compress(CSV.encode())[:-30], "damaged or cut off"),
        ("a.json", '[\n{"text": "a"},\n]', "line [23]"),
    ],
    ids=range(11),
)
def test_what_is_ambiguous_gets_a_message(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(name, content)


def test_named_columns_and_encoding(read):
    content = "Key;Body;Gold\nk;Привет;[1]\n".encode("cp1251")
    (row,) = read("a.csv", content, Columns("body", "key", "gold"), encoding="cp1251")
    assert (row.id, row.text, row.expected) == ("k", "Привет", "[1]")


@pytest.mark.parametrize(
    ("content", "kind", "texts"),
    [
        (JSONL, None, [text for _, text in ROWS]),
        (CSV, None, [text for _, text in ROWS]),
        ("one line", None, ["one line"]),
        ("a\n\nb\n", "lines", ["a", "b"]),
        ("a\n\nb\n", "text", ["a\n\nb\n"]),
    ],
)
def test_standard_input(monkeypatch, content, kind, texts):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode("utf-16"))))
    assert [row.text for row in Reader(Columns(), print, kind).rows("-")] == texts


def test_a_folder(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {"a.txt": "é".encode("utf-16"), "b.pdf": b"%PDF-1", "c.PNG": b"x", "sub/d.md": b"d", ".DS_Store": b"x"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    text, pdf, image, nested = Reader(Columns(), print).rows(str(tmp_path))
    assert pairs([text, nested]) == [("a.txt", "é"), ("sub/d.md", "d")]
    assert pdf.file == str(tmp_path / "b.pdf")
    assert image.image == str(tmp_path / "c.PNG")


def test_tables_in_a_folder_get_one_notice(tmp_path):
    for name, content in {"a.csv": CSV, "b.JSONL": JSONL, "c.json": "{}", "d.txt": "d"}.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    notices = []
    assert len(list(Reader(Columns(), notices.append).rows(str(tmp_path)))) == 4
    (notice,) = notices
    assert "a.csv" in notice and "2 tables" in notice and "give the file itself" in notice
