"""JSON replies, error replies and event streams."""

import json
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import chain
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from structgen.engine.errors import EngineError, UnavailableError
from structgen.host.pacing import paced
from structgen.host.shortages import shortage_behind
from structgen.server.exchange import SCOPE_KEY
from structgen.server.json_pieces import is_one_piece, json_bytes, json_pieces

logger = logging.getLogger(__name__)

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
# Python's splitlines, and so httpx's iter_lines, would break an event at these.
_LINE_BREAKS = {character.encode(): json.dumps(character)[1:-1].encode() for character in "\x85\u2028\u2029"}
_CHUNK_BYTES = 1 << 16
_WHOLE_BYTES = 4 << 20  # A reply up to this size has a Content-Length, which a client of HTTP/1.0 needs.


class JsonReply(Response):
    """Plain data as JSON. Returning one skips FastAPI's slow walk over the content. A large one is sent in chunks."""

    media_type = "application/json"

    def __init__(self, content: Any, status_code: int = 200, headers: Mapping[str, str] | None = None) -> None:
        self._large = None if is_one_piece(content) else content
        if self._large is None:
            self.body = json_bytes(content)
        self.status_code = status_code
        self.background = None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._large is None:
            return await super().__call__(scope, receive, send)
        pieces, opening, num_bytes = json_pieces(self._large), [], 0
        async for piece in paced(pieces):
            opening.append(piece)
            if (num_bytes := num_bytes + len(piece)) > _WHOLE_BYTES:
                break
        else:
            self.headers["content-length"] = str(num_bytes)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_pieces(chain(opening, pieces), send)
        await send({"type": "http.response.body", "body": b""})


def as_engine_error(error: Exception) -> EngineError:
    """Any other exception is a fault of ours. It is logged, and the caller is told no more than its type."""
    if isinstance(error, EngineError):
        return error
    if shortage := shortage_behind(error):
        return UnavailableError(shortage)
    logger.error("a request failed", exc_info=error)
    return EngineError(f"internal error ({type(error).__name__}); the server's log has the details")


def error_reply(error: EngineError, scope: Scope | None = None, headers: Mapping[str, str] | None = None) -> JsonReply:
    """The one shape of every error."""
    headers = {**_ERROR_HEADERS.get(error.status, {}), **(headers or {})}
    return JsonReply(_error_body(error, scope), error.status, headers)


def _error_body(error: EngineError, scope: Scope | None) -> dict[str, Any]:
    """OpenAI's `code` is a string. The older routes have SGLang's number there, unless the server is told otherwise."""
    body = error.to_dict()
    if scope and scope["path"].startswith("/v1/" if scope[SCOPE_KEY].config.strict_openai_types else "/v1/responses"):
        body["error"]["code"] = body["error"]["code_name"]
    return body


class EventStream(Response):
    """Server-sent events: one for each item, one for an error if the items end in it, and then [DONE]."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[Any], *, named: bool = False) -> None:
        """A `named` event has its item's `type` as its name. The last one ends the stream, with no [DONE]."""
        self._events = events
        self._named = named
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        ending = b"" if self._named else b"data: [DONE]\n\n"
        try:
            async for event in self._events:
                name = f"event: {event['type']}\n".encode() if self._named else b""
                if is_one_piece(event):
                    await send({"type": "http.response.body", "body": name + event_bytes(event), "more_body": True})
                else:
                    data = map(_on_one_line, json_pieces(event))
                    await _send_pieces(chain([name, b"data: "], data, [b"\n\n"]), send)
        except Exception as error:
            ending = event_bytes(_error_body(as_engine_error(error), scope)) + ending
        await send({"type": "http.response.body", "body": ending})


def event_bytes(content: Any) -> bytes:
    """One server-sent event."""
    return b"data: " + _on_one_line(json_bytes(content)) + b"\n\n"


def _on_one_line(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


async def _send_pieces(pieces: Iterable[bytes], send: Send) -> None:
    """A piece is made only once the socket has room, so a slow reader holds up no more than its own reply."""
    chunk = bytearray()
    async for piece in paced(pieces):
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
            chunk.clear()
    await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
