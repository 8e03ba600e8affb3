import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import structgen_grammars.check.trial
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
        (["empty"], "holds no .json or"),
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
    monkeypatch.setattr(structgen_grammars.check.trial, "fuzz", fuzz)
    assert check("person.json", "--fuzz", "3", "--seed", "7", "--whitespace", "compact")[0] == 0
    grammar, count, seed = fuzz.call_args.args
    assert (grammar.lowered.constraint.whitespace, count, seed) == ("compact", 3, 7)


def test_no_model_library_is_loaded(check):
    program = "import sys; from structgen.cli.main import main; main(['check', 'person.json']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "llguidance" in loaded and not {"torch", "transformers", "xgrammar"} & set(loaded)


def test_a_grammar_is_tried_on_files_of_text_and_on_strings(check):
    write("sum.gbnf", 'root ::= root "+" term | term\nterm ::= [0-9]+ | "(" root ")"')
    write("good/a.txt", "1+(2+3)\r\n")
    write("bad.jsonl", '"1+(2"\n"1++2"\n')
    status, report = check("sum.gbnf", "--valid", "good", "--invalid", "bad.jsonl", "--fuzz", "10", "--json")
    [result] = report["schemas"]
    assert (status, result["kind"], result["fuzz"]["valid"]) == (0, "ebnf", 10)
    places = [
        one["rejection"] and (one["rejection"]["line"], one["rejection"]["column"]) for one in result["instances"]
    ]
    assert places == [None, (1, 5), (2, 3)]
    write("bad.jsonl", "[1]")
    assert check("sum.gbnf", "--invalid", "bad.jsonl")[1].startswith("structgen check: bad.jsonl:1: an instance")


def test_regexes_and_tags_get_examples_and_their_schemas_warnings(check):
    call = {"begin": "<f>", "schema": {"type": "integer", "maxmum": 3}, "end": "</f>"}
    write("tag.json", {"type": "structural_tag", "triggers": ["<f"], "structures": [call]})
    status, report = check("tag.json", "--regex", r"\d{3}", "--regex", "(", "--fuzz", "10", "--json")
    tag, digits, broken = report["schemas"]
    assert (status, tag["passed"], digits["passed"], broken["ok"]) == (1, True, True, False)
    assert "<f>" in tag["example"] and tag["warnings"][0]["pointer"] == "#/structures/0/schema/maxmum"
    assert tag["fuzz"]["valid"] == 10 and digits["example"].isdigit()
