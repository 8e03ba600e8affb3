"""The page's web server. It listens on loopback, and gives and takes a job's data only with this run's token."""

from __future__ import annotations

import mimetypes
import re
import secrets
import sqlite3
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any, NamedTuple

from structgen.client import exact_json
from structgen.client.batch.review.desk import Desk
from structgen.client.errors import InputError

_PAGE = {f"/{file.name}": file for file in files(__package__).joinpath("page").iterdir()}
_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")  # Any port, since a tunnel may begin at another.
_RECORD_PATH = re.compile(r"/api/records/([0-9]{1,12})(/\w+)?")
_MOST_BODY_BYTES = 16 << 20


class _Reply(NamedTuple):
    content: bytes
    content_type: str
    status: HTTPStatus = HTTPStatus.OK


class ReviewServer(ThreadingHTTPServer):
    """Serves a desk. Browsers hold idle connections open, hence the threads; one at a time is at the desk."""

    def __init__(self, desk: Desk, port: int) -> None:
        self.desk: Desk | None = desk
        self.turn = threading.Lock()
        self.token = secrets.token_urlsafe(24)
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/#{self.token}"  # No request or Referer holds a fragment.

    def service_actions(self) -> None:
        with self.turn:
            if self.desk:
                self.desk.write_if_idle()

    def server_close(self) -> None:
        """Wait for a verdict that is being stored, and take none after it."""
        with self.turn:
            self.desk = None
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer

    def handle(self) -> None:
        with suppress(ConnectionError):  # The tab was closed.
            super().handle()

    def do_GET(self) -> None:
        try:
            reply = self._reply()
        except InputError as error:
            reply = _refusal(HTTPStatus.CONFLICT, str(error))
        except (ValueError, RecursionError) as error:
            reply = _refusal(HTTPStatus.BAD_REQUEST, f"the request cannot be read: {error}")
        except (OSError, sqlite3.Error) as error:
            reply = _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"this was not done: {error}")
        self.send_response(reply.status)
        for name, value in (_HEADERS | {"Content-Type": reply.content_type}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(reply.content)))
        self.end_headers()
        self.wfile.write(reply.content)

    do_POST = do_PUT = do_DELETE = do_GET

    def _reply(self) -> _Reply:
        host, origin = self.headers.get("Host", ""), self.headers["Origin"]
        # Another site can point a name of its own at 127.0.0.1, and the browser then lets it read the answers.
        if not _OWN_HOST.fullmatch(host) or origin not in (None, f"http://{host}"):
            return _refusal(HTTPStatus.FORBIDDEN, "only the review page itself may call this server")
        file = _PAGE.get("/index.html" if self.path == "/" else self.path)
        if file and self.command == "GET":
            return _Reply(file.read_bytes(), f"{_PAGE_TYPES[file.name.rpartition('.')[2]]}; charset=utf-8")
        given = self.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(given, f"Bearer {self.server.token}".encode()):
            return _refusal(HTTPStatus.FORBIDDEN, "open the whole address that `structgen review` last printed")
        length = int(self.headers.get("Content-Length", 0))
        if not 0 <= length <= _MOST_BODY_BYTES:
            return _refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a record may have {_MOST_BODY_BYTES} bytes at most")
        body = self.rfile.read(length).decode()
        with self.server.turn:
            if self.server.desk is None:
                return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, "`structgen review` has ended")
            return _answer(self.server.desk, self.command, self.path, body)

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is for the command's own messages."""


def _answer(desk: Desk, method: str, path: str, body: str) -> _Reply:
    position = -1
    if (found := _RECORD_PATH.fullmatch(path)) and int(found[1]) < len(desk):
        position, path = int(found[1]), f"record{found[2] or ''}"
    match method, path, position >= 0:
        case "GET", "/api/job", _:
            return _json(desk.job() | {"progress": desk.progress()})
        case "GET", "/api/labels", _:
            return _Reply(desk.labels(), "application/jsonl")
        case "GET", "record", True:
            return _json(desk.record(position))
        case "GET", "record/image", True:
            image = desk.image(position)
            return _Reply(image.read_bytes(), mimetypes.guess_type(image.name)[0] or "application/octet-stream")
        case "POST", "record/page", True:
            return _Reply(desk.page(position, int(body)), "image/jpeg")
        case "POST", "record/meaning", True:
            return _json({"value": exact_json.dumps(desk.meaning(position, *_selection(body)))})
        case "PUT", "record/verdict", True:
            if found_problems := desk.judge(position, exact_json.loads(body)):
                listed = [{"pointer": pointer, "message": message} for pointer, message in found_problems]
                return _json({"error": "the schema refuses this", "problems": listed}, HTTPStatus.UNPROCESSABLE_ENTITY)
            return _json(desk.progress(position))
        case "DELETE", "record/verdict", True:
            desk.undo(position)
            return _json(desk.progress(position))
    return _refusal(HTTPStatus.NOT_FOUND, "there is no such page or record")


def _selection(body: str) -> tuple[list[str | int], str]:
    match exact_json.loads(body):
        case {"path": list(path), "quote": str(quote)} if all(isinstance(key, str | int) for key in path):
            return path, quote
    raise ValueError('it needs a "path" of keys and a "quote"')


def _json(data: Any, status: HTTPStatus = HTTPStatus.OK) -> _Reply:
    return _Reply(exact_json.dumps(data).encode(errors="backslashreplace"), "application/json", status)


def _refusal(status: HTTPStatus, message: str) -> _Reply:
    return _json({"error": message}, status)
