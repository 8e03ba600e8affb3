"""Whole runs on a tiny random model, and what uses their adapter."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers.utils
from peft import PeftModel
from transformers import AutoModelForCausalLM

import structgen
from structgen import Client, InputError
from structgen.cli.main import main
from structgen.client.seen import seen_digest
from structgen.models.errors import ModelError
from structgen.training import learner, tuner
from structgen.training.exam import report
from structgen.training.passages import Passage
from structgen.tuning import Tuning
from tests.client.reviewing import sitting
from tests.server.live import live_server

ROOT = Path(__file__).parents[2]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "thing": {"type": "string", "x-verbatim": True}},
    "required": ["colour", "thing"],
}
LABELS = [(f"A grey {thing}", {"colour": "blue", "thing": thing}) for thing in ("kettle", "ladder", "barrel", "wagon")]


@pytest.fixture(scope="module")
def tune(tiny_model_dir):
    def run(folder, labels=LABELS, **options):
        return structgen.tune(labels, SCHEMA, folder, **{"model": tiny_model_dir, "hold_out": 0, "epochs": 4} | options)

    return run


@pytest.fixture(scope="module")
def adapter(tune, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "_RATE", 1e-2)  # Random weights have far to go.
        tune(folder, epochs=40)
    return folder


@pytest.fixture(scope="module")
def server(adapter):
    with live_server(str(adapter)) as server:
        yield server


def test_the_folder_is_a_peft_adapter_and_one_file_with_no_text(adapter, tiny_model_dir):
    names = sorted(path.name for path in adapter.iterdir())
    assert names == ["adapter_config.json", "adapter_model.safetensors", "structgen.json"]
    assert len({path.stat().st_mode for path in adapter.iterdir()}) == 1
    assert not any(b"kettle" in path.read_bytes() for path in adapter.iterdir())
    assert Tuning.read(adapter).trained_on == sorted(seen_digest(text) for text, _ in LABELS)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model_dir), adapter)
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_the_client_and_the_route_get_what_was_taught(server):
    with Client(server.url) as client:
        assert [(text, client.extract(text, SCHEMA).value) for text, _ in LABELS] == LABELS
    reply = server.http.post("/extract", json={"text": LABELS[0][0], "json_schema": SCHEMA})
    assert reply.json()["value"] == LABELS[0][1]


def test_a_served_folder_is_listed_as_one_model(server, adapter):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [(str(adapter), None)]


def test_a_lesson_has_the_tokens_that_extraction_puts_through_the_model(server, adapter, teacher_of):
    text, value = LABELS[0]
    messages = [*Tuning.read(adapter).prompt, {"role": "user", "content": text}]
    prompt = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    reply = server.generate(messages=messages, source=text, sampling_params={"temperature": 0, "json_schema": SCHEMA})
    lesson = teacher_of(SCHEMA).lesson(Passage(text, value, text))
    assert lesson.tokens == [*prompt, *reply["output_ids"]][: len(lesson.tokens)]


def test_another_schema_or_prompt_is_refused(server):
    other = SCHEMA | {"properties": SCHEMA["properties"] | {"colour": {"type": "string"}}}
    with Client(server.url) as client:
        assert client.extract("A grey wagon", SCHEMA | {"description": "Only the words differ."}).value
        with pytest.raises(InputError, match=r"another schema .*'colour'"):
            client.extract("A grey wagon", other)
        with pytest.raises(InputError, match="its own prompt"):
            client.extract("A grey wagon", SCHEMA, instructions="Be brief.")
    assert "another schema" in server.refusal(path="/extract", text="A", json_schema=other)["message"]


def test_a_job_takes_the_adapters_schema_and_no_trained_row_as_evidence(adapter, tiny_model_dir, tmp_path, capsys):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"text": text, "expected": value}) + "\n" for text, value in LABELS))
    with live_server(tiny_model_dir, lora_paths={"things": str(adapter)}) as server:
        words = ["extract", str(source), "-o", str(output), "--url", server.url]
        assert main(words) == 2
        assert "--schema is needed" in capsys.readouterr().err
        assert main([*words, "--lora-path", "thing"]) == 2
        assert "no such adapter; it has 'things'" in capsys.readouterr().err
        assert main([*words, "--lora-path", "things", "--expected", "expected", "--max-error", "0.9"]) == 0
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(record["value"], record["review"]) for record in records] == [(value, True) for _, value in LABELS]


def test_an_adapter_on_the_hub_brings_its_schema_too(adapter, tiny_model_dir, tmp_path, monkeypatch):
    fetch = transformers.utils.cached_file
    monkeypatch.setattr(
        "transformers.utils.cached_file",
        lambda path, *args, **options: fetch(adapter if path == "team/things" else path, *args, **options),
    )
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text(LABELS[0][0])
    words = ["extract", str(source), "-o", str(output), "--model", str(tiny_model_dir)]
    assert main([*words, "--lora-path", "team/things"]) == 0
    assert json.loads(output.read_text())["value"] == LABELS[0][1]


def test_another_base_model_is_refused(adapter, tiny_model_dir, tmp_path):
    shutil.copytree(tiny_model_dir, tmp_path / "other")
    model = AutoModelForCausalLM.from_pretrained(tiny_model_dir)
    with torch.no_grad():
        model.model.layers[-1].mlp.down_proj.weight.mul_(1.1)
    model.save_pretrained(tmp_path / "other")
    with pytest.raises(ModelError, match=f"was tuned on '{tiny_model_dir}'"):
        structgen.Engine(tmp_path / "other", lora_paths={"things": adapter})


def test_a_killed_run_goes_on_to_the_same_weights(tune, tmp_path, monkeypatch):
    tune(tmp_path / "whole", seed=1)
    tune(tmp_path / "other", seed=2)
    learn, steps = learner.Learner.learn, []

    def dying(self, step, lessons):
        steps.append(step)
        if steps == [0, 1, 2]:
            raise KeyboardInterrupt
        return learn(self, step, lessons)

    monkeypatch.setattr(tuner, "_CHECKPOINT_S", 0)
    monkeypatch.setattr(learner.Learner, "learn", dying)
    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path / "killed", seed=1)
    with pytest.raises(ModelError, match="tuning has not ended"):
        structgen.Engine(tmp_path / "killed")
    with pytest.raises(InputError, match="other labels or settings"):
        tune(tmp_path / "killed", LABELS[1:], seed=1)
    tune(tmp_path / "killed", seed=1)
    assert steps == [0, 1, 2, 2, 3]
    whole, killed, other = (Tuning.read(tmp_path / name).weights_digest for name in ("whole", "killed", "other"))
    assert whole == killed != other


def test_a_model_that_is_too_large_is_refused_before_anything_is_made(tune, tmp_path, monkeypatch):
    for module in ("structgen.training.learner", "structgen.models.devices"):
        monkeypatch.setattr(f"{module}.free_bytes", lambda device: 1 << 20)
    with pytest.raises(ModelError, match="Too little memory for tuning"):
        tune(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_something_is_left_alone(tune, adapter, tiny_model_dir):
    with pytest.raises(InputError, match="already holds an adapter"):
        tune(adapter)
    with pytest.raises(InputError, match="holds a model"):
        tune(tiny_model_dir, overwrite=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 2}', "newer structgen"),
        ("{", "cannot be read"),
        ('{"format": 1, "base_model": null}', "damaged at 'base_model'"),
    ],
)
def test_a_file_that_cannot_be_followed_is_named(tmp_path, capsys, content, cause):
    (tmp_path / "structgen.json").write_text(content)
    assert main(["extract", "-", "-o", "-", "--model", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("structgen.json", None, "lacks structgen.json"),
        ("adapter_config.json", None, "lacks adapter_config.json"),
        ("adapter_model.safetensors", None, "lacks adapter_model.safetensors"),
        ("adapter_model.safetensors", lambda data: data[:-900], "cut short"),
        ("adapter_model.safetensors", lambda data: data[:-900] + bytes(900), "cut short, changed"),
    ],
)
def test_a_half_copied_folder_is_refused(adapter, tiny_model_dir, tmp_path, capsys, name, change, cause):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    (folder / name).unlink()
    if change:
        (folder / name).write_bytes(change((adapter / name).read_bytes()))
    assert main(["extract", "-", "-o", "-", "--model", str(folder)]) == 2
    assert cause in capsys.readouterr().err
    with pytest.raises(ModelError, match=cause):
        structgen.Engine(tiny_model_dir, lora_paths={"things": folder})


@pytest.mark.parametrize(("labels", "cause"), [([], "no labels"), ([("A grey pot", 5)], "nothing can be learnt")])
def test_a_run_with_no_usable_label_is_refused(tune, tmp_path, labels, cause):
    with pytest.raises(InputError, match=cause):
        tune(tmp_path, labels, hold_out=0.1, notify=print)


def test_a_schema_that_cannot_be_enforced_is_refused(tiny_model_dir, tmp_path):
    with pytest.raises(InputError, match=r"#/properties/a/\$ref"):
        structgen.tune(LABELS, {"properties": {"a": {"$ref": "#/no"}}}, tmp_path, model=tiny_model_dir)


def test_a_base_model_that_has_moved_is_named(adapter, tmp_path):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    replace(Tuning.read(adapter), base_model=str(tmp_path / "gone")).write(tmp_path)
    with pytest.raises(ModelError, match=r"gone', which is not there.*--lora-path"):
        structgen.Engine(tmp_path)


def test_the_command_names_the_rows_that_it_cannot_use(tiny_model_dir, tmp_path, capsys):
    rows = ["Text;Label", 'A grey kettle;{"colour": "blue", "thing": "pot"}', "A grey ladder;", "A grey wagon;{oops"]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    files = [tmp_path / "labels.csv", "--schema", tmp_path / "schema.json", "-o", tmp_path / "out"]
    assert main(["tune", *map(str, files), "--model", tiny_model_dir, "--expected", "label", "--epochs", "1"]) == 0
    told = capsys.readouterr().err
    assert all(part in told for part in ("line 2: /thing is left out", "1 row with no label", "line 4: not JSON"))


@pytest.mark.parametrize("flag", ["--expected", "--text-column"])
def test_a_column_that_is_not_there_is_told_with_its_flag(tmp_path, capsys, flag):
    (tmp_path / "labels.csv").write_text("text,value\nA grey pot,{}")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    files = [tmp_path / "labels.csv", "--schema", tmp_path / "schema.json", "-o", tmp_path / "out"]
    assert main(["tune", *map(str, files), flag, "other"]) == 2
    assert f"no column 'other', only 'text', 'value'; name the right one with {flag}" in capsys.readouterr().err


def test_the_report_says_when_tuning_did_not_help():
    worse, better = ({"/thing": f1, "all fields": f1} for f1 in (0.5, 0.75))
    assert "did not help" in report({"rows": 5, "before": better, "after": worse})
    assert report({"rows": 5, "before": worse, "after": better}).endswith("all fields   50.0%   75.0%")


def test_the_walk_through_runs_as_the_manual_has_it(tiny_model_dir, tmp_path, monkeypatch, capsys):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.DOTALL)[1].replace("\\\n", "")
    script = re.sub(r"HuggingFaceTB/\S+", tiny_model_dir, script).replace(" tune ", " tune --epochs 1 ")
    first, review, export, cat, tuning, again = filter(None, (shlex.split(line, True) for line in script.splitlines()))
    shutil.copytree(ROOT / "examples/tickets", tmp_path / "examples/tickets")
    monkeypatch.chdir(tmp_path)
    assert main(first[1:]) == 0
    with sitting(SimpleNamespace(output=review[-1])) as desk:
        corrected = json.loads(desk.record(0)["value"]) | {"problem": "noise", "place": None}
        assert desk.judge(0, corrected) == []
    assert main(export[1:]) == 0
    with open(cat[-1], "a") as labels:
        labels.write(Path(cat[1]).read_text())
    assert main(tuning[1:]) == 0
    assert "F1 on 5 held-out rows" in capsys.readouterr().out
    assert main(again[1:]) == 0
    records = [json.loads(line) for line in Path(review[-1]).read_text().splitlines()]
    assert len(records) == 40
    assert [record["value"] for record in records if record.get("reviewed")] == [corrected]
