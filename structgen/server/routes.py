"""The native routes, with the busiest first."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from structgen.engine.errors import RequestError, UnavailableError
from structgen.engine.wire import replies, requests
from structgen.engine.wire.validation import quote
from structgen.server.exchange import exchange_of
from structgen.server.metrics import metrics_text
from structgen.server.openapi import documented
from structgen.server.responses import EventStream, JsonReply

_EXAMPLE = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "sampling_params": {
        "temperature": 0,
        "max_new_tokens": 32,
        "json_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_GENERATED = replies.GenerateReply | list[replies.GenerateReply]
_PLAIN = {"responses": {"200": {"content": {"text/plain": {"schema": {"type": "string"}}}}}}
_WAIT = {"name": "timeout", "in": "query", "schema": {"type": "number", "minimum": 0}}

router = APIRouter(default_response_class=Response)


def _route(methods: str, paths: str, extra: dict[str, Any] | None = None) -> Callable[[Any], Any]:
    """Serve each method at each path. Every pair is a route of its own, so that OpenAPI gives it an id of its own."""

    def add(endpoint: Any) -> Any:
        for path, method in itertools.product(paths.split(), methods.split()):
            router.api_route(path, methods=[method], openapi_extra=extra, include_in_schema=method != "HEAD")(endpoint)
        return endpoint

    return add


@_route("POST PUT", "/generate", documented(requests.GenerateRequest, _GENERATED, streams=True, example=_EXAMPLE))
async def generate(request: Request) -> Response:
    """Continue a prompt, or a batch of them, under an optional constraint."""
    exchange = exchange_of(request)
    reply = await exchange.generate(await exchange.json())
    return JsonReply(reply) if isinstance(reply, dict | list) else EventStream(reply)


@_route("POST PUT", "/encode", documented(requests.EncodeRequest, replies.EncodeReply | list[replies.EncodeReply]))
async def encode(request: Request) -> Response:
    """Embed texts. The server must have been started with --is-embedding."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.encode(await exchange.json()))


@_route("POST", "/check", documented(requests.CheckRequest, replies.CheckReply))
async def check(request: Request) -> Response:
    """Say whether a constraint is enforced, and try it on instances and random outputs, without running the model."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.backend.check(await exchange.json()))


@_route("POST", "/tokenize /v1/tokenize", documented(requests.TokenizeRequest, replies.TokenizeReply))
async def tokenize(request: Request) -> Response:
    """The tokens of a prompt or of a conversation."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.backend.tokenize(await exchange.json()))


@_route("POST", "/detokenize /v1/detokenize", documented(requests.DetokenizeRequest, replies.DetokenizeReply))
async def detokenize(request: Request) -> Response:
    """The text of tokens."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.backend.detokenize(await exchange.json()))


@_route("POST", "/abort_request", documented(requests.AbortRequest))
async def abort_request(request: Request) -> Response:
    """End a request, which then returns the text that it has. An unknown id is no error."""
    exchange = exchange_of(request)
    await exchange.backend.abort(await exchange.json())
    return Response()


@_route("GET POST", "/flush_cache", {**_PLAIN, "parameters": [_WAIT]})
async def flush_cache(request: Request) -> Response:
    """Empty the prefix cache. It is refused while requests are active."""
    text, seconds = request.query_params.get("timeout", "0"), math.nan
    with contextlib.suppress(ValueError):
        seconds = float(text)
    if not 0 <= seconds < math.inf:
        raise RequestError(f"must be a number of seconds, got {quote(text)}", "timeout")
    await exchange_of(request).backend.flush_cache(seconds)
    return PlainTextResponse("Cache flushed.\n")


@_route("GET HEAD", "/health /ready")
async def health(request: Request) -> Response:
    """An empty 200, or 503 while the server is starting, stopping or stuck."""
    request.app.state.gate.check_open()
    await exchange_of(request).backend.health()
    return Response()


@_route("GET", "/health_generate")
async def health_generate(request: Request) -> Response:
    """Like /health, but proves that the model runs."""
    request.app.state.gate.check_open()
    await exchange_of(request).backend.health(generate=True)
    return Response()


@_route("GET", "/model_info /get_model_info", documented(gives=replies.ModelInfo))
async def model_info(request: Request) -> Response:
    """Which model is served, and what it can do."""
    return JsonReply(await exchange_of(request).backend.model_info())


@_route("GET", "/server_info /get_server_info", documented(gives=dict[str, Any]))
async def server_info(request: Request) -> Response:
    """The launch settings in force, and the state of each replica."""
    exchange = exchange_of(request)
    settings = dataclasses.asdict(exchange.config)
    del settings["api_key"]
    held = {"held_body_bytes": request.app.state.gate.body_memory.used}
    return JsonReply({**settings, **held, **await exchange.backend.server_info()})


@_route("GET", "/metrics", _PLAIN)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    exchange, families = exchange_of(request), []
    with contextlib.suppress(UnavailableError):
        families = await exchange.backend.metrics()
    text = metrics_text([*request.app.state.gate.replies.collect(), *families], exchange.config.metrics_prefix)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
