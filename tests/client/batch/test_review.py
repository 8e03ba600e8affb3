"""`structgen review`: verdicts, what becomes of them over reruns, the audit, the export and the server's guards."""

import csv
import datetime
import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from structgen.cli import review
from structgen.client import exact_json
from structgen.client.batch.journal import Journal
from structgen.client.batch.review.checking import problems
from structgen.client.extract.schemas import Schema
from tests.client.fake_server import SCHEMA, document_of, failure, reply
from tests.client.reviewing import api, run_review, serving, sitting

FIXTURES = Path(__file__).parent / "fixtures"
CONFIDENCES = {"a": 0.75, "b": 0.25, "c": 0.5}
# The command, with no way to import what a client's installation lacks.
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "fastapi", "uvicorn"]))
from structgen.cli.main import main
sys.exit(main())
"""


class Bill(BaseModel):
    total: Decimal = Field(ge=0)
    sent: datetime.datetime | None


@pytest.fixture
def job(command, server):
    """A finished job, whose records come up in the order b, c, a."""
    server.answer = lambda body: reply({"echo": document_of(body)}, CONFIDENCES.get(document_of(body), 1.0))
    command.write_input("abc")
    assert command.run("--min-confidence", 0.6) == 0
    return command


@pytest.fixture
def corrected(job):
    with sitting(job) as desk:
        assert desk.judge(0, {"echo": "B"}) == desk.judge(1, {"echo": "c"}) == []
    return job


def marks(command):
    return [(record["value"]["echo"], record.get("reviewed")) for record in command.records()]


def ids(desk):
    return [desk.record(position)["id"] for position in range(len(desk))]


def audited(command):
    with closing(Journal(Path(f"{command.output}.state"))) as journal:
        return {row.id for row, _, verdict in journal.judged() if verdict and verdict.is_audit}


@contextmanager
def running(command):
    arguments = [sys.executable, "-c", WITHOUT_TORCH, "review", str(command.output), "--no-browser"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            with api(process.stdout.readline().strip()) as client:
                yield process, client
        finally:
            process.kill()


def test_verdicts_show_in_the_output_and_can_be_undone(job):
    before = job.output.read_bytes()
    with sitting(job) as desk:
        assert ids(desk) == ["b", "c", "a"]
        desk.judge(0, {"echo": "B"})
    a, b, c = job.records()
    assert b == {
        "id": "b",
        "value": {"echo": "B"},
        "fields": [],
        "error": None,
        "review": False,
        "reviewed": "corrected",
    }
    assert (a["review"], c["review"]) == (False, True)
    with sitting(job) as desk:
        assert desk.progress() == {"total": 3, "judged": 1, "unbroken": 1, "next": 1}
        assert desk.record(0)["model_value"] == '{"echo": "b"}'
        desk.undo(0)
    assert job.output.read_bytes() == before


def test_only_values_that_stayed_keep_their_reports_and_their_spans_follow(command, server):
    command.write_schema({"properties": {"one": {"type": "string"}, "two": {"type": "string"}}})
    server.answer = lambda body: reply({"one": "x", "two": "y"}, 0.5)
    command.write_input(["x y"])
    command.run()
    with sitting(command) as desk:
        desk.judge(0, {"one": "much longer", "two": "y"})
    (record,) = command.records()
    (report,) = record["fields"]
    assert (report["pointer"], json.dumps(record["value"])[slice(*report["span"])]) == ("/two", '"y"')


def test_a_table_gains_a_last_column(job):
    def table():
        return list(csv.reader(job.output.read_text(encoding="utf-8-sig").splitlines()))

    job.output = job.folder / "out.csv"
    job.run("--min-confidence", 0.6)
    titles, a, _, c = table()
    with sitting(job) as desk:
        desk.judge(0, {"echo": "=B"})
    expected = [[*titles, "reviewed"], [*a, ""], ["b", "'=B", "", "", "false", "", "corrected"], [*c, ""]]
    assert table() == expected
    job.run("--min-confidence", 0.6)
    assert table() == expected


def test_failed_records_come_first_and_are_filled_in_by_hand(job, server):
    server.answer = lambda body: failure(500)
    job.write_input([*"abc", {"id": "no text"}, "d"])
    assert job.run() == 1
    with sitting(job) as desk:
        assert (ids(desk), desk.record(0)["value"]) == (["d", "b", "c", "a"], None)
        assert desk.judge(0, None) and desk.judge(0, {"echo": "D"}) == []
    assert job.echoes()[3:] == [("no text", None), ("d", "D")]
    job.write_input("abcd")
    assert job.run() == 0


def test_a_class_keeps_its_decimals_as_strings_and_its_local_times(command, server):
    server.answer = lambda body: reply({"total": "1.50", "sent": None})
    command.write_input(["It is 1.50, sent on 3 March 2024 at 3 pm."])
    assert command.run("--schema", f"{__name__}:Bill") == 0
    with sitting(command) as desk:
        assert desk.record(0)["value"] == '{"total": 1.50, "sent": null}'
        for total, sent, pointer in ((-1, None, "/total"), ("lots", None, "/total"), (1, "noon", "/sent")):
            assert [place for place, _ in desk.judge(0, {"total": total, "sent": sent})] == [pointer]
        sent = desk.meaning(0, ["sent"], "3 March 2024 at 3 pm")
        assert desk.judge(0, {"total": exact_json.loads("2.50"), "sent": sent}) == []
    assert command.records()[0]["value"] == {"total": "2.50", "sent": "2024-03-03T15:00:00"}


@pytest.mark.parametrize(
    ("node", "entered", "words"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, '"1,200"', 'is not of type "integer"'),
        ({"anyOf": [{"const": "yes"}, {"type": "null"}]}, '"no"', '"yes" was expected'),
        ({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string"}]}, "0", "less than the minimum"),
        ({"type": ["string", "null"], "format": "date"}, '"3 March"', "not a valid date"),
        ({"type": "integer", "maximum": 10**30}, str(10**30 + 1), "greater than the maximum"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(node, entered, words):
    ((pointer, message),) = problems(Schema({"properties": {"a/b": node}}), {"a/b": exact_json.loads(entered)})
    assert pointer == "/a~1b" and words in message


@pytest.mark.parametrize("flags", [[], ["--update"], ["--overwrite"]])
def test_verdicts_outlive_a_rerun(corrected, flags):
    assert corrected.run(*flags) == 0
    assert marks(corrected) == [("a", None), ("B", "corrected"), ("c", "accepted")]
    assert not list(corrected.folder.glob("*.edited*"))


def test_a_new_model_is_measured_against_the_verdicts(corrected, server):
    server.model, server.answer = "tuned", lambda body: reply({"echo": document_of(body).upper()})
    assert corrected.run("--overwrite") == 0
    assert marks(corrected) == [("A", None), ("B", "accepted"), ("c", "corrected")]


def test_a_verdict_waits_while_its_document_or_schema_is_another(corrected, capsys):
    corrected.write_input(["a", {"id": "b", "text": "edited"}, "c"])
    corrected.run("--update")
    assert marks(corrected)[1] == ("edited", None)
    assert "1 reviewed record set aside, since the document was edited" in capsys.readouterr().err
    corrected.write_input("abc")
    corrected.write_schema({"properties": {"echo": {"type": "string", "pattern": "^[a-z]$"}}})
    corrected.run("--overwrite")
    assert marks(corrected)[1:] == [("b", None), ("c", "accepted")]
    assert "1 reviewed record set aside, since the schema refuses" in capsys.readouterr().err
    corrected.write_schema(SCHEMA)
    corrected.run("--overwrite")
    assert marks(corrected)[1] == ("B", "corrected")


def test_a_verdict_is_set_aside_by_a_new_format(corrected, server):
    server.answer = lambda body: reply({"echo": "2024-03-03"})
    corrected.write_schema({"properties": {"echo": {"type": "string", "format": "date"}}})
    assert corrected.run("--overwrite") == 0
    assert marks(corrected) == [("2024-03-03", None)] * 3


def test_a_verdict_follows_its_document_to_another_id(corrected):
    corrected.write_input({"text": text} for text in "zcba")
    corrected.run("--update")
    assert marks(corrected) == [("z", None), ("c", "accepted"), ("B", "corrected"), ("a", None)]


def test_an_output_that_was_edited_by_hand_is_kept(job):
    job.output.write_text("my notes")
    with sitting(job) as desk:
        desk.judge(0, {"echo": "B"})
    assert (job.folder / "out.jsonl.edited").read_text() == "my notes"


def test_an_audit_goes_on_and_grows_and_counts_up_to_its_first_gap(command):
    texts = [f"text {n}" for n in range(40)]
    command.write_input(texts)
    command.run()
    with sitting(command, audit=4) as desk:
        drawn = ids(desk)
        for position in (0, 2, 3):
            desk.judge(position, {"echo": "x"})
    assert audited(command) == {drawn[0]}
    with sitting(command, audit=4) as desk:
        assert (ids(desk), desk.progress()["next"]) == (drawn, 1)
    with sitting(command) as desk:
        for position in range(40):
            desk.judge(position, {"echo": "x"})
    assert audited(command) == set(drawn)
    command.run("--overwrite")
    with sitting(command, audit=99) as desk:
        everything = ids(desk)
    assert everything[:4] == drawn and everything != texts and audited(command) == set(everything) == set(texts)


def test_rows_that_are_added_later_take_part_in_the_draw(command):
    command.write_input([f"old {n}" for n in range(30)])
    command.run()
    with sitting(command, audit=30) as desk:
        for position in range(30):
            desk.judge(position, {"echo": "x"})
    command.write_input([f"{age} {n}" for age in ("old", "new") for n in range(30)])
    command.run()
    assert len(audited(command)) < 30  # By chance, once in 10**17.


def test_an_audit_of_an_unfinished_job_is_warned_of(job, server, monkeypatch, capsys):
    server.answer = lambda body: failure(401)
    job.write_input([*"abcd", {"id": "no text"}, "e"])
    assert job.run() == 2
    monkeypatch.setattr(review.ReviewServer, "serve_forever", lambda self: None)
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    assert run_review(job.output, "--audit", 9, "--no-browser") == 0
    message = capsys.readouterr().err
    assert "3 records of" in message and "not shown (2). Finish it first" in message


def test_an_audit_proves_a_bound(command, capsys):
    command.write_input([f"text {n}" for n in range(30)])
    command.run("--max-error", 0.2)
    with sitting(command, audit=20) as desk:
        for position in range(20):
            desk.judge(position, json.loads(desk.record(position)["value"]))
    assert sum(record["review"] for record in command.records()) == 10
    command.run("--max-error", 0.2)
    assert not any(record["review"] for record in command.records())


def test_the_export_serves_as_examples_and_replaces_only_itself(corrected, server, capsys):
    labels = corrected.folder / "labels.jsonl"
    assert run_review(corrected.output, "--export", labels) == run_review(corrected.output, "--export", labels) == 0
    assert [json.loads(line) for line in labels.read_text().splitlines()] == [
        {"id": "b", "text": "b", "value": {"echo": "B"}, "picked": True},
        {"id": "c", "text": "c", "value": {"echo": "c"}, "picked": True},
    ]
    assert run_review(corrected.output, "--export", "-") == 0
    assert capsys.readouterr().out == labels.read_text()
    assert corrected.run("--overwrite", "--examples", labels) == 0
    assert '{"echo": "B"}' in [message["content"] for message in server.bodies[-1]["messages"]]
    for name in ("in.jsonl", "out.jsonl", "out.jsonl.state"):
        assert run_review(corrected.output, "--export", corrected.folder / name) == 2
    assert corrected.run("--examples", labels) == 0


def test_an_image_is_served_from_any_folder_and_makes_no_label(command, server, monkeypatch, capsys):
    from PIL import Image

    server.answer = lambda body: reply({"echo": "red"})
    (command.folder / "scans").mkdir()
    Image.new("RGB", (4, 4), "red").save(command.folder / "scans" / "one.png")
    monkeypatch.chdir(command.folder)
    monkeypatch.setattr(command, "folder", Path())
    assert command.run(source="scans") == 0
    monkeypatch.chdir("scans")
    with serving(command) as url, api(url) as client:
        assert client.get("records/0/image").content == Path("one.png").read_bytes()
        assert client.put("records/0/verdict", json={"echo": "red"}).status_code == 200
    assert run_review(command.output, "--export", "-") == 2
    assert "1 reviewed image left out" in capsys.readouterr().err


def test_the_server_refuses_other_sites_and_bad_requests(job):
    before = job.output.read_bytes()
    with serving(job) as url, api(url) as client:
        for header in ({"Authorization": "Bearer x"}, {"Origin": "https://example.com"}, {"Host": "example.com"}):
            for path in ("job", "labels", "records/0"):
                assert client.get(path, headers=header).status_code == 403
            assert client.put("records/0/verdict", json={"echo": "x"}, headers=header).status_code == 403
        for body in ("{", "[" * 100_000, b"\xff", '{"echo": "x", "n": NaN}'):
            assert client.put("records/0/verdict", content=body).status_code == 400
        assert client.post("records/0/meaning", json={"path": [[]], "quote": "a"}).status_code == 400
        assert client.get("job", headers={"Host": "localhost.example.com"}).status_code == 403
        assert client.get("job", headers={"Host": "localhost:9", "Origin": "http://localhost:8"}).status_code == 403
        assert client.get("job", headers={"Host": "localhost:9", "Origin": "http://localhost:9"}).status_code == 200
        assert client.get("records/3").status_code == 404
        refusal = client.put("records/0/verdict", json={"echo": 1})
        assert (refusal.status_code, refusal.json()["problems"][0]["pointer"]) == (422, "/echo")
        assert "default-src 'none'" in client.get(url).headers["Content-Security-Policy"]
    assert job.output.read_bytes() == before


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_signal_loses_a_verdict(job, signal_number, capsys):
    with running(job) as (process, client):
        assert job.run() == run_review(job.output) == 2
        assert capsys.readouterr().err.count("another run is writing") == 2
        assert client.put("records/0/verdict", json={"echo": "B"}).status_code == 200
        process.send_signal(signal_number)
        message = process.communicate()[1]
    if signal_number == signal.SIGKILL:
        assert run_review(job.output, "--export", "-") == 0
    else:
        assert process.returncode == 0 and "1 of 3 reviewed" in message
    assert marks(job)[1] == ("B", "corrected")


def test_what_cannot_be_reviewed_is_named(job, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            ([job.folder / "none.jsonl"], "there is no file"),
            ([job.folder / "in.jsonl"], "no .state file"),
            ([job.output, "--export", "-"], "no text has been reviewed"),
            ([job.output, "--export", job.folder / "labels.xlsx"], "name a .jsonl file"),
            ([job.output, "--export", "-", "--audit", 5], "does not go with --audit"),
            ([job.output, "--port", taken.getsockname()[1]], "choose another --port"),
        ):
            assert run_review(*arguments) == 2
            assert words in capsys.readouterr().err


def test_a_damaged_state_is_named(job, capsys):
    state = Path(f"{job.output}.state")
    with closing(sqlite3.connect(state)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'results'").fetchone()
        (size,) = db.execute("PRAGMA page_size").fetchone()
    for start in ((page - 1) * size, 0):
        with state.open("r+b") as file:
            file.seek(start)
            file.write(bytes(size))
        assert run_review(job.output) == 2
        assert "out.jsonl.state is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("old", ["format-1", "format-2"])
def test_an_old_state_gains_its_documents_with_no_work_for_the_model(command, server, capsys, old):
    """Both hold the records of the first two rows of format-1/input.jsonl."""
    command.output = Path(shutil.copy(FIXTURES / old / "plain.jsonl", command.folder))
    shutil.copy(FIXTURES / "format-1" / "plain.json", command.folder / "schema.json")
    rows = [json.loads(line) for line in (FIXTURES / "format-1" / "input.jsonl").read_bytes().splitlines()[:2]]
    command.write_input(rows)
    stored = command.output.read_bytes().splitlines()[:2]
    with closing(sqlite3.connect(f"{command.output}.state")) as db:
        db.executescript((FIXTURES / old / "plain.jsonl.sql").read_text(encoding="utf-8"))
    assert run_review(command.output) == 2
    assert "Run the same `structgen extract` command once more" in capsys.readouterr().err
    assert command.run(*(["--min-confidence", 0.5] if old == "format-2" else [])) == 0
    assert server.bodies == server.probes == [] and command.output.read_bytes().splitlines() == stored
    with sitting(command) as desk:
        assert [desk.record(position)["text"] for position in (1, 0)] == [row["text"] for row in rows]
