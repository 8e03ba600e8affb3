"""POST /extract, against a tiny model and against a backend with scripted answers."""

import asyncio
import base64
import json

import httpx
import jsonschema
import pytest

from structgen import Client
from structgen.client.base_client import DEFAULT_CONCURRENCY
from structgen.client.extract.extraction import ExtractOptions
from structgen.client.extract.result import FieldReport
from structgen.engine.errors import RequestError, UnavailableError
from structgen.server.app import create_app
from structgen.server.config import ServerConfig
from structgen.server.extract.workers import Worker
from tests.client.fake_server import SCHEMA as ECHO
from tests.client.fake_server import FakeServer, count_tokens, document_of, echo, is_probe, reply
from tests.server.live import events_of, wait_until

TEXT = "Kenji Mori 🦊 ordered 40 notebooks. "
SCHEMA = {
    "type": "object",
    "properties": {"who": {"type": "string", "maxLength": 12, "x-verbatim": True}, "paid": {"type": "boolean"}},
    "required": ["who", "paid"],
}
# A value for each of the client's options, other than its default.
OPTIONS = {
    "instructions": "Be exact.",
    "examples": [("shown", {"echo": "shown"})],
    "sampling_params": {"temperature": 0.5, "max_new_tokens": 99},
    "shots": 1,
    "locale": "en-GB",
    "chunk_tokens": 40,
    "lora_path": "mine",
    "chat_template_kwargs": {"enable_thinking": True},
    "thinking_token_budget": 7,
}


class ScriptedBackend:
    def __init__(self, answer=echo):
        self.answer, self.bodies = answer, []

    async def model_info(self):
        return {"max_model_len": 100_000}

    async def tokenize(self, body):
        return {"count": count_tokens(body["messages"])}

    async def generate(self, body, options):
        if is_probe(body):
            answer = reply({})
        else:
            self.bodies.append(body)
            answer = self.answer(body)
        answer["meta_info"]["id"] = "one"
        return self._events(answer) if body.get("stream") else answer

    async def _events(self, answer):
        yield {"text": answer["text"][:12], "meta_info": {"id": "one", "finish_reason": None}}
        yield answer


def post(backend, flags=None, headers=None, **body):
    async def send():
        transport = httpx.ASGITransport(create_app(backend, ServerConfig(**flags or {})))
        async with httpx.AsyncClient(transport=transport, base_url="http://app", headers=headers) as http:
            return await http.post("/extract", json={"text": "a", "json_schema": ECHO, **body})

    return asyncio.run(send())


@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 30}])
def test_it_gives_what_the_client_gives_streamed_or_not(served, options):
    text = TEXT * 5
    with Client(served.url) as client:
        result = client.extract(text, SCHEMA, **options)
    body = {"text": text, "json_schema": SCHEMA, **options}
    whole = served.http.post("/extract", json=body).json()
    *early, last = events_of(
        served.http.post("/extract", json=body | {"stream": True, "json_schema": json.dumps(SCHEMA)})
    )
    assert early and all(event["partial"] and not event["fields"] for event in early)
    for answer in (whole, last):
        assert (answer["value"], answer["text"], answer["partial"]) == (result.value, result.text, False)
        assert answer["confidence"] == pytest.approx(result.confidence, rel=1e-2)
        assert text[slice(*answer["fields"][0]["source_span"])] == answer["value"]["who"]


def test_every_option_of_the_client_is_taken_and_has_its_effect():
    assert OPTIONS.keys() == ExtractOptions.__annotations__.keys() - {"validation_retries"}
    backend, server, text = ScriptedBackend(), FakeServer(), TEXT * 20
    with Client("http://fake", transport=server.transport) as client:
        result = client.extract(text, ECHO, images=[], **OPTIONS)
    assert post(backend, text=text, **OPTIONS).json()["value"] == result.value
    assert sorted(backend.bodies, key=str) == sorted(server.bodies, key=str) and len(backend.bodies) > 1
    first = backend.bodies[0]
    assert (first["chat_template_kwargs"], first["sampling_params"]["thinking_token_budget"]) == (
        {"enable_thinking": True},
        7,
    )


def test_examples_may_be_objects_or_pairs():
    first, second = ScriptedBackend(), ScriptedBackend()
    post(first, examples=[{"text": "shown", "value": {"echo": "x"}}])
    post(second, examples=[["shown", {"echo": "x"}]])
    assert first.bodies == second.bodies and "shown" in str(first.bodies)


@pytest.mark.parametrize("stream", [False, True])
def test_no_digit_is_lost_and_an_event_is_one_line(stream):
    backend = ScriptedBackend(lambda body: reply('[1234.50,\n 0.12345678901234567890123, "\\ud800"]'))
    response = post(backend, json_schema={}, stream=stream)
    assert '"value":[1234.50, 0.12345678901234567890123, "\\ud800"]' in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"json_schema": None}, "json_schema", "is required"),
        ({"json_schema": {"type": "strng"}}, "json_schema", "strng"),
        ({"json_schema": "{"}, "json_schema", "is not valid JSON"),
        ({"json_schema": '{"items": ' * 700 + "{}" + "}" * 700}, "json_schema", "deep"),
        ({"text": " "}, None, "the document is empty"),
        ({"text": ["a"]}, "text", "must be a string"),
        ({"instruction": "x"}, "instruction", "did you mean instructions?"),
        ({"examples": [{"text": "a"}]}, "examples[0].value", "is required"),
        ({"examples": [{"text": "a", "value": 1}]}, None, "example 1 does not fit"),
        ({"sampling_params": {"n": 2}}, None, "sampling_params.n cannot be set"),
        ({"sampling_params": {"top_p": 2}}, "sampling_params.top_p", "less than or equal to 1"),
        ({"validation_retries": 1}, "validation_retries", "has no effect here"),
        ({"shots": 1000}, "shots", "less than or equal to 64"),
        ({"locale": "nowhere"}, None, "locale"),
        ({"lora_path": "none"}, "lora_path", "none"),
    ],
)
def test_bad_input_is_a_400_that_names_it(served, body, param, message, stream):
    error = served.refusal(path="/extract", **{"text": TEXT, "json_schema": SCHEMA, "stream": stream, **body})
    assert error["param"] == param and message in error["message"]


def test_a_refused_schema_keeps_its_pointer(served):
    error = served.refusal(path="/extract", text=TEXT, json_schema={"properties": {"a": {"type": "strng"}}})
    assert error["kind"] == "InvalidSchemaError" and "/properties/a" in error["pointer"]


def test_a_record_that_is_cut_off_is_an_error_that_holds_it(served):
    body = {"text": TEXT, "json_schema": SCHEMA, "sampling_params": {"max_new_tokens": 6}}
    error = served.refusal(path="/extract", **body)
    assert error["kind"] == "TruncatedError" and error["text"].startswith('{"who"')
    assert events_of(served.http.post("/extract", json=body | {"stream": True}))[-1] == {"error": error}


def test_a_chunk_that_fails_leaves_the_record_of_the_others():
    def answer(body):
        if "Bad" in document_of(body):
            raise RequestError("no piece of it fits", "source")
        return reply({"echo": "good"})

    error = post(ScriptedBackend(answer), text="Bad. " + TEXT * 9, chunk_tokens=40).json()["error"]
    assert (error["code"], error["param"], error["partial_text"]) == (400, "text", '{"echo": "good"}')
    assert [start for start, _ in error["failed_spans"]] == [0] and "no piece of it fits" in error["message"]


@pytest.mark.parametrize("is_abort", [False, True])
def test_an_overload_or_an_abort_ends_the_document_at_once(is_abort):
    def answer(body):
        if is_abort:
            return reply("{", finish="abort")
        raise UnavailableError("overloaded")

    backend = ScriptedBackend(answer)
    response = post(backend, text=TEXT * 200, chunk_tokens=40)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert len(backend.bodies) <= DEFAULT_CONCURRENCY


def test_chunks_are_read_side_by_side():
    class Gathering(ScriptedBackend):
        together, arrived = asyncio.Event(), 0

        async def generate(self, body, options):
            self.arrived += not is_probe(body)
            if self.arrived == DEFAULT_CONCURRENCY:
                self.together.set()
            if self.arrived:
                await asyncio.wait_for(self.together.wait(), 60)
            return await super().generate(body, options)

    assert post(Gathering(), text=TEXT * 200, chunk_tokens=40).status_code == 200


@pytest.mark.parametrize(
    ("flag", "body"),
    [("max_extract_chunks", {"text": TEXT * 999, "chunk_tokens": 9}), ("max_extract_examples", {"examples": [[]] * 4})],
)
def test_a_request_beyond_a_limit_is_refused_before_the_model_runs(flag, body):
    backend = ScriptedBackend()
    response = post(backend, {flag: 3}, **body)
    assert response.status_code == 400 and f"--{flag.replace('_', '-')} (3)" in response.text
    assert backend.bodies == []


def test_a_quoted_value_is_converted_under_the_locale():
    backend, schema = ScriptedBackend(lambda body: reply('"03/04/2021"')), {"type": "string", "format": "date"}
    answers = [
        post(backend, text="On 03/04/2021", json_schema=schema, locale=name).json() for name in ("en-GB", "en_US")
    ]
    assert [answer["value"] for answer in answers] == ["2021-04-03", "2021-03-04"]
    assert answers[0]["fields"][0]["source_span"] == [3, 13]


def test_the_key_is_needed():
    for key, status in (("wrong", 401), ("right", 200)):
        assert post(ScriptedBackend(), {"api_key": "right"}, {"Authorization": f"Bearer {key}"}).status_code == status


def test_images_are_the_engines_to_judge_and_no_file_is_read_for_them(tmp_path):
    path = tmp_path / "scan.png"
    path.write_bytes(b"pixels")
    backend, images = ScriptedBackend(), [str(path), base64.b64encode(b"other").decode()]
    assert post(backend, text="", images=images).status_code == 200
    assert backend.bodies[-1]["image_data"] == images


BACKTRACKING = {"type": "array", "items": {"type": "string", "pattern": "^(?:(a|aa)+(?=b)b|a+c)$"}}


@pytest.mark.parametrize(
    "body",
    [
        {"json_schema": BACKTRACKING, "examples": [["a", ["a" * 24 + "c"] * 5000]]},
        {"text": "1.5 " * 90_000, "json_schema": {"type": "number"}, "sampling_params": {"max_new_tokens": 9}},
    ],
    ids=["native", "python"],
)
def test_a_costly_extraction_is_stopped_and_the_next_is_served(body):
    response = post(ScriptedBackend(), {"max_extract_seconds": 0.1}, **body)
    assert response.status_code == 400 and "--max-extract-seconds (0.1)" in response.text
    assert post(ScriptedBackend()).status_code == 200


@pytest.mark.parametrize(("deaths", "status"), [(1, 200), (2, 503)])
def test_it_outlives_the_shared_worker_and_a_killed_one_is_not_the_callers_fault(deaths, status, monkeypatch):
    started, link = [], Worker.link

    def answer(body):
        if len(started) <= deaths:
            started[-1].kill()
            started[-1].wait()
        return echo(body)

    monkeypatch.setattr(Worker, "link", lambda worker: started.append(worker) or link(worker))
    assert post(ScriptedBackend(answer)).status_code == status
    assert len(started) == 2 and started[-1].wait(30) is not None


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts_the_work(served, stream):
    counted = 'http_requests_total{route="/extract",status="499"}'
    before, schema = served.metric(counted), {"type": "string", "minLength": 100_000}
    with served.open_request({"text": TEXT * 200, "json_schema": schema, "stream": stream}, "/extract"):
        wait_until(lambda: served.state()["running"])
    wait_until(lambda: served.metric(counted) == before + 1)
    served.wait_idle()


def test_openapi_describes_it(served):
    document = served.http.get("/openapi.json").json()
    operation = document["paths"]["/extract"]["post"]
    takes, gives = (
        part["content"]["application/json"] for part in (operation["requestBody"], operation["responses"]["200"])
    )
    assert OPTIONS.keys() <= takes["schema"]["properties"].keys()
    assert (
        FieldReport.__annotations__.keys() == document["components"]["schemas"]["ExtractedField"]["properties"].keys()
    )
    for described, value in (
        (takes, takes["example"]),
        (gives, served.http.post("/extract", json=takes["example"]).json()),
    ):
        jsonschema.validate(value, {**described["schema"], "components": document["components"]})
