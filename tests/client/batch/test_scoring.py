"""Scoring records against labels."""

import csv
import json

import pytest
from scipy.stats import binomtest

from structgen.client.batch.comparing import Comparison
from structgen.client.batch.records import Record
from structgen.client.batch.scoring import Scores, Share, ValueCounts
from structgen.client.extract.schemas import Schema
from tests.client.fake_server import document_of, failure, reply


def scored(*pairs, schema=None, **options):
    scores = Scores(Schema(schema or {}), **options)
    for value, label in pairs:
        scores.add(value if isinstance(value, Record) else Record(1, value), label)
    return scores


def test_values_are_compared_as_json():
    record, label = Record(1, {"a": 1, "b": 1.0, "c": [1, 2], "x": 0}), {"a": True, "b": 1, "c": [1], "d": None}
    marks = [(mark.field, mark.is_right) for mark in Comparison(Schema({})).marks(record, label)]
    assert marks == [("/a", False), ("/b", True), ("/c/*", True), ("/c/*", False), ("/d", True), ("/x", None)]


def test_precision_and_recall_are_over_the_values_that_are_not_null():
    pairs = [("x", "x"), ("x", "y"), ("x", None), ("y", None), (None, "x"), (None, None), (False, False), (0, 0)]
    scores = scored(*(({"a": value, "unlabelled": 1}, {"a": label}) for value, label in pairs))
    assert scores.fields == {"/a": ValueCounts(right=3, found=6, expected=5)}
    counts = scores.overall
    assert (counts.precision.value, counts.recall.value, counts.f1.value) == (3 / 6, 3 / 5, 6 / 11)


@pytest.mark.parametrize(
    ("value", "label", "counts"),
    [
        ([{"a": 1, "b": 2}], [], {"/*/a": (0, 1, 0), "/*/b": (0, 1, 0)}),
        ([{"a": 1}, {"a": 2, "b": None}], [{"a": 1}], {"/*/a": (1, 2, 1)}),
        ({"a": None}, {"a": {"b": [1, 2]}}, {"/a/b/*": (0, 0, 2)}),
        ({"a": "text"}, {"a": {"b": None}}, {"/a": (0, 1, 0)}),
        (Record(1, {"a": 1}, error="a chunk failed"), {"a": 1}, {"/a": (0, 0, 1)}),
    ],
)
def test_each_nested_value_counts_once(value, label, counts):
    assert scored((value, label)).fields == {field: ValueCounts(*three) for field, three in counts.items()}


@pytest.mark.parametrize(("part", "whole"), [(0, 7), (3, 10), (199, 200), (50, 50)])
def test_the_interval_is_wilson_s(part, whole):
    assert Share(part, whole).interval == pytest.approx(tuple(binomtest(part, whole).proportion_ci(method="wilson")))


@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({}, 0),
        ({"ignore_case": True}, 1),
        ({"ignore_order": True}, 3),
        ({"ignore_case": True, "ignore_order": True}, 5),
    ],
)
def test_case_and_order_can_be_ignored(options, right):
    value = {"street": "STRASSE", "items": [{"n": 1, "tags": ["a", "B"]}, {"n": 2, "tags": ["c", "c"]}]}
    label = {"street": "Straße", "items": [{"n": 2, "tags": ["d"]}, {"n": 1, "tags": ["b", "a"]}, {"n": 3}]}
    assert scored((value, label), **options).overall == ValueCounts(right, found=7, expected=7)


def test_a_reordered_decimal_is_still_a_number():
    schema = {"items": {"type": ["number", "string"]}}
    assert scored((["1.50", "2.0"], [2, 1.5]), schema=schema, ignore_order=True).overall.f1.value == 1


def test_the_command_prints_f1_and_names_a_key_that_the_schema_lacks(command, capsys):
    labels = [{"echo": "A"}, {"echo": "z", "ecko": None}, " ", None]
    command.write_input({"text": text, "gold": label} for text, label in zip("abcd", labels, strict=True))
    assert command.run("--expected", "gold", "--ignore-case") == 0
    out, err = capsys.readouterr()
    assert "Scored 2:" in out and "schema lacks, so no record has them: /ecko (in 1)" in err
    assert "/echo 50.0% 9-91 1/2 50.0% 9-91 1/2 50.0% 9-91" in " ".join(out.split())


def test_the_mismatches_stay_text_and_can_be_written_again(command, server):
    server.answer = lambda body: failure(400) if document_of(body) == "c" else reply({"echo": "=1+1"}, 0.5)
    labels = {"a": "=1+1", "b": "@x", "c": "y"}
    command.write_input({"id": text, "text": text, "gold": {"echo": label}} for text, label in labels.items())
    for name in ("wrong.csv", "wrong.jsonl") * 2:
        assert command.run("--expected", "gold", "--mismatches", command.folder / name) == 1
    _, second, third = csv.reader((command.folder / "wrong.csv").read_text(encoding="utf-8-sig").splitlines())
    assert second == ["b", "/echo", "'@x", "'=1+1", "0.5", ""]
    assert third[:5] == ["c", "/echo", "y", "", ""] and third[5].startswith("line 3")
    assert json.loads((command.folder / "wrong.jsonl").read_text().splitlines()[0])["value"] == "=1+1"


@pytest.mark.parametrize("name", ["in.jsonl", "out.jsonl", "labels.csv", "other.csv", "new.xlsx"])
def test_the_mismatches_replace_no_other_file(command, capsys, name):
    command.write_input("a")
    for other in ("labels.csv", "other.csv"):
        (command.folder / other).write_text("id,value\na,b\n")
    before = {path: path.read_bytes() for path in command.folder.iterdir()}
    assert command.run("--expected", command.folder / "labels.csv", "--mismatches", command.folder / name) == 2
    assert "--mismatches" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in command.folder.iterdir()} == before


def test_labels_for_a_folder(command, capsys):
    for name in ("a.txt", "b.txt"):
        (command.folder / name).write_text(name[0])
    labels = command.folder / "labels.csv"
    labels.write_text('ID;Expected\na.txt;"{""echo"": ""a""}"\nb.txt;\ngone.txt;{}\n')
    for _ in range(2):
        assert command.run("--expected", labels, "--mismatches", command.folder / "wrong.tsv", source=".") == 0
    out, err = capsys.readouterr()
    assert [record["id"] for record in command.records()] == ["a.txt", "b.txt"]
    assert "100.0%  1/1" in out and "1 of the 2 labels are not used" in err and "'gone.txt', line 4" in err


@pytest.mark.parametrize(("ids", "more"), [({}, ()), ({"key": "2"}, ("--id-column", "key"))])
def test_a_label_finds_a_row_s_number_or_an_id_that_is_text(command, capsys, ids, more):
    command.write_input([{"text": "a", "key": "1"}, {"text": "b", **ids}])
    (command.folder / "labels.jsonl").write_text('{"id": 2, "value": {"echo": "b"}}\n')
    command.run("--expected", command.folder / "labels.jsonl", *more)
    assert "100.0%  1/1" in capsys.readouterr().out


def test_a_column_wins_over_a_file_of_its_name(command, capsys, monkeypatch):
    monkeypatch.chdir(command.folder)
    (command.folder / "gold").write_text("")
    command.write_input([{"text": "a", "gold": {"echo": "a"}}])
    command.run("--expected", "gold")
    assert "100.0%  1/1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,value\na,1\n", 'needs a column "id"'),
        ("id,value\n,1\n", "line 2: it has no 'id'"),
        ("id,value\na,1\na,2\n", "line 3: the id 'a' has another label at line 2"),
    ],
)
def test_a_bad_file_of_labels_is_named_before_any_work(command, server, capsys, content, message):
    command.write_input("a")
    (command.folder / "labels.csv").write_text(content)
    assert command.run("--expected", command.folder / "labels.csv") == 2
    assert message in capsys.readouterr().err and not server.bodies


def test_each_line_of_a_labels_file_may_name_its_record_differently(command, capsys):
    command.write_input(["a", "b", "c", "d"])
    lines = [{"id": "a", "value": {"echo": "a"}}, {"id": "b", "Expected": {"echo": "b"}}, {"id": "c", "note": "later"}]
    labels = command.folder / "labels.jsonl"
    labels.write_text("\n".join(map(json.dumps, lines)))
    assert command.run("--expected", labels) == 0 and "100.0%  2/2" in capsys.readouterr().out
    labels.write_text("\n".join(map(json.dumps, [*lines, {"id": "d", "gold": {"echo": "d"}}])))
    assert command.run("--expected", labels) == 2
    assert "line 4: its record is under 'gold'" in capsys.readouterr().err
