"""Running the command again, after anything."""

import random
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from structgen.client.batch.journal import VERSION, Journal
from tests.client.fake_server import SCHEMA, document_of, echo, failure, reply

FIXTURES = Path(__file__).parent / "fixtures"
TEXTS = [f"text {n}" for n in range(200)]
CLEAN = [(text, text) for text in TEXTS]


def start(command, concurrency=4, **options):
    arguments = [
        sys.executable,
        "-m",
        "structgen.cli.main",
        "extract",
        *command.arguments("--concurrency", concurrency),
    ]
    return subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **options)


def interrupt(command, server, signal_number, after_requests, delay_s=0.0):
    """Start the command and signal it once it has sent some requests. Later ones get no answer, so it cannot finish."""
    reached, released, first = threading.Event(), threading.Event(), len(server.bodies)

    def answer(body):
        sent = len(server.bodies) - first
        if sent >= after_requests:
            reached.set()
        if sent >= after_requests + 4:
            released.wait(60)
        return echo(body)

    server.answer = answer
    with start(command) as process:
        assert reached.wait(60)
        time.sleep(delay_s)
        process.send_signal(signal_number)
        message = process.communicate()[1]
    server.answer = echo
    released.set()
    return process.returncode, message


def test_killed_at_twenty_random_moments_it_ends_as_a_clean_run_does(command, server):
    texts, moments = [f"text {n}" for n in range(600)], random.Random(0)
    command.write_input(texts)
    for _ in range(20):
        assert interrupt(command, server, signal.SIGKILL, moments.randint(1, 22), moments.random() / 200)[0] == -9
    asked = len(server.bodies)
    assert command.run() == 0
    assert command.echoes() == [(text, text) for text in texts]
    assert len(server.bodies) - asked < len(texts) - 20


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_whole_output_and_says_how_to_go_on(command, server, signal_number):
    command.write_input(TEXTS)
    status, message = interrupt(command, server, signal_number, 30)
    assert status == 130 and "again to go on" in message and "Traceback" not in message
    done = command.echoes()
    assert done and done == [pair for pair in CLEAN if pair in done]
    assert command.run() == 0
    assert command.echoes() == CLEAN


def test_a_full_disk(command):
    command.write_input(TEXTS)
    # One at a time, or later rows could fill the disk before the first is done.
    with start(command, 1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))) as process:
        message = process.communicate()[1]
    assert process.returncode == 2 and "cannot write" in message and "Traceback" not in message
    assert 0 < len(command.echoes()) < len(TEXTS)
    assert command.run() == 0
    assert command.echoes() == CLEAN


def test_a_dead_server_stops_the_run_and_its_rows_are_tried_again(command, server, capsys):
    def die_at_fifty(body):
        if TEXTS.index(document_of(body)) >= 50:
            raise ConnectionError
        return echo(body)

    server.answer = die_at_fifty
    command.write_input(TEXTS)
    assert command.run("--concurrency", 2) == 2
    assert "50 extracted, 16 failed, 134 still to do" in capsys.readouterr().err
    server.answer, server.bodies = echo, []
    assert command.run() == 0
    assert command.echoes() == CLEAN
    assert len(server.bodies) == 150


def test_a_server_that_takes_no_connections_stops_the_run_at_once(command, monkeypatch, capsys):
    def refuse(*arguments, **options):
        raise httpx.ConnectError("refused")

    monkeypatch.setattr(httpx.AsyncClient, "send", refuse)
    command.write_input(TEXTS)
    assert command.run() == 2
    assert "0 failed, 200 still to do" in capsys.readouterr().err


def test_rows_that_always_fail_do_not_hold_up_the_rest(command, server):
    server.answer = lambda body: failure(500) if document_of(body) in TEXTS[:20] else echo(body)
    command.write_input(TEXTS[:25])
    assert (command.run("--concurrency", 1), command.run()) == (2, 1)
    assert command.echoes()[20:] == CLEAN[20:25]


def test_only_failures_that_may_pass_are_tried_again(command, server):
    answers = {"busy": failure(503), "long": reply('{"e', finish="length")}
    server.answer = lambda body: answers.get(document_of(body)) or echo(body)
    command.write_input(["busy", "long", "fine"])
    assert command.run() == 1
    server.answer, server.bodies = echo, []
    assert command.run() == 1
    assert command.echoes() == [("busy", "busy"), ("long", None), ("fine", "fine")]
    assert command.run("--max-new-tokens", 500) == 0
    assert server.documents == ["busy", "long"]


def test_added_moved_and_mended_rows_need_no_flag(command, server):
    command.write_input(["a", {"id": "b"}, "c"])
    command.run()
    command.write_input("dcba")
    assert command.run() == 0
    assert command.echoes() == [(letter, letter) for letter in "dcba"]
    assert sorted(server.documents) == list("abcd")


def test_an_edited_input_is_noticed_and_only_its_edits_are_redone(command, server, capsys):
    command.write_input("abc")
    command.run()
    before = command.output.read_bytes()
    command.write_input(["a", {"id": "b", "text": "edited"}])
    assert command.run() == 2
    assert "2 of the documents already extracted were edited or removed" in capsys.readouterr().err
    assert command.output.read_bytes() == before
    assert command.run("--update") == 0
    assert command.echoes() == [("a", "a"), ("b", "edited")]
    assert server.documents[3:] == ["edited"]


@pytest.mark.parametrize("changed", ["schema", "prompt", "model"])
def test_two_jobs_never_share_an_output(command, server, capsys, changed):
    command.write_input("a")
    command.run()
    before = command.output.read_bytes()
    arguments = ["--instructions", "New."] if changed == "prompt" else []
    server.model = "other" if changed == "model" else server.model
    command.write_schema({**SCHEMA, "maxProperties": 9} if changed == "schema" else SCHEMA)
    assert command.run(*arguments) == 2
    assert f"results of another {changed}" in capsys.readouterr().err
    assert command.output.read_bytes() == before
    assert command.run(*arguments, "--overwrite") == 0
    assert len(server.bodies) == 2


def test_a_deleted_output_starts_afresh_and_a_changed_one_is_kept(command, server):
    command.write_input("ab")
    command.run()
    command.output.write_text('{"id": "a", "note": "checked by hand"}\n{"id": "b", "val')
    assert command.run() == 0
    assert command.echoes() == [("a", "a"), ("b", "b")]
    assert "by hand" in (command.folder / "out.jsonl.edited").read_text()
    command.output.unlink()
    assert command.run("--instructions", "New.") == 0
    assert len(server.bodies) == 4


@pytest.mark.parametrize(
    ("state", "message"), [(None, "cannot be continued"), (b"", "cannot be"), (b"rubbish" * 99, "is damaged")]
)
def test_an_output_of_unknown_origin_is_left_alone(command, capsys, state, message):
    command.write_input("a")
    command.output.write_text("precious")
    if state is not None:
        (command.folder / "out.jsonl.state").write_bytes(state)
    assert command.run() == 2
    assert message in capsys.readouterr().err
    assert command.output.read_text() == "precious"
    assert command.run("--overwrite") == 0


def test_two_runs_cannot_write_one_output(command, capsys):
    command.write_input("a")
    command.run()
    with closing(Journal(command.folder / "out.jsonl.state")):
        assert command.run() == 2
    assert "another run is writing" in capsys.readouterr().err


def restore_state(command, name, version):
    command.output = command.folder / name
    command.output.touch()
    with closing(sqlite3.connect(f"{command.output}.state")) as db:
        db.executescript((FIXTURES / "state-v1.sql").read_text(encoding="utf-8") + f"PRAGMA user_version = {version};")
    command.write_input([{"id": 1, "text": "café"}, {"id": "two", "text": "=unsure"}, "long", {"id": 4}])


@pytest.mark.parametrize("name", ["output-v1.jsonl", "output-v1.csv"])
def test_a_version_1_state_resumes_into_the_version_1_outputs(command, server, name):
    restore_state(command, name, version=1)
    assert command.run("--min-confidence", 0.5) == 1
    assert command.output.read_bytes() == (FIXTURES / name).read_bytes()
    assert server.bodies == []


def test_a_state_of_a_later_version_is_refused(command, capsys):
    restore_state(command, "out.jsonl", version=VERSION + 1)
    assert command.run() == 2
    assert "newer structgen" in capsys.readouterr().err
