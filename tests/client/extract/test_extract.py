"""One document to one record, and many to many."""

import base64
import io
import itertools
import json
import threading
import time
from typing import Annotated

import httpx
import pytest
from pydantic import AfterValidator, BaseModel, Field, ValidationError, field_validator

from structgen import Document, InputError, InvalidOutputError, RequestError, ServerError, TruncatedError, Verbatim
from tests.client.fake_server import SCHEMA, FakeServer, document_of, echo, failure, in_turn, reply, sse


class Item(BaseModel):
    name: Verbatim = Field(max_length=20, description="What was bought")
    quantity: int

    @field_validator("quantity")
    @classmethod
    def is_positive(cls, quantity):
        if quantity < 1:
            raise ValueError("count at least one")
        return quantity


GOOD, BAD = {"name": "tea", "quantity": 2}, {"name": "tea", "quantity": 0}


def test_a_class_gives_an_instance_with_field_reports(connect):
    server = FakeServer(in_turn(reply(GOOD, 0.75, source_spans={"/name": (2, 5)})))
    document = "\n  2 tea "
    result = connect(server).extract(document, Item)
    assert (result.value, result.confidence, result.error) == (Item(**GOOD), 0.75, None)
    assert document[slice(*result.fields[0]["source_span"])] == "tea"
    (body,) = server.bodies
    assert body["source"] == "2 tea"
    assert body["sampling_params"] == {"temperature": 0, "json_schema": Item.model_json_schema()}
    assert {"x-verbatim": True, "maxLength": 20}.items() <= Item.model_json_schema()["properties"]["name"].items()


def test_an_optional_verbatim_field_keeps_its_mark():
    class Place(BaseModel):
        near: Verbatim | None = Field(max_length=5)

    branch = Place.model_json_schema()["properties"]["near"]["anyOf"][0]
    assert branch == {"type": "string", "maxLength": 5, "x-verbatim": True}


def test_options_reach_the_request(connect):
    server = FakeServer()
    result = connect(server).extract("a", SCHEMA, sampling_params={"temperature": 0.5}, lora_path="mine")
    assert result.value == {"echo": "a"}
    assert (server.bodies[0]["sampling_params"]["temperature"], server.bodies[0]["lora_path"]) == (0.5, "mine")


def test_truncation_is_its_own_error_and_is_not_retried(connect):
    with pytest.raises(TruncatedError, match="max_new_tokens") as caught:
        connect(FakeServer(in_turn(reply('{"ec', finish="length")))).extract("a", SCHEMA)
    assert caught.value.text == '{"ec'


def test_output_that_the_server_calls_invalid_or_aborted_is_no_record(connect):
    invalid = reply({"echo": 1})
    invalid["meta_info"]["valid"] = False
    client = connect(FakeServer(in_turn(invalid, reply({"echo": "a"}, finish="abort"), {"choices": []})))
    errors = [type(result.error) for result in client.extract_many(["a"] * 3, SCHEMA, concurrency=1)]
    assert errors == [InvalidOutputError, ServerError, ServerError]


@pytest.mark.parametrize("stream", [False, True])
def test_a_refused_record_is_retried_with_the_validators_message(connect, stream):
    server = FakeServer(in_turn(reply(BAD), reply(GOOD)))
    result = connect(server).extract("2 tea", Item, stream=stream)
    assert (list(result)[-1] if stream else result).value == Item(**GOOD)
    first, second = (body["messages"] for body in server.bodies)
    assert second[:-1] == [*first, {"role": "assistant", "content": json.dumps(BAD)}]
    assert "quantity: Value error, count at least one" in second[-1]["content"]


@pytest.mark.parametrize("second", ["the same answer", "no room in the context"])
def test_a_refusal_that_stands_is_raised(connect, second):
    second = reply(BAD) if second == "the same answer" else failure(400)
    with pytest.raises(InvalidOutputError, match="count at least one") as caught:
        connect(FakeServer(in_turn(reply(BAD), second))).extract("tea", Item, validation_retries=1)
    assert isinstance(caught.value.__cause__, ValidationError)


def test_a_validator_that_crashes_fails_only_its_document(connect):
    class Echo(BaseModel):
        echo: Annotated[str, AfterValidator(lambda text: {"known": "yes"}[text])]

    results = connect(FakeServer()).extract_many(["unknown", "known"], Echo)
    assert [str(result.error or result.value) for result in results] == ["KeyError: 'unknown'", "echo='yes'"]


def test_a_stream_shows_the_value_growing(connect):
    *partials, final = connect(FakeServer()).extract("abcdefgh", SCHEMA, stream=True)
    assert [result.value for result in partials] == [{}, *({"echo": "abcdefgh"[:n]} for n in (0, 3, 6, 8))]
    assert all(result.partial for result in partials)
    assert (final.partial, final.value, len(final.fields)) == (False, {"echo": "abcdefgh"}, 1)


def test_a_stream_of_deltas_gives_the_same_record(connect):
    first = {"text": '{"echo": "a', "output_ids": [1], "meta_info": {"completion_tokens": 1}}
    meta = {"completion_tokens": 2, "finish_reason": {"type": "stop"}}
    content = sse(first, {"text": 'b"}', "output_ids": [2], "meta_info": meta}, "[DONE]")
    results = connect(FakeServer(in_turn(httpx.Response(200, content=content)))).extract("a", SCHEMA, stream=True)
    assert list(results)[-1].value == {"echo": "ab"}


def test_images_are_sent_as_base64(connect, tmp_path):
    from PIL import Image

    (tmp_path / "a.png").write_bytes(b"from a file")
    server, sideways = FakeServer(), Image.new("YCbCr", (2, 1))
    sideways.getexif()[0x0112] = 6
    connect(server).extract(Document(images=[tmp_path / "a.png"]), SCHEMA, images=[b"raw", sideways])
    sent = [base64.b64decode(image) for image in server.bodies[0]["image_data"]]
    assert (sent[0], sent[1], Image.open(io.BytesIO(sent[2])).size) == (b"from a file", b"raw", (1, 2))
    assert server.documents == ["(see the image)"]


@pytest.mark.parametrize(
    ("document", "schema", "options", "message"),
    [
        (" ", SCHEMA, {}, "empty"),
        (None, SCHEMA, {}, "not NoneType"),
        ("a\ud800", SCHEMA, {}, "offset 1"),
        ("a", "{", {}, "JSON schema or a Pydantic class"),
        ("a", threading.Thread, {}, "JSON schema or a Pydantic class"),
        ("a", SCHEMA, {"sampling_params": {"n": 2}}, "sampling_params.n"),
        ("a", SCHEMA, {"examples": [("b", {"echo": 1})]}, "example 1 does not fit the schema at /echo"),
        ("a", SCHEMA, {"examples": ["b"]}, "example 1 must be a pair"),
        ("a", SCHEMA, {"images": ["missing.png"]}, "cannot read the image missing.png"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(connect, document, schema, options, message):
    with pytest.raises(InputError, match=message):
        connect(FakeServer(in_turn())).extract(document, schema, **options)


def test_one_bad_document_among_ten_leaves_nine_results(connect):
    server = FakeServer(lambda body: failure(400) if document_of(body) == "3" else echo(body))
    results = list(connect(server).extract_many(map(str, range(10)), SCHEMA))
    assert [result.value and result.value["echo"] for result in results] == [*"012", None, *"456789"]
    assert [type(result.error) for result in results if result.error] == [RequestError]


def test_results_keep_their_order_and_concurrency_its_bound(connect):
    together, active, peak = threading.Barrier(3, timeout=30), [], []

    def answer(body):
        active.append(body)
        together.wait()
        peak.append(len(active))
        time.sleep(0.01 * (2 - int(document_of(body)) % 3))
        active.remove(body)
        return echo(body)

    with FakeServer(answer).serving() as url:
        results = list(connect(url).extract_many(map(str, range(9)), SCHEMA, concurrency=3))
    assert [result.value["echo"] for result in results] == list("012345678")
    assert max(peak) == 3


def test_an_endless_input_is_read_only_a_little_ahead(connect):
    numbers = itertools.count()
    results = connect(FakeServer()).extract_many(map(str, numbers), SCHEMA, concurrency=2)
    assert [result.value["echo"] for result in itertools.islice(results, 5)] == list("01234")
    results.close()
    assert next(numbers) <= 10


def test_an_input_that_breaks_loses_no_result(connect):
    def documents():
        yield from "ab"
        raise OSError("disk gone")

    seen = []
    with pytest.raises(OSError, match="disk gone"):
        for result in connect(FakeServer()).extract_many(documents(), SCHEMA):
            seen.append(result.value["echo"])
    assert seen == ["a", "b"]


def test_one_text_is_not_taken_for_many(connect):
    with pytest.raises(InputError, match="iterable of documents"):
        connect(FakeServer()).extract_many("text", SCHEMA)
