"""The neighbours of a hostile request: a 2-token request and /health, sent again and again by another process."""

import gc
import http.client
import json
import multiprocessing
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

_PAUSE_S = 0.02
_TIMEOUT_S = 60


@dataclass
class Waits:
    worst_s: float = 0.0
    num_failed: int = 0


class Probes:
    """Probes while its context is open, and then has the Waits `request` and `health`.

    With `compiles`, each request brings a small schema that the server has not seen.
    """

    def __init__(self, server, compiles=False):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_probe, args=(server.url, compiles, theirs), daemon=True)

    def __enter__(self):
        self._process.start()
        self._pipe.recv()
        return self

    def __exit__(self, *exc_info):
        self._pipe.send("stop")
        self.request, self.health = self._pipe.recv()
        self._process.join()


def small_body(compiles):
    schema = {"json_schema": {"type": "object", "required": [uuid.uuid4().hex]}} if compiles else {}
    return {"text": "Hello", "sampling_params": {"max_new_tokens": 2, **schema}}


def _probe(url, compiles, pipe):
    gc.disable()  # A collection would count as the server's delay.
    asks = [lambda: ("POST", "/generate", json.dumps(small_body(compiles)).encode()), lambda: ("GET", "/health")]
    connections = [http.client.HTTPConnection(url.removeprefix("http://"), timeout=_TIMEOUT_S) for _ in asks]
    for connection, ask in zip(connections, asks, strict=True):
        _is_answered(connection, ask())
    pipe.send("ready")
    with ThreadPoolExecutor(len(asks)) as pool:
        pipe.send(list(pool.map(_repeat, connections, asks, [pipe] * len(asks))))


def _repeat(connection, ask, pipe):
    waits = Waits()
    while not pipe.poll(_PAUSE_S):
        request, began = ask(), time.perf_counter()
        waits.num_failed += not _is_answered(connection, request)
        waits.worst_s = max(waits.worst_s, time.perf_counter() - began)
    return waits


def _is_answered(connection, request):
    try:
        connection.request(*request)
        response = connection.getresponse()
        response.read()
    except (OSError, http.client.HTTPException):
        connection.close()
        return False
    return response.status == 200
