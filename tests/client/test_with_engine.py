"""The clients and the command against the real engine, on a tiny random model."""

import asyncio
import pickle
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from structgen import AsyncClient, Client, Engine, RequestError, StructgenError, TruncatedError, Verbatim
from tests.server.live import SMALL, wait_until

ENDLESS = {"max_new_tokens": 500, "ignore_eos": True}


class Note(BaseModel):
    mood: Literal["calm", "cross"] | None
    urgent: bool


class Quote(BaseModel):
    words: Verbatim = Field(max_length=12)


@pytest.fixture(scope="module")
def engine(tiny_model_dir):
    with Engine(tiny_model_dir, context_length=512, **SMALL) as engine:
        yield engine


def running(engine):
    return engine.server_info()["internal_states"][0]["running"]


def test_generate_equals_the_engines_own(connect, engine):
    parameters = {"temperature": 0, "max_new_tokens": 5}
    client, expected = connect(engine), engine.generate("Hi", parameters)["text"]
    assert client.generate("Hi", parameters)["text"] == expected
    assert list(client.generate("Hi", parameters, stream=True))[-1]["text"] == expected


def test_errors_are_those_of_a_server(connect, engine):
    with pytest.raises(RequestError, match="strng") as caught:
        connect(engine).extract("a", {"type": "strng"})
    assert "json_schema" in caught.value.param
    with pytest.raises(TruncatedError):
        connect(engine).extract("a", Note, sampling_params={"max_new_tokens": 3})


def test_one_except_catches_a_refusal_from_a_client_and_from_the_engine(connect, engine):
    for caller in (connect(engine), engine):
        with pytest.raises(StructgenError) as caught:
            caller.generate("Hi", {"temperature": -1})
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert (error.status, error.param) == (400, "sampling_params.temperature")


def test_a_failure_that_is_no_refusal_has_no_status(tmp_path):
    for flags in ({"context_length": -1}, {}):  # A faulty flag, then a folder without a model.
        with pytest.raises(StructgenError) as caught:
            Engine(tmp_path, **flags)
        assert (caught.value.status, caught.value.param) == (0, None)


def test_records_come_with_field_reports(connect, engine):
    client = connect(engine)
    results = list(client.extract_many(["One.", "Two."], Note))
    assert [[report["pointer"] for report in result.fields] for result in results] == [["/mood", "/urgent"]] * 2
    assert all(isinstance(result.value, Note) and 0 < result.confidence < 1 for result in results)
    assert list(client.extract("One.", Note, stream=True))[-1].value == results[0].value


def test_offsets_slice_out_the_value_from_a_document_longer_than_the_context(connect, engine):
    document = " 猫が好き。🦊 The same phrase, the same phrase.\n" * 40
    result = connect(engine).extract(document, Quote)
    assert document[slice(*result.fields[0]["source_span"])] == result.value.words


def test_cancelling_an_async_call_aborts_its_request(engine):
    async def cancel_in_flight():
        async with AsyncClient(engine) as client:
            call = asyncio.create_task(client.generate("Hi", {**ENDLESS, "n": 512}))
            await asyncio.to_thread(wait_until, lambda: running(engine))
            call.cancel()
            await asyncio.wait([call])

    asyncio.run(cancel_in_flight())
    wait_until(lambda: not running(engine), timeout_s=20)


def test_interrupting_a_blocking_call_aborts_its_requests(engine, monkeypatch):
    aborted = []
    monkeypatch.setattr(engine, "abort", lambda rid, abort=engine.abort: aborted.append(abort(rid)))

    def documents():
        yield "Hi"
        wait_until(lambda: running(engine))
        raise KeyboardInterrupt

    with Client(engine) as client, pytest.raises(KeyboardInterrupt):
        list(client.extract_many(documents(), {"type": "string", "minLength": 100_000}))
    wait_until(lambda: aborted and not running(engine), timeout_s=20)


def test_the_command_needs_no_server(command, tiny_model_dir, capsys):
    command.write_schema(Note.model_json_schema())
    command.write_input("ab")
    assert command.run("--model", tiny_model_dir) == 0
    assert all(Note.model_validate(record["value"]) for record in command.records())
    assert command.run("--model", command.folder, "--overwrite") == 2
    assert str(command.folder) in capsys.readouterr().err
    assert command.run("--quantization", "int8", "--overwrite") == 2
    assert "--quantization needs --model" in capsys.readouterr().err
    assert len(command.records()) == 2
