"""Requests, errors, retries and streams."""

import asyncio
import pickle
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import httpx
import pytest

import structgen
from structgen import AsyncClient, AuthenticationError, Client, InputError, RequestError, ServerError, UnreachableError
from structgen.client.http.protocol import Api
from structgen.client.http.steps import Pause, Read
from tests.client.fake_server import FakeServer, failure, in_turn, reply, sse

OK = reply("1")


def test_the_request_holds_what_was_given(connect):
    server = FakeServer(in_turn(OK, [OK, OK]))
    client = connect(server)
    assert client.generate("hi", {"temperature": 0}, rid="a") == OK
    assert client.generate(input_ids=[[1], [2]]) == [OK, OK]
    assert server.bodies == [
        {"text": "hi", "sampling_params": {"temperature": 0}, "rid": "a"},
        {"input_ids": [[1], [2]]},
    ]


def test_the_key_comes_from_the_argument_or_the_environment(connect, monkeypatch):
    server = FakeServer(lambda body: OK)
    connect(server).generate("a")
    monkeypatch.setenv("STRUCTGEN_API_KEY", "from-env\n")
    connect(server).generate("a")
    connect(server, api_key="given").generate("a")
    assert [headers.get("Authorization") for headers in server.headers] == [None, "Bearer from-env", "Bearer given"]


def test_a_key_that_is_no_header_is_refused_without_showing_it():
    with pytest.raises(InputError) as caught:
        Client(api_key="secret\r\nX-Other: 1")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("url", ["ftp://fake", "http://", "http://fake:port", "http://fake:99999"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(InputError, match="is not a"):
        Client(url)


@pytest.mark.parametrize(("status", "kind"), [(400, RequestError), (413, RequestError), (401, AuthenticationError)])
def test_a_refusal_is_typed_and_not_retried(connect, status, kind):
    with pytest.raises(kind, match="top_p: too big") as caught:
        connect(FakeServer(in_turn(failure(status, "top_p: too big", "top_p")))).generate("a")
    assert pickle.loads(pickle.dumps(caught.value)).status == status


def test_passing_failures_are_retried(connect):
    answers = httpx.ConnectError("refused"), failure(503), failure(429), httpx.Response(502, text="<html>"), OK
    assert connect(FakeServer(in_turn(*answers))).generate("a") == OK


def test_retries_come_to_an_end(connect):
    server = FakeServer(lambda body: failure(503, "queue full"))
    with pytest.raises(ServerError, match="queue full"):
        connect(server, max_retries=2).generate("a")
    assert len(server.bodies) == 3
    with pytest.raises(UnreachableError, match="http://fake: ReadTimeout"):
        connect(FakeServer(in_turn(httpx.ReadTimeout(""))), max_retries=0).generate("a")


def pauses(headers):
    """The waits of a request that is answered with 503 every time."""
    flow, found, outcome = Api("fake", None, 1, max_retries=3).generate({}), [], None
    with pytest.raises(ServerError):
        while True:
            step = flow.send(outcome)
            outcome = None if isinstance(step, Read | Pause) else httpx.Response(503, headers=headers)
            found += [step.seconds] if isinstance(step, Pause) else []
    return found


def test_waits_grow_and_honour_retry_after():
    first, second, third = pauses({"Retry-After": "soon"})
    assert 0 < first < second < third < 1
    assert pauses({"Retry-After": "7"}) == [7, 7, 7]
    assert pauses({"Retry-After": formatdate(time.time() + 100, usegmt=True)})[0] == pytest.approx(100, abs=20)
    assert pauses({"Retry-After": "86400"}) == []


def test_a_stream_is_split_only_at_line_feeds(connect):
    events = [{"text": "a\u2028b\x85"}, {"text": "a\u2028b\x85🦊"}]
    content = b": comment\r\n" + sse(*events, "[DONE]").replace(b"\n", b"\r\n")

    class ByteByByte(httpx.SyncByteStream, httpx.AsyncByteStream):
        def __iter__(self):
            return (bytes([byte]) for byte in content)

        async def __aiter__(self):
            for byte in self:
                yield byte

    server = FakeServer(in_turn(failure(503), httpx.Response(200, stream=ByteByByte())))
    assert list(connect(server).generate("a", stream=True)) == events


@pytest.mark.parametrize(
    ("ending", "kind"), [([{"error": {"message": "died", "code": 500}}, "[DONE]"], ServerError), ([], UnreachableError)]
)
def test_a_stream_that_breaks_raises_and_is_not_repeated(connect, ending, kind):
    server = FakeServer(in_turn(httpx.Response(200, content=sse({"text": "a"}, *ending))))
    events = connect(server).generate("a", stream=True)
    assert next(events) == {"text": "a"}
    with pytest.raises(kind):
        next(events)


def test_an_async_stream_may_be_awaited_first():
    async def last_event():
        async with AsyncClient(transport=FakeServer(in_turn(OK)).transport) as client:
            return [event async for event in await client.generate("a", stream=True)][-1]

    assert asyncio.run(last_event()) == OK


def test_calls_in_turn_share_a_connection_until_the_client_is_closed(connect):
    threads = set()  # The fake server has one for each connection.
    with FakeServer(lambda body: threads.add(threading.current_thread()) or OK).serving() as url:
        client = connect(url)
        client.generate("a")
        list(client.generate("a", stream=True))
        client.generate("a")
        client.close()
    assert len(threads) == 1
    with pytest.raises(InputError, match="closed"):
        client.generate("a")


def test_the_clients_load_neither_torch_nor_the_engine():
    code = "import sys; from structgen import AsyncClient, Client, TruncatedError, Verbatim; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "fastapi", "structgen.engine", "structgen_grammars"} & set(loaded)


def test_every_public_name_exists():
    assert all(getattr(structgen, name) for name in structgen.__all__)
    assert not hasattr(structgen, "Nothing")
