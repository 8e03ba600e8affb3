"""`Engine`, as a Python program uses it."""

import asyncio
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from structgen import Engine
from structgen.engine.errors import ConfigError, RequestError, UnavailableError
from structgen.models import ModelError
from structgen_grammars import vocabulary
from structgen_kernels.linear_int8 import has_int8_products
from tests.server.live import SMALL, wait_until
from tests.server.scripted import PROCESSORS, slow

GREEDY = {"temperature": 0, "max_new_tokens": 5}


@pytest.fixture(scope="module")
def engine(tiny_model_dir):
    with Engine(Path(tiny_model_dir), logit_processors=PROCESSORS, **SMALL) as engine:
        yield engine


def in_flight(engine):
    return engine.server_info()["internal_states"][0]["in_flight"]


@pytest.mark.skipif(not has_int8_products(), reason="needs an x86 processor")
def test_an_int8_engine_reads_its_vocabulary_once_and_keeps_to_a_grammar(tiny_model_dir, monkeypatch):
    build = Mock(wraps=vocabulary.LLTokenizer)
    monkeypatch.setattr(vocabulary, "LLTokenizer", build)
    with Engine(tiny_model_dir, quantization="int8", device="cpu", **SMALL) as engine:
        assert engine.generate("Well?", GREEDY | {"regex": "yes|no"})["text"] in ("yes", "no")
        assert json.loads(json.dumps(engine.server_info()))["quantization"] == "int8"
    assert build.call_count == 1


def test_threads_get_what_they_would_alone(engine):
    prompts = [f"Prompt {number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        together = [reply["text"] for reply in pool.map(lambda prompt: engine.generate(prompt, GREEDY), prompts)]
    assert together == [reply["text"] for reply in engine.generate(prompts, GREEDY)]


def test_inside_a_running_loop(engine):
    async def cell():
        return engine.generate("a", {"json_schema": {"type": "boolean"}})

    assert json.loads(asyncio.run(cell())["text"]) in (True, False)


def test_stream(engine):
    events = list(engine.generate("a", GREEDY, stream=True))
    assert [len(event["output_ids"]) for event in events] == [1, 2, 3, 4, 5]
    assert events[-1]["text"] == engine.generate("a", GREEDY)["text"]


def test_closing_or_dropping_a_stream_aborts_it(engine):
    closed, dropped = engine.generate(**slow(stream=True)), engine.generate(**slow(stream=True))
    assert next(closed)["output_ids"]
    closed.close()
    assert (in_flight(engine), list(closed)) == (1, [])
    del dropped
    assert in_flight(engine) == 0


def test_a_reader_far_behind_gets_fewer_events_and_all_the_text(engine):
    params = {"max_new_tokens": 24, "n": 16, "ignore_eos": True, "temperature": 0}
    stream = engine.generate("a", params, stream=True)
    wait_until(lambda: in_flight(engine) == 0)
    events = list(stream)
    assert len(events) < 300
    last = {event["index"]: event["text"] for event in events}
    assert last == dict.fromkeys(range(16), engine.generate("a", params | {"n": 1})["text"])


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"text": "a", "sampling_params": {"top_p": float("nan")}}, "sampling_params.top_p"),
        ({"text": "a", "sampling_params": {"json_schema": {"enum": {1}}}}, "sampling_params.json_schema"),
        ({"text": "a\ud800"}, "text"),
        ({"text": "a", "max_new_tokens": 3}, "max_new_tokens"),
        ({"text": "a", "straem": True}, "straem"),
    ],
)
def test_bad_request(engine, arguments, param):
    with pytest.raises(RequestError) as caught:
        engine.generate(**arguments)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.param, copy.status, str(copy)) == (param, 400, str(caught.value))


def test_apply_model_and_the_small_methods(engine):
    assert engine.apply_model(lambda model: model.config.hidden_size) == [32]
    with pytest.raises(ZeroDivisionError):
        engine.apply_model(lambda model: 1 / 0)
    with pytest.raises(RuntimeError, match="engine's own thread"):
        engine.apply_model(lambda model: engine.generate("a"))
    engine.flush_cache()
    assert engine.detokenize(engine.tokenize("a b")["tokens"]) == {"text": "a b"}
    assert engine.model_info()["max_model_len"] == 2048


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_runing_requests": 2}, "did you mean max_running_requests?"),
        ({"max_running_requests": 0}, "max_running_requests: must be greater than or equal to 1, got 0"),
        ({"disable_radix_cache": "no"}, "disable_radix_cache: must be true or false"),
        ({"dtype": "int8"}, "dtype: must be 'auto'"),
        ({"chunked_prefill_size": 0}, "must be -1 or at least 1"),
        ({"preferred_sampling_params": {"regex": "a"}}, "a constraint belongs in the request"),
    ],
)
def test_bad_flag(flags, message):
    with pytest.raises(ConfigError) as caught:
        Engine("model", **flags)
    assert message in str(caught.value)


def test_model_that_cannot_load(tmp_path):
    with pytest.raises(ModelError, match=tmp_path.name):
        Engine(tmp_path)


def test_time_limit_then_close_with_a_call_in_flight(tiny_model_dir):
    before = set(threading.enumerate())
    engine = Engine(tiny_model_dir, logit_processors=PROCESSORS, request_timeout=1, **SMALL)
    with pytest.raises(UnavailableError, match="--request-timeout"):
        engine.generate(**slow())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, **slow())
        wait_until(lambda: in_flight(engine))
        engine.close()
        assert isinstance(call.exception(), UnavailableError)
    engine.close()
    with pytest.raises(UnavailableError, match="closed"):
        engine.generate("a")
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_script_with_no_guard_and_no_close(tiny_model_dir, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from structgen import Engine\n"
        f"engine = Engine({tiny_model_dir!r}, **{SMALL!r})\n"
        "print(engine.generate('a', {'regex': 'done'})['text'])\n"
        "unread = engine.generate('a', {'max_new_tokens': 2000, 'ignore_eos': True}, stream=True)\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=280)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
    assert "Traceback" not in result.stderr
