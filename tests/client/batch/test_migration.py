"""Going on with a job that another release began.

Release 7c64b10 wrote the outputs and states in fixtures/format-1, with the arguments in commands.json, from the first
three rows of input.jsonl. The third failed.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from structgen.client.batch.journal import VERSION
from tests.client.fake_server import reply

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
COMMANDS = json.loads((FIXTURES / "commands.json").read_text(encoding="utf-8"))
NOTICE = "worded the prompt differently"

# Runs the command, and kills it just before the first SQL statement that begins with argv[1].
KILLED_AT = """
import os, sqlite3, sys
from structgen.cli.main import main
connect, statement = sqlite3.connect, sys.argv.pop(1)
def traced(*arguments, **options):
    db = connect(*arguments, **options)
    seen = []
    def trace(sql):
        seen.append(sql)
        if sql.startswith(statement) and any(earlier.startswith("DELETE FROM settings") for earlier in seen):
            os._exit(9)
    db.set_trace_callback(trace)
    return db
sqlite3.connect = traced
main()
"""


@pytest.fixture
def begun(command, server, monkeypatch):
    """Puts a job of format 1 in the command's folder, and gives the arguments that began it."""

    def restore(name):
        shutil.copytree(FIXTURES, command.folder, dirs_exist_ok=True)
        shutil.copy(FIXTURES / "input.jsonl", command.folder / "in.jsonl")
        command.output = command.folder / name
        with closing(sqlite3.connect(f"{command.output}.state")) as db:
            db.executescript((FIXTURES / f"{name}.sql").read_text(encoding="utf-8"))
        return COMMANDS[name]

    monkeypatch.chdir(command.folder)
    monkeypatch.syspath_prepend("nowhere")  # So that sys.path is restored.
    server.answer = lambda body: reply({"name": "The", "total": 7})
    return restore


def query(command, statement):
    with closing(sqlite3.connect(f"{command.output}.state", isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def assert_finished_with_the_stored_records(command, server):
    *stored, _failed = (FIXTURES / command.output.name).read_bytes().splitlines()
    *kept, third, fourth = command.output.read_bytes().splitlines()
    assert kept == stored and b"The" in third and b"The" in fourth
    assert not any("Zoë" in text or "Kim" in text for text in server.documents)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_format_1_job_goes_on_with_one_notice(command, server, begun, capsys, name):
    arguments = begun(name)
    assert command.run(*arguments) == 0
    assert NOTICE in capsys.readouterr().err
    assert_finished_with_the_stored_records(command, server)
    assert query(command, "PRAGMA user_version") == [(VERSION,)]
    assert command.run(*arguments) == 0
    assert NOTICE not in capsys.readouterr().err
    assert command.run(*arguments, "--instructions", "Other.") == 2


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("plain.jsonl", ["--instructions", "New."], "prompt (--instructions"),
        ("plain.jsonl", ["--schema", "nullable.json"], "another schema;"),
        ("instructed.csv", ["--instructions", ""], "prompt (--instructions"),
        ("instructed.csv", ["--chunk-tokens", 501], "--chunk-tokens"),
        ("plain.jsonl", ["--locale", "pl-PL"], "(--locale was not given)"),
        ("shown.jsonl", ["--shots", 1], "(--shots was not given)"),
        ("nullable.csv", ["--examples", "examples.jsonl"], "--examples"),
        ("shown.jsonl", ["--examples", "fewer.jsonl"], "--examples"),
        ("class-shown.csv", ["--examples", "fewer.jsonl"], "--examples"),
    ],
)
def test_a_format_1_job_is_refused_other_choices_and_left_as_it_was(command, begun, capsys, name, change, named):
    arguments = begun(name)
    Path("fewer.jsonl").write_bytes(Path("examples.jsonl").read_bytes().splitlines()[0])
    assert command.run(*arguments, *change) == 2
    assert named in capsys.readouterr().err
    assert command.output.read_bytes() == (FIXTURES / name).read_bytes()
    assert query(command, "PRAGMA user_version") == [(1,)]
    assert command.run(*arguments) == 0


@pytest.mark.parametrize(
    ("statement", "version"), [("INSERT", 1), ("PRAGMA user_version", 1), ("COMMIT", 1), ("SELECT", VERSION)]
)
def test_a_kill_during_the_migration_loses_nothing(command, server, begun, capsys, statement, version):
    arguments = begun("shown.jsonl")
    killed = subprocess.run([sys.executable, "-c", KILLED_AT, statement, "extract", *command.arguments(*arguments)])
    assert killed.returncode == 9
    assert query(command, "PRAGMA user_version") == [(version,)]
    assert command.run(*arguments, "--instructions", "Other.") == 2
    assert command.run(*arguments) == 0
    assert NOTICE in capsys.readouterr().err
    assert_finished_with_the_stored_records(command, server)


def test_another_wording_gives_a_notice_and_keeps_the_records(command, server, capsys):
    command.write_input("a")
    command.run()
    assert NOTICE not in capsys.readouterr().err
    query(command, "UPDATE settings SET value = 'of another release' WHERE name = 'wording'")
    command.write_input("ab")
    assert command.run() == 0
    assert NOTICE in capsys.readouterr().err
    assert command.echoes() == [("a", "a"), ("b", "b")] and server.documents.count("a") == 1


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        (["--instructions", "Old."], [], '(--instructions was "Old.")'),
        (["--locale", "en-GB"], ["--locale", "en-US"], '(--locale was "en'),
        ([], ["--thinking-token-budget", 0], "(--thinking-token-budget was not given)"),
        (["--chat-template-kwargs", '{"thinking": true}'], [], '(--chat-template-kwargs was {"thinking": true})'),
        ([], ["--chunk-tokens", 900], "(--chunk-tokens was not given)"),
        (["--examples", "x.jsonl"], ["--examples", "y.jsonl"], "(--examples changed)"),
    ],
)
def test_a_refusal_names_the_choice_that_changed(command, monkeypatch, capsys, before, after, named):
    monkeypatch.chdir(command.folder)
    for letter in "xy":
        Path(f"{letter}.jsonl").write_text(json.dumps({"text": letter, "value": {"echo": letter}}))
    command.write_input("a")
    assert (command.run(*before), command.run(*after), command.run(*before)) == (0, 2, 0)
    assert named in capsys.readouterr().err


def test_a_format_3_job_goes_on_with_its_verdict(command, server):
    fixtures = FIXTURES.with_name("format-3")
    shutil.copy(fixtures / "out.jsonl", command.folder)
    with closing(sqlite3.connect(f"{command.output}.state")) as db:
        db.executescript((fixtures / "out.jsonl.sql").read_text(encoding="utf-8"))
    command.write_input("abc")
    assert command.run() == 0 and server.documents == ["c"]
    assert command.output.read_bytes().startswith((fixtures / "out.jsonl").read_bytes())
    assert command.echoes()[1] == ("b", "corrected")
