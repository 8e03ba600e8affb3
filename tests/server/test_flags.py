"""The launch flags."""

import argparse
import dataclasses
import re
import socket
from pathlib import Path

import pytest

from structgen.cli import foreign_flags, serve
from structgen.cli.main import main
from structgen.engine.config import EngineConfig
from structgen.server.config import ServerConfig


def parse(line):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return parser.parse_args(line.split())


def test_flags_become_settings(monkeypatch):
    monkeypatch.setenv("STRUCTGEN_API_KEY", "from-env")
    line = '--model m --tp 2 --dp 3 --lora-paths a=x y --disable-radix-cache --preferred-sampling-params {"top_k":4}'
    engine, server = serve.read_configs(parse(f"{line} --chunked-prefill-size -1 --log-level WARNING"))
    assert (engine.model_path, engine.tp_size, engine.lora_paths) == ("m", 2, {"a": "x", "y": "y"})
    assert (engine.disable_radix_cache, engine.chunked_prefill_size) == (True, -1)
    assert engine.preferred_sampling_params == {"top_k": 4}
    assert (server.dp_size, server.api_key, server.log_level) == (3, "from-env", "warning")
    assert "from-env" not in repr(server)
    assert serve.read_configs(parse("other"))[0] == EngineConfig(model_path="other")


def test_quantization_takes_only_what_is_built(capsys):
    assert serve.read_configs(parse("--quantization INT8"))[0].quantization == "int8"
    with pytest.raises(SystemExit):
        parse("--quantization awq")
    assert "--quantization: invalid choice: 'awq'" in capsys.readouterr().err


def test_tuning_flags_get_a_notice():
    args = parse("--attention-backend fa3 --enable-metrics --pp-size 1 --enable-torch-compile")
    assert [notice.split()[0] for notice in foreign_flags.review(args)] == [
        "--attention-backend",
        "--enable-torch-compile",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--torchao-config int8wo", "--torchao-config: is not supported"),
        ("--nnodes 2", "--nnodes: is not supported"),
        ("--speculative-algorithm EAGLE", "--speculative-algorithm: is not supported"),
        ("--mem-fraction-static 1.5", "--mem-fraction-static: must be less than or equal to 1, got 1.5"),
        ("--page-size 24", "--page-size: must be a power of two"),
        ("--port 70000", "--port: must be less than or equal to 65535"),
        ("--lora-paths a=x a=y", "--lora-paths: the name 'a' is given twice"),
        ("--chat-template chatml", "--chat-template: is neither a Jinja template nor a readable file"),
        ("--chat-template {{unclosed", "--chat-template: is not a valid Jinja template"),
        ('--preferred-sampling-params {"top_p":2}', "--preferred-sampling-params.top_p: must be less than"),
        ("--allowed-media-dir no/such/folder", "--allowed-media-dir: no/such/folder is not a folder"),
    ],
)
def test_faulty_flag_stops_the_launch(capsys, line, message):
    assert main(["serve", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_help_and_manual_have_every_flag(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    flags = {"--" + f.name.replace("_", "-") for kind in (EngineConfig, ServerConfig) for f in dataclasses.fields(kind)}
    for text in (capsys.readouterr().out, (Path(__file__).parents[2] / "docs/serving.md").read_text()):
        assert flags <= set(re.findall(r"--[a-z-]+", text))


def test_busy_port(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--port", str(port)]) == 2
    assert capsys.readouterr().err.startswith(f"structgen serve: error: --port: {port} is already in use")
