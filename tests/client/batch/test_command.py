"""`structgen extract`: its options, output and exit status."""

import base64
import csv
import json

import pytest

from tests.client.fake_server import document_of, echo, failure, reply


def test_a_clean_run(command, capsys):
    command.write_input(["a", "b\u2028é"])
    assert command.run() == 0
    assert command.echoes() == [("a", "a"), ("b\u2028é", "b\u2028é")]
    assert "2 records: 2 extracted, 0 failed." in capsys.readouterr().err


def test_bad_rows_fail_alone_with_their_line_numbers(command, capsys):
    command.write_input(["a", {"id": "b"}, "c", {"id": "a", "text": "again"}, {"text": "no id"}])
    assert command.run() == 1
    assert command.echoes() == [("a", "a"), ("b", None), ("c", "c"), ("a", None), (None, None)]
    errors = [record["error"] for record in command.records()]
    assert errors[1].startswith("line 2: 'text' is missing")
    assert errors[3].startswith('line 4: the id "a" is already that of line 1')
    assert "2 extracted, 3 failed" in capsys.readouterr().err


def test_rows_without_ids_are_numbered(command):
    command.write_input([{"text": "a"}, {"text": ""}, {"text": "c"}])
    command.run()
    assert command.echoes() == [(1, "a"), (2, None), (3, "c")]


def test_options_shape_the_request(command, server):
    command.write_input(["a"])
    (command.folder / "examples.csv").write_text('text,expected\nshown,"{""echo"": ""SHOWN""}"\n')
    examples = ["--examples", command.folder / "examples.csv"]
    assert command.run("--instructions", "Be loud.", *examples, "--max-new-tokens", 9, "--api-key", "k") == 0
    messages = [message["content"] for message in server.bodies[0]["messages"]]
    assert "Be loud." in messages[0]
    assert messages[0].endswith("Text: shown")
    assert messages[1:] == ['{"echo": "SHOWN"}', "Text: a"]
    assert server.bodies[0]["sampling_params"]["max_new_tokens"] == 9
    assert server.headers[0]["Authorization"] == "Bearer k"


@pytest.mark.parametrize("name", ["loud_module:Loud", "./loud_file.py:Loud"])
def test_a_pydantic_class_validates_the_records(command, monkeypatch, name):
    monkeypatch.chdir(command.folder)
    monkeypatch.syspath_prepend("nowhere")  # So that sys.path is restored.
    (command.folder / name.partition(":")[0]).with_suffix(".py").write_text(
        "from typing import Annotated\nfrom pydantic import AfterValidator, BaseModel\n"
        "class Loud(BaseModel):\n    echo: Annotated[str, AfterValidator(str.upper)]\n"
    )
    command.write_input(["a"])
    assert command.run("--schema", name) == 0
    assert command.echoes() == [("a", "A")]


def test_a_folder_of_images_and_texts_with_the_output_inside(command, server):
    (command.folder / "scan.png").write_bytes(b"pixels")
    (command.folder / "note.txt").write_text("words")
    assert command.run("--concurrency", 1, source=".") == command.run(source=".") == 0
    assert [record["id"] for record in command.records()] == ["note.txt", "scan.png"]
    assert [body.get("image_data") for body in server.bodies] == [None, [base64.b64encode(b"pixels").decode()]]


def test_standard_output_leaves_no_file(command, capsys):
    command.write_input(["a", {"id": "b"}])
    assert command.run("-o", "-") == 1
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] == ["a", "b"]
    assert sorted(path.name for path in command.folder.iterdir()) == ["in.jsonl", "schema.json"]


def test_no_cell_is_a_formula(command, server):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "a;=1", "a\n=1", "a - b"]
    server.answer = lambda body: reply({"=n": -5, "echo": texts[int(document_of(body))]})
    command.write_schema({"properties": {"=n": {}, "echo": {}}})
    command.write_input({"id": f"={n}", "text": str(n)} for n in range(len(texts)))
    command.run("-o", command.folder / "out.csv")
    with (command.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert (header[1], rows[0][:2]) == ("'=n", ["'=0", "-5"])
    assert [row[2] for row in rows] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "'\t1", "a;'=1", "a\n'=1", "a - b"]


def test_scores_and_review_flags(command, server, capsys):
    server.answer = lambda body: reply({"echo": "x", "n": 1}, float(document_of(body)))
    expected = {"0.97": {"echo": "x", "n": 1}, "0.75": {"echo": "x", "n": 2}, "0.2": "{'echo': 'y', 'n': 2}", "1": "{"}
    command.write_input({"text": text, "gold": value} for text, value in expected.items())
    assert command.run("--expected", "gold", "--min-confidence", 0.85) == 0
    assert [record["review"] for record in command.records()] == [False, True, True, False]
    out, err = capsys.readouterr()
    table = [line.split() for line in out.splitlines()]
    for line in ("/echo 66.7% 2/3", "/n 33.3% 1/3", "0.7 66.7% 75.0% 50.0%", "0.85 33.3% 100.0% 100.0%"):
        assert line.split() in table
    assert "1 not scored" in err and "line 4" in err


def test_a_document_that_the_schema_cannot_fit_fails_alone(command, server):
    unfit = failure(400, "no piece of the source fits", "sampling_params.json_schema")
    server.answer = lambda body: unfit if document_of(body) == "b" else echo(body)
    command.write_input("abc")
    assert command.run() == 1
    assert command.echoes() == [("a", "a"), ("b", None), ("c", "c")]


def test_a_bare_label_is_an_expected_value(command, server, capsys):
    server.answer = lambda body: reply('"good"')
    command.write_input([{"text": "a", "label": "good"}, {"text": "b", "label": "bad"}])
    command.run("--expected", "label")
    assert "50.0%  1/2" in capsys.readouterr().out


@pytest.mark.parametrize("refusal", [failure(400, "bad\x1b[2J", kind="InvalidSchemaError"), failure(401, "bad")])
def test_a_fault_that_all_rows_share_stops_the_run(command, server, capsys, refusal):
    server.answer = lambda body: refusal
    command.write_input(map(str, range(100)))
    assert command.run("--concurrency", 2) == 2
    assert len(server.bodies) < 10
    message = capsys.readouterr().err
    assert "stopped: bad" in message and "\x1b" not in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--schema", "missing.json"], "No such file"),
        (["--schema", "in.jsonl"], "is not JSON"),
        (["--schema", "json:Nothing"], "AttributeError"),
        (["--examples", "in.jsonl"], 'needs a "text" and a "value"'),
        (["--id-column", "key"], "no column 'key'"),
        (["-o", "in.jsonl", "--overwrite"], "would destroy"),
        (["-o", "out.xls"], "cannot write .xls"),
        (["--keep", "town"], "no column 'town'"),
        (["--keep", "ECHO", "-o", "out.xlsx"], "its own column 'echo'"),
        (["--delimiter", "tab"], "--delimiter does not apply"),
        (["-o", "."], "is a folder"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(command, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(command.folder)
    monkeypatch.syspath_prepend("nowhere")
    command.write_input("ab")
    assert command.run(*arguments) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in command.folder.iterdir()) == ["in.jsonl", "schema.json"]


def test_hundreds_of_examples_need_no_ids_and_their_faults_are_listed_together(command, server, capsys):
    rows = [{"id": n or None, "text": f"é {n}", "expected": {"echo": str(n)}} for n in range(300)]
    path = command.folder / "examples.jsonl"
    path.write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows), encoding="cp1252")
    command.write_input("a")
    assert command.run("--examples", path) == 0
    assert len(server.bodies[-1]["messages"]) == 601
    assert capsys.readouterr().err.count("is not Unicode") == 1
    path.write_text("\n".join(json.dumps(row if n % 40 else {"text": "no value"}) for n, row in enumerate(rows)))
    assert command.run("--examples", path) == 2
    message = capsys.readouterr().err
    assert "line 1: it has no value\n  line 41: " in message and "and 3 more" in message


def test_examples_that_fill_the_context_stop_the_job_and_name_the_way_out(command, server, capsys):
    path = command.folder / "examples.jsonl"
    path.write_text("\n".join(json.dumps({"text": f"text {n}", "value": {"echo": "x"}}) for n in range(300)))
    server.context = 2000
    command.write_input(map(str, range(50)))
    assert command.run("--examples", path) == 2
    message = capsys.readouterr().err
    assert "--shots" in message and "0 failed, 50 still to do" in message
    assert command.run("--examples", path, "--shots", 3) == 0
