"""Chunks that run at the same time, and requests that outlast the timeout."""

import re
import threading
import time

import httpx
import pytest

from structgen import ChunkError, Client, RequestError, TruncatedError, UnreachableError
from structgen.client.http.protocol import Patience
from tests.client.extract.test_long_documents import CODES, DOCUMENT, find_codes
from tests.client.fake_server import SCHEMA, FakeServer, document_of, echo, failure, reply
from tests.server.live import wait_until


def paragraph_of(body):
    return int(re.search(r"第(\d+)段", document_of(body))[1])


class Crowd:
    """Answers once `size` requests have been in flight together, and the earlier chunks the later."""

    def __init__(self, size):
        self.size, self.active, self.peak = size, [], 0

    def __call__(self, body):
        self.active.append(body)
        self.peak = max(self.peak, len(self.active))
        wait_until(lambda: self.peak >= self.size)
        time.sleep((120 - paragraph_of(body)) / 5000)
        self.active.remove(body)
        return find_codes(body)


@pytest.mark.parametrize("way", ["extract", "stream", "many"])
def test_chunks_fill_the_bound_and_merge_as_they_do_in_turn(connect, way):
    expected = connect(FakeServer(find_codes, context=400)).extract(DOCUMENT, CODES, concurrency=1)
    crowd = Crowd(3)
    with FakeServer(crowd, context=400).serving() as url:
        if way == "many":
            results = list(connect(url).extract_many([DOCUMENT] * 2, CODES, concurrency=3))
        else:
            results = connect(url).extract(DOCUMENT, CODES, concurrency=3, stream=way == "stream")
            results = list(results) if way == "stream" else [results]
    assert crowd.peak == 3
    assert all(result == expected for result in results if not result.partial) and not results[-1].partial
    if way == "stream":
        lengths = [len(result.value.get("codes", ())) for result in results]
        # A code at a chunk's start is shown twice until it is whole, and so known for the last chunk's.
        assert len(set(lengths)) > 10 and all(b >= a - 1 for a, b in zip(lengths, lengths[1:], strict=False))  # noqa: RUF007


def test_closing_a_stream_hangs_up_on_every_chunk(connect):
    def answer(body):
        return (
            server.stall() if paragraph_of(body) else wait_until(lambda: len(server.bodies) == 3) and find_codes(body)
        )

    server = FakeServer(answer, context=400)
    with server.serving() as url:
        stream = connect(url).extract(DOCUMENT, CODES, stream=True, concurrency=3)
        next(stream)
        stream.close()
        wait_until(lambda: server.hang_ups == len(server.bodies) - 1)
    assert 3 <= len(server.bodies) <= 4


def test_a_refused_schema_ends_the_other_chunks_before_it_is_sent_as_given(connect):
    refusal = failure(400, "too hard", kind="UnsupportedSchemaError")
    with FakeServer(lambda body: refusal, context=400).serving() as url, pytest.raises(RequestError, match="too hard"):
        connect(url).extract(DOCUMENT, CODES)


def test_after_a_lost_connection_no_further_chunk_is_sent(connect):
    def answer(body):
        if paragraph_of(body):
            raise httpx.ReadError("gone")
        return find_codes(body)

    server = FakeServer(answer, context=400)
    with pytest.raises(ChunkError) as caught:
        connect(server, max_retries=0).extract(DOCUMENT, CODES, concurrency=2)
    assert len(server.bodies) <= 3 < len(caught.value.failures)
    assert list(caught.value.failures) == sorted(caught.value.failures)


def test_a_reply_is_waited_for_while_the_server_lives(connect):
    checks = []
    server = FakeServer(lambda body: wait_until(lambda: len(checks) > 25) and echo(body))  # The timeout holds 20.
    server.health = lambda: checks.append(1) or httpx.Response(200, text="ok")
    with server.serving() as url:
        assert connect(url, timeout=Patience(1)).extract("slow", SCHEMA).value == {"echo": "slow"}
    assert server.documents == ["slow"]


@pytest.mark.parametrize("timeout", [Patience(0.3), 0.3])
def test_a_silent_server_or_a_given_timeout_ends_the_wait(connect, timeout):
    server = FakeServer(lambda body: server.stall())
    if isinstance(timeout, Patience):
        server.health = lambda: threading.Event().wait(1)
    with server.serving() as url:
        with pytest.raises(UnreachableError, match="no answer"):
            connect(url, timeout=timeout, max_retries=0).generate("a")
        wait_until(lambda: server.hang_ups == 1)


def test_a_server_that_was_given_up_is_not_asked_again(connect):
    server = FakeServer(lambda body: server.stall())
    server.health = lambda: threading.Event().wait(1)
    with server.serving() as url, pytest.raises(UnreachableError, match="nor from its /health"):
        connect(url, timeout=Patience(0.3)).generate("a")
    assert len(server.bodies) == 1


def test_a_request_can_be_abandoned_after_a_check_on_the_server():
    checks = []
    server = FakeServer(lambda body: server.stall() if document_of(body) == "stuck" else echo_after_checks(body))
    server.health = lambda: checks.append(1) or httpx.Response(200, text="ok")

    def echo_after_checks(body):
        return wait_until(lambda: len(checks) > 6) and echo(body)

    with server.serving() as url, Client(url, timeout=Patience(1)) as client:
        results = client.extract_many(["slow", "stuck"], SCHEMA)
        next(results)
        results.close()
        wait_until(lambda: server.hang_ups == 1)


def test_a_cut_off_record_keeps_its_finished_values_converted(connect):
    schema = {"properties": {"day": {"type": "string", "format": "date"}, "sums": {"items": {"type": "number"}}}}
    text = '{"day": "25/12/2018", "sums": [1.50, 12'
    with pytest.raises(TruncatedError) as caught:
        connect(FakeServer(lambda body: reply(text, finish="length"))).extract("On 25/12/2018: 1.50, 125", schema)
    partial = caught.value.partial
    assert (caught.value.text, partial.text) == (text, '{"day": "2018-12-25", "sums": [1.50]}')
    assert partial.partial and partial.fields[0]["source_span"] == [3, 13]
