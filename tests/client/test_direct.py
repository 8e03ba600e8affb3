"""The clients' own connections, against a server that writes given bytes."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from structgen import AsyncClient, Client, InputError, RequestError, UnreachableError
from structgen.client.http.direct import is_direct
from structgen.client.http.framing import ReplyReader
from structgen.client.http.protocol import Patience
from tests.client.fake_server import FakeServer, reply

BODY = b'{"text": "a"}'
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\n" + BODY
CHUNKED = b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n8\r\n{"text":\r\n5\r\n "a"}\r\n0\r\nLate: 1\r\n\r\n'
UNTIL_CLOSED = b"HTTP/1.0 200 OK\r\n\r\n" + BODY
AFTER_A_HINT = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + SIZED


@contextmanager
def writing(data):
    """Gives a URL where each connection gets these bytes and is closed, and a semaphore that counts the closed."""
    closed = threading.Semaphore(0)

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(1 << 16)
                    connection.sendall(data)
                closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", closed
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("data", [SIZED, CHUNKED, UNTIL_CLOSED, AFTER_A_HINT, SIZED + SIZED.replace(b'"a"', b'"b"')])
def test_a_reply_is_read_and_a_closed_connection_is_not_used_again(connect, data):
    with writing(data) as (url, closed):
        client = connect(url, max_retries=0)
        for _ in range(2):
            assert client.generate("a") == {"text": "a"}
            assert closed.acquire(timeout=10)


@pytest.mark.parametrize("data", [SIZED, CHUNKED, AFTER_A_HINT])
def test_a_reply_may_be_cut_anywhere(data):
    reader, body = ReplyReader(), b""
    for byte in data:
        assert not reader.has_ended
        reader.feed(bytes([byte]))
        body += reader.take()
    assert (reader.status, len(reader.headers), body, reader.keeps_connection) == (200, 1, BODY, True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "without a reply"), (SIZED[:-1], "before the reply"), (CHUNKED[:-14], "before the"), (b"SSH", "not HTTP")],
)
def test_a_broken_reply_is_no_answer(connect, data, cause):
    with writing(data) as (url, _), pytest.raises(UnreachableError, match=cause):
        connect(url, max_retries=0).generate("a")


def test_endless_headers_are_refused():
    with pytest.raises(httpx.RemoteProtocolError, match="headers"):
        ReplyReader().feed(b"HTTP/1.1 200 OK\r\nLong: " + b"a" * (2 << 20))


def test_a_body_that_outgrows_the_socket_arrives_whole(connect):
    text = "a" * (8 << 20)
    with FakeServer(lambda body: {"text": body["text"]}).serving() as url:
        assert connect(url, max_retries=0).generate(text) == {"text": text}


def test_a_refusal_is_read_though_the_body_was_not_taken():
    refusal = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"
    with writing(refusal) as (url, _), Client(url, max_retries=0) as client, pytest.raises(RequestError, match="413"):
        client.generate("a" * (8 << 20))


def test_closing_the_client_ends_a_call_in_flight():
    asked = threading.Event()
    server = FakeServer(lambda body: asked.set() or server.stall())
    with server.serving() as url, ThreadPoolExecutor(1) as pool:
        with Client(url) as client:
            call = pool.submit(client.generate, "a")
            assert asked.wait(10)
        assert isinstance(call.exception(10), InputError)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_async_client_outlives_its_first_loop():
    with FakeServer(lambda body: reply("a")).serving() as url:
        client = AsyncClient(url, max_retries=0)
        assert [asyncio.run(client.generate("a"))["text"] for _ in range(2)] == ["a", "a"]
        asyncio.run(client.close())


@pytest.mark.parametrize(
    ("url", "variables", "expected"),
    [
        ("http://host", {}, True),
        ("https://host", {}, False),
        ("http://user:word@host", {}, False),
        ("http://host", {"https_proxy": "http://proxy"}, True),
        ("http://host", {"all_proxy": "http://proxy"}, False),
        ("http://host", {"http_proxy": "http://proxy", "no_proxy": "other"}, False),
        ("http://host", {"http_proxy": "http://proxy", "no_proxy": "other, host"}, True),
    ],
)
def test_what_is_left_to_httpx(monkeypatch, url, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert is_direct(httpx.URL(url)) is expected


def test_through_httpx_a_password_is_sent_and_the_server_is_checked_on(connect):
    checks = []
    server = FakeServer(lambda body: time.sleep(0.2) or reply("a"))
    server.health = lambda: checks.append(True) or httpx.Response(200, text="ok")
    with server.serving() as url:
        assert connect(url.replace("//", "//user:word@"), timeout=Patience(1)).generate("a")["text"] == "a"
    assert server.headers[0]["Authorization"].startswith("Basic ")
    assert checks
