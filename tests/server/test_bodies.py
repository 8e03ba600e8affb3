"""Counting a body, building it in slices, and the bounds on bodies and connections."""

import asyncio
import contextlib
import json
import random
import socket

import httpx
import pytest

from structgen.engine.errors import RequestError, UnavailableError
from structgen.server.app import create_app
from structgen.server.bodies import outline, parsing, slices
from structgen.server.bodies.memory import BodyMemory
from structgen.server.config import ServerConfig
from tests.server.live import live_server, wait_until

CONFIG = ServerConfig()


@pytest.fixture
def short_slices(monkeypatch):
    for module in (outline, parsing, slices):
        monkeypatch.setattr(module, "SLICE_BYTES", 32)


def any_value(rng, depth):
    kind = rng.randrange(5 if depth else 3)
    if kind == 0:
        return rng.choice([None, True, False, -12, 1.5e-30, 10**25])
    if kind < 3:
        return "".join(rng.choices('"\\\\,:[]{}u\n é日🦊', k=rng.choice([0, 3, 40])))
    members = [any_value(rng, depth - 1) for _ in range(rng.randrange(5))]
    return members if kind == 3 else {str(any_value(rng, 0)): member for member in members}


def any_body(rng):
    body = {"a": any_value(rng, 3), "b": any_value(rng, 2)}
    return json.dumps(body, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 0, 20])).encode()


def counts(value):
    if not isinstance(value, dict | list):
        return (0, 1) if type(value) in (int, float) else (1, 0)
    members = [*value, *value.values()] if isinstance(value, dict) else value
    return tuple(map(sum, zip((1, 0), *map(counts, members), strict=True)))


def test_slices_give_what_one_call_gives_and_text_does_not_count(short_slices):
    rng = random.Random(0)
    for raw in (any_body(rng) for _ in range(200)):
        counted = outline.outline(raw, CONFIG)
        assert (counted.values, counted.numbers) == counts(json.loads(raw))
        assert json.dumps(parsing.parse_body(b"\xef\xbb\xbf" + raw, CONFIG)) == json.dumps(json.loads(raw))


def test_slices_refuse_what_one_call_refuses(short_slices):
    rng = random.Random(1)
    for _ in range(700):
        raw = bytearray(any_body(rng))
        at = rng.randrange(len(raw))
        raw[at : at + rng.randrange(2)] = rng.choice([b"", b",", b":", b'"', b"\\", b"]", b"{", b"\x80", b"\\ud83d"])
        try:
            expected = json.loads(json.dumps(json.loads(raw.decode()), ensure_ascii=False).encode())
        except ValueError:
            with pytest.raises(RequestError):
                parsing.parse_body(raw, CONFIG)
        else:
            assert parsing.parse_body(raw, CONFIG) == expected


@pytest.mark.parametrize(("member", "flag"), [(b"[],", "values"), (b"null,", "values"), (b"7,", "numbers")])
def test_too_many_values_are_refused_before_any_is_built(member, flag, monkeypatch):
    config = ServerConfig(max_json_values=50_000, max_json_numbers=50_000)
    assert len(parsing.parse_body(b'{"a": [' + member * 49_990 + b"0]}", config)["a"]) == 49_991
    monkeypatch.setattr(slices, "DECODER", None)
    with pytest.raises(RequestError, match=rf"--max-json-{flag} \(50000\)") as refusal:
        parsing.parse_body(b'{"a": [' + member * 50_000 + b"0]}", config)
    assert refusal.value.status == 413


def test_a_fault_in_a_large_body_is_placed():
    raw = b'{"a": "' + "é".encode() * 50_000 + b'", "b": [1, oops]}'
    with pytest.raises(RequestError, match=f"Expecting value: byte {raw.index(b'oops')}"):
        parsing.parse_body(raw, CONFIG)


def test_the_members_of_a_long_list_can_be_freed_in_slices(short_slices):
    raw, pieces = json.dumps({"ids": list(range(1000, 1200))}).encode(), []
    ids = parsing.parse_body(raw, CONFIG, outline.outline(raw, CONFIG), pieces)["ids"]
    assert [id(member) for piece in pieces for member in piece] == list(map(id, ids))
    assert max(map(len, pieces)) < 8


def test_memory_is_kept_for_small_bodies_and_a_lone_body_gets_in():
    memory = BodyMemory(4 << 20)
    memory.charge(0, 9 << 20)
    memory.charge(0, 1000)
    memory.charge(9 << 20, 3 << 20)
    with pytest.raises(UnavailableError, match="--max-body-memory"):
        memory.charge(0, 1 << 19)
    memory.charge(3 << 20, 0)
    memory.charge(0, 1 << 19)


class Holding:
    """A backend whose /check answers at once, or never."""

    held = 0

    async def check(self, body):
        if body.get("hold"):
            self.held += 1
            await asyncio.Future()
        return {}

    async def wait_ended(self):
        await asyncio.Future()

    async def server_info(self):
        names = ("served_model_name", "device", "dtype", "context_length", "max_total_tokens", "max_running_requests")
        return dict.fromkeys(names, 0)

    async def start(self): ...
    async def close(self): ...


def test_a_large_body_waits_for_memory_and_gets_it_back():
    backend, large = Holding(), {"text": "a" * 700_000}

    async def run():
        transport = httpx.ASGITransport(create_app(backend, ServerConfig(max_body_memory=4 << 20)))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            first = asyncio.create_task(http.post("/check", json={**large, "hold": True}))
            while not backend.held:
                await asyncio.sleep(0.001)
            replies = [await http.post("/check", json=body) for body in (large, {})]
            first.cancel()
            await asyncio.wait([first])
            return [*replies, await http.post("/check", json=large)]

    replies = asyncio.run(run())
    assert [reply.status_code for reply in replies] == [503, 200, 200] and replies[0].headers["Retry-After"]


def test_a_new_connection_displaces_an_idle_one_and_never_a_busy_one():
    backend = Holding()
    with live_server("none", backend=backend, max_connections=2) as server, contextlib.ExitStack() as stack:
        stack.enter_context(server.open_request({"hold": True}, "/check"))
        wait_until(lambda: backend.held == 1)
        slow = stack.enter_context(server.open_request({}, "/check", length=100))
        assert server.http.post("/check", json={}).status_code == 200
        assert slow.recv(4096).startswith(b"HTTP/1.1 503")
        stack.enter_context(server.open_request({"hold": True}, "/check"))
        wait_until(lambda: backend.held == 2)
        late = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port), 30))
        refusal = late.recv(4096)
        assert b"retry-after: 1" in refusal and b"--max-connections 2" in refusal


def test_headers_are_counted():
    with live_server("none", backend=Holding()) as server:
        for count, status in ((200, 200), (300, 400)):
            headers = {f"x-{number}": "a" for number in range(count)}
            assert server.http.post("/check", json={}, headers=headers).status_code == status


def test_small_bodies_may_use_the_memory_that_large_ones_leave():
    memory = BodyMemory(4 << 20)
    memory.charge(0, 1 << 20)
    for _ in range(12):
        memory.charge(0, 1 << 18)
    for size in (1 << 18, 1 << 19):
        with pytest.raises(UnavailableError, match="--max-body-memory"):
            memory.charge(0, size)
