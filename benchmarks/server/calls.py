"""Requests sent as ready bytes, whose replies are drained and not parsed, so that the client costs next to nothing."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass

_KEPT_BYTES = 2048


@dataclass(frozen=True)
class Post:
    path: str
    body: bytes


def post(body, path="/generate"):
    return Post(path, json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode())


class Call:
    """One request on a connection of its own, which is open from the start."""

    def __init__(self, server, request):
        self._request = request
        self._socket = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
        self._dropped = False
        self.start = b""  # The first bytes of the reply, with its headers.
        self.num_bytes = 0
        self.seconds = 0.0

    @property
    def status(self):
        """A number; or "dropped" if we hung up before there was one, and "reset" if the server did."""
        return int(self.start[9:12]) if self.start else "dropped" if self._dropped else "reset"

    def run(self):
        body, began = self._request.body, time.perf_counter()
        head = f"POST {self._request.path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(body)}"
        with contextlib.suppress(OSError):  # A refusal may come before the body's end.
            self._socket.sendall(f"{head}\r\n\r\n".encode())
            self._socket.sendall(body)
        buffer = bytearray(1 << 18)
        with contextlib.suppress(OSError):
            while count := self._socket.recv_into(buffer):
                self.start += buffer[: min(count, _KEPT_BYTES - len(self.start))]
                self.num_bytes += count
        self.seconds = time.perf_counter() - began

    def drop(self):
        self._dropped = not self.seconds
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._socket.close()


class Calls:
    """Several requests, at once or in turn. Leaving the context hangs up on those that are unfinished."""

    def __init__(self, server, requests, in_turn=False):
        self.each = [Call(server, request) for request in requests]
        lines = [self.each] if in_turn else [[call] for call in self.each]
        self._threads = [threading.Thread(target=_run_each, args=(line,)) for line in lines]

    def start(self):
        for thread in self._threads:
            thread.start()
        return self

    def wait(self, seconds):
        """Whether all ended in so many seconds."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for call in self.each:
            call.drop()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        for call in self.each:
            call.close()


def _run_each(calls):
    for call in calls:
        call.run()
