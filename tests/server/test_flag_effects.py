"""From the command line to its effect, for the launch flags that no other test follows that far."""

import dataclasses
import json
import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
import transformers

from structgen.cli import serve
from structgen.engine.core.sizing import choose_sizes
from structgen.models import ModelError
from tests.models import tiny
from tests.server.live import live_server
from tests.server.openai.puppet import ADD, QUESTION
from tests.server.test_flags import parse

SMALL = "--port 0 --drain-timeout 0 --max-total-tokens 4096 --compile-workers 1 --compile-timeout 60"
SAMPLED = {"temperature": 1, "max_new_tokens": 8, "ignore_eos": True}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def launch(line, **processors):
    engine, server = serve.read_configs(parse(f"{line} {SMALL}"))
    flags = {**dataclasses.asdict(engine), **dataclasses.asdict(server), "logit_processors": processors}
    return live_server(engine.model_path, **flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model_dir):
    folder = tmp_path_factory.mktemp("flags")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model_dir)
    tiny.save_peft_adapter(base, folder / "adapter", r=2, target_modules=["v_proj"])
    return folder


@pytest.fixture(scope="module")
def pair(tiny_model_dir, folder):
    """A server without the flags and one with them. `turns` names the request of each drawn token, in order."""

    def noting(turns):
        return lambda logits, output_ids, params: turns.append(params["name"]) or logits

    common = f"{tiny_model_dir} --random-seed 1 --lora-paths a={folder}/adapter b={folder}/adapter"
    flags = f"--grammar-backend outlines --grammar-cache-dir {folder}/grammars --max-loras-per-batch 1"
    turns = [], []
    with (
        launch(common, note=noting(turns[0])) as plain,
        launch(f"{common} {flags} --tool-call-parser llama3 --host localhost", note=noting(turns[1])) as flagged,
    ):
        plain.turns, flagged.turns = turns
        for server in (plain, flagged):
            server.first_output = server.generate(text="a", sampling_params=SAMPLED)["output_ids"]
        yield plain, flagged


def test_grammar_backend(pair):
    plain, flagged = pair
    nested = {"type": "array", "items": {"$ref": "#"}}
    body = {"text": "a", "json_schema": nested, "sampling_params": {"max_new_tokens": 2}}
    assert plain.generate(**body)["text"].startswith("[")
    assert "outlines back end cannot enforce" in flagged.refusal(**body)["message"]


def test_grammar_cache_dir(pair, folder):
    def stored():
        return len(list((folder / "grammars").iterdir()))

    for server, added in zip(pair, (0, 1), strict=True):
        before = stored()
        assert server.generate(text="a", sampling_params={"regex": "yes|no"})["text"] in ("yes", "no")
        assert stored() - before == added


def test_max_loras_per_batch(pair):
    params = [{**SAMPLED, "max_new_tokens": 3, "custom_params": {"name": name}} for name in "ab"]
    for server in pair:
        server.generate(text=["x", "y"], lora_path=["a", "b"], custom_logit_processor="note", sampling_params=params)
    assert ["".join(server.turns) for server in pair] == ["ababab", "aaabbb"]


def test_host(pair):
    assert [server.http.base_url.host for server in pair] == ["127.0.0.1", "localhost"]


def test_tool_call_parser(pair):
    body = {"messages": QUESTION, "tools": [ADD], "tool_choice": "required", "max_tokens": 2, "logprobs": True}
    choices = [server.http.post("/v1/chat/completions", json=body).json()["choices"][0] for server in pair]
    hermes, llama = ("".join(entry["token"] for entry in choice["logprobs"]["content"]) for choice in choices)
    assert hermes.startswith("<t") and llama.startswith(("{", "<|"))  # Llama 3 may open with <|python_tag|>.


def test_random_seed(pair):
    assert pair[0].first_output == pair[1].first_output


def test_revision(tiny_model_dir, tmp_path, monkeypatch):
    """The Hub's cache holds two revisions of one model. Every file of the default one is broken."""
    repository = tmp_path / "models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("v2", "2" * 40), ("main", "1" * 40)):
        (repository / "refs" / branch).write_text(commit)
        shutil.copytree(tiny_model_dir, repository / "snapshots" / commit)
    for file in (repository / "snapshots" / ("1" * 40)).iterdir():
        file.write_text("broken")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="acme/tiny"), launch("acme/tiny"):
        pass
    with launch("acme/tiny --revision v2") as server:
        assert len(server.generate(text="a", sampling_params=SAMPLED)["output_ids"]) == 8


def test_trust_remote_code(tiny_model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = shutil.copytree(tiny_model_dir, tmp_path / "model")
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="custom code"), launch(model):
        pass
    with launch(f"{model} --trust-remote-code") as server:
        assert server.http.get("/model_info").json()["model_type"] == "own"
        assert len(server.generate(text="a", sampling_params=SAMPLED)["output_ids"]) == 8


@pytest.mark.parametrize(
    ("line", "graph_tokens"), [("", 2048), ("--cuda-graph-max-bs 24", 24), ("--disable-cuda-graph", 0)]
)
def test_cuda_graph_flags_bound_the_steps_that_are_captured(line, graph_tokens):
    model = SimpleNamespace(state_bytes=0, device=torch.device("cuda"), context_length=2048)
    assert choose_sizes(serve.read_configs(parse(line))[0], model).graph_tokens == graph_tokens
