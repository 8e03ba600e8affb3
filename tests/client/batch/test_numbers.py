"""No digit is lost between the model, the state, the output and the score."""

import csv

import pytest

from tests.client.fake_server import document_of, reply

LONG = "12345678901234567.890123456789"
RECORD = f'{{"total": 1234.50, "parts": [{LONG}, 1e400, 123456789012345678901234567890]}}'


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_numbers_are_written_as_the_model_wrote_them_also_from_the_state(command, server, name):
    server.answer = lambda body: reply(RECORD)
    command.output = command.folder / name
    command.write_schema({"properties": {"total": {}, "parts": {}}})
    command.write_input("a")
    for _ in range(2):
        assert command.run() == 0
        line = command.output.read_text(encoding="utf-8").splitlines()[-1]
        if name == "out.csv":
            _, total, parts, *_ = next(csv.reader([line]))
            line = f'{{"total": {total}, "parts": {parts}}}'
        assert RECORD in line


@pytest.mark.parametrize(
    ("kind", "written", "expected", "is_right"),
    [
        ("number", LONG, LONG + "0", True),
        ("number", LONG, LONG + "1", False),
        ("number", "0.1", "1e-1", True),
        (["number", "string"], '"38.60"', "38.6", True),
        (["number", "string"], '"38.60"', '"38.6"', True),
        (["number", "string"], f'"{LONG}"', LONG + "1", False),
        ("string", '"1.10"', '"1.1"', False),
    ],
)
def test_the_score_counts_every_digit(command, server, capsys, kind, written, expected, is_right):
    server.answer = lambda body: reply(f'{{"n": {written}}}')
    command.write_schema({"properties": {"n": {"type": kind}}})
    (command.folder / "in.jsonl").write_text(f'{{"text": "a", "gold": {{"n": {expected}}}}}\n')
    assert command.run("--expected", "gold") == 0
    assert f"  {is_right:d}/1" in capsys.readouterr().out


def test_ids_that_differ_beyond_a_float_stay_apart(command, server):
    ids = [10**22 + 1, 10**22 + 2]
    (command.folder / "in.jsonl").write_text("".join(f'{{"id": {n}.0, "text": "a"}}\n' for n in ids))
    assert command.run() == 0
    assert [record["id"] for record in command.records()] == ids


def test_half_a_surrogate_pair_is_stored(command, server):
    server.answer = lambda body: reply(f'{{"echo": "{document_of(body)}\\ud800"}}')
    command.write_input("a")
    assert command.run() == 0
    assert command.echoes() == [("a", "a\ud800")]


def test_a_decimal_of_a_class_keeps_its_digits_and_is_scored_as_a_number(command, server, monkeypatch, capsys):
    monkeypatch.syspath_prepend(command.folder)
    (command.folder / "exact_model.py").write_text(
        "import decimal, pydantic\nclass Sum(pydantic.BaseModel):\n    n: decimal.Decimal\n"
    )
    server.answer = lambda body: reply(f'{{"n": {LONG}0}}')
    (command.folder / "in.jsonl").write_text(f'{{"text": "a", "gold": {{"n": {LONG}}}}}\n')
    assert command.run("--schema", "exact_model:Sum", "--expected", "gold") == 0
    assert command.records()[0]["value"] == {"n": f"{LONG}0"}
    assert "  1/1" in capsys.readouterr().out
