"""`structgen extract` from tables and to them: kept columns, resuming, review, and files once read differently."""

import csv
import json
import os
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pyarrow.parquet
import pytest

from structgen.client.batch.read import reading
from tests.client.fake_server import reply
from tests.client.reviewing import sitting

POLISH = "Wczoraj złożyłam zamówienie na żółtą łódź i proszę o odpowiedź."


def table_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return [{title: cell or None for title, cell in row.items()} for row in csv.DictReader(file)]
        return [{**line, **line.get("kept", {}), **(line["value"] or {"echo": None})} for line in map(json.loads, file)]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx", ".parquet"])
def test_a_job_goes_on_with_other_kept_columns_and_is_reviewed(command, server, suffix):
    def cells(*titles):
        return [[row[title] for title in titles] for row in table_of(command.output)]

    command.output = command.folder / f"out{suffix}"
    (command.folder / "in.txt").write_text("id^Town^text^Sum\na^Oslo^one^-05\nb^Rome^^2\nc^Bern^three^3\n")
    source = {"source": "in.txt"}
    assert command.run("--delimiter", "^", "--keep", "TOWN", "--limit", 1, **source) == 0
    assert cells("id", "Town", "echo") == [["a", "Oslo", "one"]]
    assert command.run("--delimiter", "^", "--keep", "sum", "Text", **source) == 1
    assert cells("Sum", "echo") == [["-05", "one"], ["2", None], ["3", "three"]]
    assert server.documents == ["one", "three"] and "Town" not in table_of(command.output)[0]
    with sitting(command) as desk:
        assert not desk.judge(0, {"echo": "mended"})
    assert cells("id", "Sum", "echo") == [["a", "-05", "mended"], ["b", "2", None], ["c", "3", "three"]]
    assert table_of(command.output)[0]["reviewed"] == "corrected"


def test_kept_cells_keep_their_types(command):
    command.output = command.folder / "out.parquet"
    command.write_input([{"text": "a", "n": 2**60 + 1, "p": 1, "ok": True}, {"text": "b", "p": 0.5}])
    assert command.run("--keep", "n", "p", "--keep", "ok") == 0
    rows = pyarrow.parquet.read_table(command.output, columns=["id", "n", "p", "ok"]).to_pylist()
    assert repr([list(row.values()) for row in rows]) == repr([[1, 2**60 + 1, 1.0, True], [2, None, 0.5, None]])


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_a_typed_table_can_go_down_a_pipe(command, suffix):
    command.output = command.folder / f"pipe{suffix}"
    os.mkfifo(command.output)
    command.write_input("ab")
    with ThreadPoolExecutor() as pool:
        content = pool.submit(command.output.read_bytes)
        assert command.run() == 0
    (copy := command.folder / f"copy{suffix}").write_bytes(content.result())
    assert [row["echo"] for row in table_of(copy)] == ["a", "b"]


@pytest.mark.parametrize(("name", "is_told"), [("out.csv", True), ("out.parquet", True), ("out.jsonl", False)])
def test_ids_that_a_table_cannot_tell_apart(command, capsys, name, is_told):
    command.write_input([{"id": 1, "text": "a"}, {"id": "2", "text": "b"}, {"id": "1", "text": "c"}])
    assert command.run("-o", command.folder / name) == 0
    assert ('The ids 1 and "1"' in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(
    ("name", "content", "source"),
    [
        ("a.csv", f"id,text\nżółw,{POLISH}\n", "a.csv"),
        ("a.csv", f"text\n{POLISH}\n", "a.csv"),
        ("in/ż.txt", POLISH, "in"),
    ],
    ids=["ids", "numbers", "folder"],
)
def test_a_record_of_a_misread_text_stays_until_it_is_updated(command, server, capsys, name, content, source):
    (command.folder / name).parent.mkdir(exist_ok=True)
    (command.folder / name).write_bytes(content.encode("cp1250"))
    assert command.run("--encoding", "cp1252", source=source) == 0  # As release 7c64b10 guessed.
    misread = command.records()
    assert command.run(source=source) == command.run(source=source) == 0
    assert command.records() == misread and len(server.documents) == 1
    assert capsys.readouterr().err.count("pass --update") == 2
    assert command.run("--update", source=source) == command.run(source=source) == 0
    assert server.documents[1:] == [POLISH] and "--update" not in capsys.readouterr().err
    assert command.run("--encoding", "cp1252", "--update", source=source) == 0
    command.output.unlink()
    assert command.run(source=source) == 0 and server.documents[-1] == POLISH


def test_a_record_stays_where_the_first_accent_lies_beyond_the_sample(command, monkeypatch):
    monkeypatch.setattr(reading, "SAMPLE_BYTES", 12)
    (command.folder / "a.csv").write_bytes("id,text\n1,plain\n2,café\n".encode("cp1252"))
    assert command.run("--encoding", "cp1252", source="a.csv") == command.run(source="a.csv") == 0
    assert command.echoes() == [("1", "plain"), ("2", "café")]


def test_a_record_of_swallowed_rows_stays_and_the_rows_get_their_own(command):
    command.write_input([{"id": "1", "text": "Best\n2\tIt is 27"}])
    assert command.run() == 0
    (command.folder / "a.tsv").write_text('id\ttext\n1\t"Best\n2\tIt is 27"\n')
    assert command.run(source="a.tsv") == 0
    assert command.echoes() == [("1", "Best\n2\tIt is 27"), ("2", 'It is 27"')]
    assert command.run("--update", source="a.tsv") == 0
    assert command.echoes()[0] == ("1", '"Best')


def test_the_encoding_given_applies_to_examples_unless_they_are_unicode(command, server):
    command.write_input("a")
    for encoding in ("cp1253", "utf-8"):
        (command.folder / "x.csv").write_bytes('text,value\nκαλά,"{""echo"": ""x""}"\n'.encode(encoding))
        assert command.run("--examples", command.folder / "x.csv", "--encoding", "cp1253", "--overwrite") == 0
        assert "καλά" in server.bodies[-1]["messages"][0]["content"]


def test_a_steered_record_shows_as_such(command, server):
    def steered(body):
        answer = reply({"echo": ""})
        answer["meta_info"]["steered"] = True
        return answer

    server.answer = steered
    command.write_input("a")
    assert command.run() == command.run("-o", command.folder / "out.parquet") == 0
    assert command.records()[0]["steered"] is True
    assert table_of(command.folder / "out.parquet")[0]["confidence"] == 0
