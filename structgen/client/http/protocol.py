"""The server's HTTP protocol as flows: requests, error replies, retries and event streams. No I/O."""

from __future__ import annotations

import hashlib
import json
import math
import os
import random
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any

import httpx

from structgen.client.errors import (
    AuthenticationError,
    ClientError,
    ForeignServerError,
    InputError,
    RequestError,
    ServerError,
    UnreachableError,
)
from structgen.client.http.shared_replies import SharedReplies
from structgen.client.http.steps import Emit, Flow, Pause, Read, Send
from structgen.client.http.vigil import VIGIL, Vigil

DEFAULT_URL = "http://127.0.0.1:30000"
API_KEY_VARIABLE = "STRUCTGEN_API_KEY"

_CONNECT_TIMEOUT_S = 10.0
_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 30.0
_LONGEST_RETRY_AFTER_S = 600.0  # A server that asks for more is not waited for.
_NO_SUCH_ROUTE = (404, 405, 501)
_ENCODER = json.JSONEncoder(allow_nan=False)

Json = dict[str, Any]


class Patience(float):
    """A timeout that a server resets by answering /health, so that a reply may take any time while it lives."""


DEFAULT_TIMEOUT_S = Patience(600)


class Api:
    """The routes of one server.

    A client that `blocks_on_sockets` checks on the server while it waits, which saves a thread for each request.
    """

    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, max_retries: int, *, blocks_on_sockets: bool = False
    ) -> None:
        if max_retries < 0:
            raise InputError(f"max_retries must be 0 or more, got {max_retries}")
        server = _checked_url(url)
        self._url_of = cache(lambda path: server.copy_with(path=server.path.rstrip("/") + path))
        self._headers = httpx.Headers({"Content-Type": "application/json", **_authorization(api_key)})
        connect = min(timeout or math.inf, _CONNECT_TIMEOUT_S)
        self._timeout = httpx.Timeout(timeout, connect=connect)
        self._patience_s = timeout if isinstance(timeout, Patience) else None
        self._client_keeps_vigil = blocks_on_sockets and server.scheme == "http"  # TLS has traffic of its own.
        self.address = str(server.copy_with(username=None, password=None))  # For messages.
        self._max_retries = max_retries
        self._model_info: Json | None = None
        self._shared_replies = SharedReplies()

    def generate(self, body: Json) -> Flow[Any]:
        """The reply of /generate."""
        return (yield from self._generating(body, _read_json))

    def generate_once(self, body: Json) -> Flow[Any]:
        """The reply of /generate to a request that always gets the same. Flows that ask together share one request."""
        key = hashlib.sha256(json.dumps(body).encode()).hexdigest()
        return (yield from self._shared_replies.get(key, lambda: self.generate(body)))

    def generate_stream(self, body: Json, view: Callable[[Json], Any] | None = None) -> Flow[None]:
        """Emit each event, or what a view makes of it unless that is None. After the first, a failure is final.

        A view is given deltas, or cumulative events by a server that cannot be asked for deltas.
        """
        emitted = False
        if view is not None:
            body = {**body, "incremental_streaming_output": True}

        def read_events() -> Flow[None]:
            nonlocal emitted
            reader = _EventReader()
            while (event := (yield from reader.next())) is not None:
                if (item := view(event) if view else event) is not None:
                    emitted = True
                    yield Emit(item)

        yield from self._generating({**body, "stream": True}, read_events, lambda: not emitted)

    def count_tokens(self, messages: list[Json], **fields: Any) -> Flow[int]:
        """The length of a conversation's prompt."""
        body = {"messages": messages, **fields}
        reply = yield from self._retrying(self._request("POST", "/tokenize", body), _read_json)
        return int(reply["count"])

    def model_info(self) -> Flow[Json]:
        """The reply of /model_info, asked for once. It is empty behind a proxy that does not pass that route."""
        if self._model_info is None:
            self._model_info = yield from self.current_model_info()
        return self._model_info or {}

    def current_model_info(self) -> Flow[Json]:
        """`model_info`, asked for anew."""
        try:
            info = yield from self._retrying(self._request("GET", "/model_info"), _read_json)
        except ForeignServerError:
            return {}
        return info if isinstance(info, dict) else {}

    def _generating(
        self, body: Json, read: Callable[[], Flow[Any]], may_retry: Callable[[], bool] = lambda: True
    ) -> Flow[Any]:
        if self._patience_s is None:
            return self._retrying(self._request("POST", "/generate", body), read, may_retry)
        vigil = Vigil(self.address, partial(self._request, "GET", "/health", None), self._patience_s)
        if self._client_keeps_vigil and not body.get("stream"):
            request = self._request("POST", "/generate", body)
            request.extensions[VIGIL] = vigil
            return self._retrying(request, read, lambda: not vigil.has_given_up)
        endless = httpx.Timeout(None, connect=self._timeout.connect)
        return vigil.beside(self._retrying(self._request("POST", "/generate", body, endless), read, may_retry))

    def _request(
        self, method: str, path: str, body: Json | None = None, timeout: httpx.Timeout | None = None
    ) -> httpx.Request:
        try:
            content = None if body is None else _ENCODER.encode(body)
        except (TypeError, ValueError) as error:
            raise InputError(f"the request cannot be written as JSON: {error}") from None
        extensions = {"timeout": (timeout or self._timeout).as_dict()}
        return httpx.Request(method, self._url_of(path), headers=self._headers, content=content, extensions=extensions)

    def _retrying(
        self, request: httpx.Request, read: Callable[[], Flow[Any]], may_retry: Callable[[], bool] = lambda: True
    ) -> Flow[Any]:
        attempt = 0
        while True:
            asked_s = 0.0
            try:
                response = yield Send(request)
                if response.is_success:
                    return (yield from read())
                asked_s = _retry_after_s(response.headers)
                raise self._refusal(request, response, (yield from _read_all()))
            except httpx.RequestError as cause:
                reason = str(cause) or type(cause).__name__
                error: ClientError = UnreachableError(f"no answer from {self.address}: {reason}")
                error.__cause__ = cause
            except (ServerError, UnreachableError) as passing:
                error = passing
            if attempt == self._max_retries or asked_s > _LONGEST_RETRY_AFTER_S or not may_retry():
                raise error
            yield Pause(max(asked_s, _backoff_s(attempt)))
            attempt += 1

    def _refusal(self, request: httpx.Request, response: httpx.Response, content: bytes) -> ClientError:
        if response.status_code not in _NO_SUCH_ROUTE and not response.is_redirect:
            return _error_of_reply(response.status_code, content)
        moved = f", pointing to {response.headers['Location']}" if response.has_redirect_location else ""
        return ForeignServerError(
            f"{self.address} is not a structgen server: it answers {request.method} {request.url.path} with HTTP "
            f"{response.status_code}{moved}. Give the address that `structgen serve` listens on, without /v1",
            status=response.status_code,
        )


class _EventReader:
    """Server-sent events. Lines are split as bytes, since `str.splitlines` also breaks at U+2028 inside JSON."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def next(self) -> Flow[Json | None]:
        """The next event, or None after the last."""
        while True:
            searched = 0
            while (end := self._buffer.find(b"\n", searched)) < 0:
                searched = len(self._buffer)
                data = yield Read()
                if data is None:
                    raise UnreachableError("the stream ended before the reply was complete")
                self._buffer += data
            name, _, payload = bytes(self._buffer[:end]).partition(b":")
            del self._buffer[: end + 1]
            if name == b"data" and payload.strip() == b"[DONE]":
                yield from _read_all()  # Only a response that was read to its end leaves its connection usable.
                return None
            if name == b"data":
                return _event(payload)


def _event(payload: bytes) -> Json:
    event = _parse(payload)
    if "error" in event:
        code = event["error"].get("code")
        raise _error_of_reply(code if isinstance(code, int) else 500, payload)
    return event


def _read_all() -> Flow[bytes]:
    parts = []
    while (data := (yield Read())) is not None:
        parts.append(data)
    return b"".join(parts)


def _read_json() -> Flow[Any]:
    return _parse((yield from _read_all()))


def _parse(content: bytes) -> Any:
    from pydantic_core import from_json  # On logprobs it takes half the time of `json.loads`.

    try:
        reply = from_json(content)
    except ValueError:
        reply = None
    if not isinstance(reply, dict | list):
        raise ServerError(f"the reply is not structgen's JSON, so check the URL: {_excerpt(content)}", status=200)
    return reply


def _error_of_reply(status: int, content: bytes) -> ClientError:
    try:
        detail = json.loads(content)["error"]
        message, param, kind = str(detail["message"]), detail.get("param"), detail.get("kind")
    except (ValueError, KeyError, TypeError):
        message, param, kind = f"HTTP {status}: {_excerpt(content)}", None, None
    if status in (401, 403):
        return AuthenticationError(f"{message} (pass api_key or set {API_KEY_VARIABLE})", status=status)
    passing = status in (408, 429) or (status >= 500 and status != 501)
    return (ServerError if passing else RequestError)(message, status=status, param=param, kind=kind)


def _excerpt(content: bytes) -> str:
    return repr(content[:200].decode(errors="replace"))


def _backoff_s(attempt: int) -> float:
    """Doubling, with jitter so that requests that failed together do not return together."""
    return min(_FIRST_BACKOFF_S * 2 ** min(attempt, 16), _LONGEST_BACKOFF_S) * random.SystemRandom().uniform(0.75, 1)


def _retry_after_s(headers: Mapping[str, str]) -> float:
    value = headers.get("Retry-After", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            return parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return 0.0


def _checked_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise InputError(f"{url!r} is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise InputError(f"{url!r} is not a server's address, which looks like {DEFAULT_URL}")
    return parsed


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (os.environ.get(API_KEY_VARIABLE, "") if api_key is None else api_key).strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("the API key must be printable ASCII")
    return {"Authorization": f"Bearer {key}"} if key else {}
