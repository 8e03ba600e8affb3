"""What every HTTP request passes through: the key, the limits, the watch for a hang-up, and the log line."""

import hashlib
import hmac
import logging
import time
from collections.abc import Sequence
from urllib.parse import quote as url_quote

from prometheus_client import Counter
from starlette.requests import Request, empty_receive
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from structgen.engine.errors import RequestError, UnavailableError
from structgen.host.shortages import causes
from structgen.server.backend import Backend
from structgen.server.bodies.memory import BodyMemory
from structgen.server.config import ServerConfig
from structgen.server.docs_page import PATHS as DOCS_PATHS
from structgen.server.exchange import SCOPE_KEY, Exchange
from structgen.server.playground.route import FILES as PLAYGROUND_FILES
from structgen.server.responses import as_engine_error, error_reply
from structgen.server.transfer import Transfer

logger = logging.getLogger(__name__)

PROBE_PATHS = frozenset({"/health", "/health_generate", "/ready", "/metrics"})
OPEN_PATHS = PROBE_PATHS | DOCS_PATHS | set(PLAYGROUND_FILES)
_WHILE_DRAINING = PROBE_PATHS | {"/abort_request"}
# Their endpoints take only the request.
_DIRECT_PATHS = ("/generate", "/v1/chat/completions", "/v1/completions", "/v1/responses")
_HUNG_UP = 499  # Logged, as nginx does, when the client goes away first. It is never sent.


class GateState:
    """What the gate shares with the routes and with whoever stops the server."""

    def __init__(self, config: ServerConfig) -> None:
        self.body_memory = BodyMemory(config.max_body_memory)
        self.draining = False
        self.in_flight = 0
        self.replies = Counter("http_requests", "HTTP requests.", ("route", "status"), registry=None)

    def check_open(self) -> None:
        """Raise UnavailableError once the server is stopping."""
        if self.draining:
            raise UnavailableError("the server is shutting down")


class Gate:
    """ASGI middleware. A route runs only once its body is whole, and is cancelled if the client goes away."""

    def __init__(
        self, app: ASGIApp, backend: Backend, config: ServerConfig, state: GateState, routes: Sequence[BaseRoute]
    ) -> None:
        self._app = app
        posts = (route for route in routes if isinstance(route, Route) and "POST" in (route.methods or ()))
        self._direct = {route.path: route for route in posts if route.path in _DIRECT_PATHS}
        self._backend = backend
        self._config = config
        self._state = state
        self._key = None if config.api_key is None else hashlib.sha256(config.api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start = time.perf_counter()
        exchange = scope[SCOPE_KEY] = Exchange(self._backend, self._config, self._state.body_memory)
        transfer = Transfer(receive, send, self._config.client_timeout)
        self._state.in_flight += 1
        try:
            await transfer.run(lambda: self._handle(scope, exchange, transfer))
        finally:
            self._state.in_flight -= 1
            self._record(scope, exchange, transfer.status if transfer.complete else _HUNG_UP, start)
            await exchange.close()

    async def _handle(self, scope: Scope, exchange: Exchange, transfer: Transfer) -> None:
        try:
            headers = dict(scope["headers"])
            self._admit(scope["path"], headers)
            await transfer.read_body(headers.get(b"content-length"), self._config.max_body_bytes, exchange.receive)
            await self._route(scope, transfer.send)
        except Exception as error:
            exchange.error = as_engine_error(error)
            # Its frames hold the body, in a cycle that would outlive the request. They are dropped and not cleared,
            # since one may belong to a task that goes on, and clearing would end that.
            for cause in causes(error):
                cause.__traceback__ = None
            if not transfer.status:
                await error_reply(exchange.error, scope)(scope, empty_receive, transfer.send)

    async def _route(self, scope: Scope, send: Send) -> None:
        """Routes get the body from the exchange. Beside a GPU this process sets the pace, so some skip the router."""
        route = self._direct.get(scope["path"]) if scope["method"] == "POST" else None
        if route is None:
            return await self._app(scope, empty_receive, send)
        scope["route"] = route
        reply = await route.endpoint(Request(scope))
        await reply(scope, empty_receive, send)

    def _admit(self, path: str, headers: dict[bytes, bytes]) -> None:
        if self._key is not None and path not in OPEN_PATHS:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            # Digests have one length, so the time taken does not even tell how long the key is.
            matches = hmac.compare_digest(hashlib.sha256(token.strip()).digest(), self._key)
            if not matches or scheme.lower() != b"bearer":
                raise RequestError("the API key is missing or wrong; send Authorization: Bearer <key>", status=401)
        if path not in _WHILE_DRAINING:
            self._state.check_open()

    def _record(self, scope: Scope, exchange: Exchange, status: int, start: float) -> None:
        route = getattr(scope.get("route"), "path", "other")  # Never the caller's own path, so the labels stay few.
        self._state.replies.labels(route, status).inc()
        level = logging.DEBUG if scope["path"] in PROBE_PATHS else logging.INFO
        if logger.isEnabledFor(level):
            path = url_quote(scope["path"][:200], errors="replace")
            seconds, summary = time.perf_counter() - start, exchange.summary()
            if key := self._config.api_key:
                path, summary = path.replace(url_quote(key), "***"), summary.replace(key, "***")
            logger.log(level, "%s %s %d %.3fs%s", scope["method"], path, status, seconds, summary)
