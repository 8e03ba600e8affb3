import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import structgen_grammars.check
from structgen.cli.main import main

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name"],
}


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write("person.json", SCHEMA)

    def run(*words):
        status = main(["check", *words])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


def write(name, value, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(value if isinstance(value, str) else json.dumps(value, indent=2), encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_enforced_schema_passes_with_an_example(check, encoding):
    write("person.json", SCHEMA, encoding)
    status, text = check("person.json", "--fuzz", "5")
    assert status == 0
    assert 'example: {"name": "example", "age": 1}' in text and "fuzz: 5 valid, 0 failed" in text


def test_a_folder_is_checked_to_its_end(check):
    write("more/bad.json", {"type": "strng"})
    write("more/broken.json", "{")
    write(".hidden/skipped.json", "{")
    status, document = check(".", "--json")
    assert (status, document["ok"]) == (1, False)
    assert {entry["name"]: entry["ok"] for entry in document["schemas"]} == {
        "more/bad.json": False,
        "more/broken.json": False,
        "person.json": True,
    }
    assert "error: #/type: " in check(".")[1]


def test_warnings_fail_only_when_strict(check):
    write("person.json", SCHEMA | {"\x1b[2Jrequird": []})
    status, text = check("person.json")
    assert status == 0 and "warning: #/\\u001b[2Jrequird" in text and "\x1b" not in text
    assert check("person.json", "--strict")[0] == 1


def test_instances(check):
    write("good/extra.json", {"name": "a", "city": "b"})
    write("bad.jsonl", '{"name": 1}\n\n{"name": "猫", "age": "x"}\n')
    status, text = check(".", "--valid", "good", "--invalid", "bad.jsonl")
    assert status == 0
    assert (
        "ok: bad.jsonl:3:22: rejected at '\"'\n" + '    {"name": "猫", "age": "x"}\n' + " " * 26 + "^ expected" in text
    )
    status, document = check("person.json", "--invalid", "good", "--valid", "bad.jsonl", "--json")
    assert status == 1
    assert [verdict["passed"] for verdict in document["schemas"][0]["instances"]] == [False] * 3


def test_a_chosen_option_applies_to_instances(check):
    write("extra.json", {"name": "a", "city": "b"})
    status, text = check("person.json", "--valid", "extra.json", "--no-extra-keys")
    assert status == 1 and "The schema admits this value" in text


def test_a_class(check):
    write("shop_models.py", "import pydantic\nprint('hello')\nclass Item(pydantic.BaseModel):\n    price: float\n")
    status, document = check("shop_models:Item", "--json")
    assert (status, document["schemas"][0]["example"]) == (0, {"price": 1})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.json"], "absent.json: No such file"),
        (["absent_module:Item"], "No module named"),
        (["empty"], "holds no .json file"),
        (["person.json", "--valid", "absent.json"], "absent.json: No such file"),
        (["person.json", "person.json", "--valid", "person.json"], "need one schema"),
    ],
)
def test_unusable_input(check, words, message):
    Path("empty").mkdir()
    status, text = check(*words)
    assert status == 2 and message in text


def test_a_forced_back_end_refuses_what_it_cannot_enforce(check):
    write("nested.json", {"type": "array", "items": {"$ref": "#"}})
    assert check("nested.json")[0] == 0
    status, text = check("nested.json", "--grammar-backend", "outlines")
    assert status == 1 and "outlines back end cannot enforce" in text


def test_key_order_decides_which_instances_pass(check):
    write("ada.json", {"age": 36, "name": "Ada"})
    statuses = [check("person.json", "--valid", "ada.json", "--key-order", order)[0] for order in ("any", "schema")]
    assert statuses == [0, 1]


def test_whitespace_and_seed_reach_the_fuzzer(check, monkeypatch):
    """They change which outputs are drawn, and the command only counts those."""
    fuzz = Mock(wraps=structgen_grammars.check.fuzz)
    monkeypatch.setattr(structgen_grammars.check, "fuzz", fuzz)
    assert check("person.json", "--fuzz", "3", "--seed", "7", "--whitespace", "compact")[0] == 0
    grammar, count, seed = fuzz.call_args.args
    assert (grammar.lowered.constraint.whitespace, count, seed) == ("compact", 3, 7)


def test_no_model_library_is_loaded(check):
    program = "import sys; from structgen.cli.main import main; main(['check', 'person.json']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "llguidance" in loaded and not {"torch", "transformers", "xgrammar"} & set(loaded)
