"""`structgen extract` on files that are converted."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from structgen.client.batch.journal import Journal
from structgen.client.batch.review.labels import label_lines
from structgen.client.files import reading
from structgen.client.files.workers import TransientError
from tests.client.fake_server import document_of, reply
from tests.client.files.making import FIXTURES, INBOX, mail, pdf, scan
from tests.client.reviewing import sitting


def seller(body):
    text = document_of(body)
    start = text.index("Example")
    return reply({"echo": "Example"}, source_spans={"/echo": (start, start + 7)})


@pytest.fixture
def conversions(monkeypatch):
    """The names of the files that have gone to a worker."""
    names, call = [], reading.WORKERS.call

    def noting(task, file, *arguments):
        names.append(file.name)
        if file.name == "slow.pdf":
            raise TransientError("reading it takes too long")
        return call(task, file, *arguments)

    monkeypatch.setattr(reading.WORKERS, "call", noting)
    return names


def test_the_bundled_folder_becomes_records_with_boxes_and_texts(command, server):
    server.answer, saved = seller, command.folder / "texts.jsonl"
    assert command.run(source=INBOX) == 0
    assert command.run("--save-text", saved, source=INBOX) == 0
    records, texts = command.records(), list(map(json.loads, saved.read_bytes().splitlines()))
    assert len(server.bodies) == len(records) == 8
    for record, text in zip(records, texts, strict=True):
        (report,) = record["fields"]
        assert (text["id"], text["text"][slice(*report["source_span"])]) == (record["id"], "Example")
        has_pages = record["id"] in ("paper.pdf", "couriers.eml")
        assert (report.get("page"), len(report.get("boxes", ()))) == ((1, 1) if has_pages else (None, 0))
    assert command.run("--save-text", saved, source=INBOX) == 0
    saved.write_text("Mine now.")
    assert command.run("--save-text", saved, source=INBOX) == 2 and saved.read_text() == "Mine now."


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [("paper.pdf", [], "Paper Mill"), ("cafe.rtf", [], "Café"), ("catering.xlsx", ["--format", "text"], "Lunch\t12")],
)
def test_one_file_is_one_document(command, name, flags, words):
    assert command.run(*flags, source=INBOX / name) == 0
    ((row_id, echo),) = command.echoes()
    assert row_id == name and words in echo
    assert command.run("--text-column", "body", *flags, source=INBOX / name) == 2


def test_bad_files_fail_alone_and_a_rerun_converts_only_what_may_differ(command, server, conversions):
    server.info = {"has_image_understanding": False}
    (folder := command.folder / "in").mkdir()
    files = {"cut.pdf": b"%PDF-", "good.pdf": pdf("Good"), "mixed.pdf": pdf("Half", scan()), "slow.pdf": pdf("Slow")}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert command.run(source="in") == 1
    assert command.echoes() == [("cut.pdf", None), ("good.pdf", "Good"), ("mixed.pdf", "Half"), ("slow.pdf", None)]
    cut, good, mixed, _ = (record["error"] for record in command.records())
    assert cut.startswith("cut.pdf: it is damaged") and good is None and "page 2 is a scan" in mixed
    conversions.clear()
    (folder / "good.pdf").touch()
    assert (command.run(source="in"), conversions) == (1, ["slow.pdf"])
    (folder / "good.pdf").write_bytes(pdf("Better"))
    assert command.run(source="in") == 2
    assert command.run("--update", source="in") == 1 and command.echoes()[1] == ("good.pdf", "Better")


def test_a_web_page_follows_the_encoding_flag_and_a_guess_is_told(command, capsys):
    text = "Zamówienie złożył Paweł, który mieszka w Łodzi. Proszę wysłać fakturę."
    (command.folder / "a.html").write_bytes(f"<p>{text}".encode("cp1250"))
    assert command.run(source="a.html") == 0 and command.echoes() == [("a.html", text)]
    assert capsys.readouterr().err.count("a.html is not Unicode") == 1
    assert command.run("--encoding", "cp1252", "--update", source="a.html") == 0
    assert "Pawe³" in command.echoes()[0][1]


def test_a_dry_run_counts_what_files_hold(command, capsys):
    (command.folder / "a.pdf").write_bytes(pdf("word word word word\n" * 4 + "word word word words", scan(), scan()))
    assert command.run("--dry-run", source="a.pdf") == 0
    assert "they hold about 25 tokens and 2 scanned pages" in capsys.readouterr().out


def test_a_reviewed_file_is_exported_with_its_text(command):
    command.run(source=INBOX / "cafe.rtf")
    with sitting(command) as desk:
        assert desk.judge(0, {"echo": "Right"}) == []
    with closing(Journal(command.folder / "out.jsonl.state")) as journal:
        assert "Seller: Café Example" in json.loads(label_lines(journal, print)[0])["text"]


def test_records_of_release_7c64b10_stay_until_update(command, server, capsys):
    """That release made the job, of the same folder. It took markup for text, and failed on the PDF."""
    shutil.copytree(FIXTURES / "format-1", command.folder, dirs_exist_ok=True)
    with closing(sqlite3.connect(f"{command.output}.state")) as db:
        db.executescript((command.folder / "out.jsonl.sql").read_text(encoding="utf-8"))
    before = dict(command.echoes())
    assert "<p>" in before["a.html"] and before["e.pdf"] is None
    for _ in range(2):
        assert command.run(source="in") == 0
        assert dict(command.echoes()) == before | {"e.pdf": "Paper"} and len(server.bodies) == 1
        assert "4 of the stored records came from another reading" in capsys.readouterr().err
    assert command.run("--update", source="in") == 0
    converted = {"a.html": "Café", "b.rtf": "Café", "c.eml": "Subject: Invoice\n\nCafé", "e.pdf": "Paper"}
    assert dict(command.echoes()) == before | converted
    assert sum("image_data" in body for body in server.bodies) == 2


def test_lock_files_are_passed_over_and_an_empty_image_fails(command, server):
    (folder := command.folder / "in").mkdir()
    for name in ("~$a.docx", "~WRL0001.tmp", ".DS_Store", "Icon\r", "~draft.txt"):
        (folder / name).write_text("Kim")
    (folder / "empty.png").touch()
    assert command.run(source="in") == 1
    assert [(one["id"], one["error"]) for one in command.records()] == [
        ("empty.png", "empty.png: it is empty"),
        ("~draft.txt", None),
    ]


@pytest.mark.parametrize(("name", "content"), [("a.gz", mail().as_bytes()), ("a.html.gz", b"<p>Hello")], ids=range(2))
def test_a_packed_document_reaches_the_model_unconverted_only_when_asked(command, server, capsys, name, content):
    (command.folder / name).write_bytes(gzip.compress(content))
    assert (command.run(source=name), server.bodies) == (2, [])
    assert "unpack it first" in capsys.readouterr().err
    assert command.run("--format", "text", source=name) == 0


def test_the_encoding_flag_serves_a_mail_that_names_none_or_is_said_not_to_apply(command, capsys):
    (command.folder / "a.eml").write_bytes(b"Subject: x\n\n" + "καλημέρα".encode("cp1253"))
    assert command.run("--encoding", "cp1253", source="a.eml") == 0
    assert command.echoes() == [("a.eml", "Subject: x\n\n" + "καλημέρα")]
    assert "does not apply" not in capsys.readouterr().err
    assert command.run("--encoding", "cp1253", "--overwrite", source=INBOX / "paper.pdf") == 0
    assert "--encoding does not apply" in capsys.readouterr().err


def test_a_web_page_named_as_a_spreadsheet_is_said_to_be_one_document(command, capsys):
    (command.folder / "a.xls").write_text("<html><table><tr><td>text<tr><td>a<tr><td>b</table>")
    assert command.run(source="a.xls") == 0
    assert "For its rows, save it as XLSX" in capsys.readouterr().err
