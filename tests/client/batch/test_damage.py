"""A damaged state is named, and --overwrite leads out of it."""

import random

import pytest

from structgen.cli.main import main
from structgen.client.batch.damage import UnreadableStateError
from structgen.client.batch.journal import Journal

PAGE = 4096


@pytest.fixture
def state(command):
    command.write_input(f"text {n} " * 20 for n in range(12))
    assert command.run() == 0
    return command.folder / "out.jsonl.state"


def changed(content, at, new):
    return content[:at] + new + content[at + len(new) :]


HARMS = {
    "first page": lambda content: changed(content, 0, bytes(PAGE)),
    "last page": lambda content: changed(content, len(content) - PAGE, bytes(PAGE)),
    "cut short": lambda content: content[: 3 * PAGE],
    "a value": lambda content: content.replace(b'{"echo": "text 7', b'{"echo": "text 8'),
    "not UTF-8": lambda content: content.replace(b'"place"', b'"pl\xffce"'),
    "a column": lambda content: content.replace(b"status TEXT", b"statuz TEXT"),
    "the version": lambda content: changed(content, 60, b"\x01"),
    "read-only": lambda content: changed(content, 18, b"\x09"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_both_commands_name_it_and_overwrite_keeps_it_aside(command, state, capsys, harm):
    output = command.output.read_bytes()
    state.write_bytes(damaged := HARMS[harm](state.read_bytes()))
    capsys.readouterr()
    for run in (command.run, lambda: main(["review", str(command.output), "--export", "-"])):
        assert run() == 2
        message = capsys.readouterr().err
        assert str(state) in message and "damaged" in message and "--overwrite" in message
    assert command.output.read_bytes() == output
    assert command.run("--overwrite") == 0
    assert "kept as out.jsonl.state.damaged" in capsys.readouterr().err
    assert command.output.read_bytes() == output
    assert (command.folder / "out.jsonl.state.damaged").read_bytes() == damaged


def test_no_changed_byte_gives_a_wrong_record_or_another_error(state):
    def records():
        journal = Journal(state)
        try:
            return [(record.value, record.fields) for _, record, _ in journal.judged()]
        finally:
            journal.close()

    content, clean, refused, chance = state.read_bytes(), records(), 0, random.Random(0)
    for at in chance.sample([at for at, byte in enumerate(content) if byte], 200):
        state.write_bytes(changed(content, at, bytes([content[at] ^ chance.randint(1, 255)])))
        try:
            assert records() == clean
        except UnreadableStateError:
            refused += 1
    assert refused > 100


def test_what_was_kept_aside_is_no_document(command):
    (command.folder / "note.txt").write_text("words")
    for _ in range(2):
        (command.folder / "out.jsonl.state").write_bytes(b"rubbish" * 99)
        assert command.run("--overwrite", source=".") == 0
    assert command.run(source=".") == 0 and command.echoes() == [("note.txt", "words")]
    assert len(list(command.folder.glob("*.damaged*"))) == 2
