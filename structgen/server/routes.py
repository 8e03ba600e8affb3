"""The native routes."""

import contextlib
import dataclasses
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


async def generate(request: Request) -> Response:
    """Continue a prompt, or a batch of them, under an optional constraint."""
    exchange = exchange_of(request)
    reply = await exchange.generate(exchange.body())
    return JsonReply(reply) if isinstance(reply, dict | list) else EventStream(reply)


async def encode(request: Request) -> Response:
    """Embed texts. The server must have been started with --is-embedding."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.encode(exchange.body()))


async def check(request: Request) -> Response:
    """Say whether a schema is enforced, without running the model."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.backend.check(exchange.body()))


async def tokenize(request: Request) -> Response:
    """The tokens of a prompt or of a conversation."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.backend.tokenize(exchange.body()))


async def detokenize(request: Request) -> Response:
    """The text of tokens."""
    exchange = exchange_of(request)
    return JsonReply(await exchange.backend.detokenize(exchange.body()))


async def abort_request(request: Request) -> Response:
    """End a request, which then returns the text that it has. An unknown id is no error."""
    exchange = exchange_of(request)
    await exchange.backend.abort(exchange.body())
    return Response()


async def flush_cache(request: Request) -> Response:
    """Empty the prefix cache. It is refused while requests are active."""
    text, seconds = request.query_params.get("timeout", "0"), math.nan
    with contextlib.suppress(ValueError):
        seconds = float(text)
    if not 0 <= seconds < math.inf:
        raise RequestError(f"must be a number of seconds, got {quote(text)}", "timeout")
    await exchange_of(request).backend.flush_cache(seconds)
    return PlainTextResponse("Cache flushed.\n")


async def health(request: Request) -> Response:
    """An empty 200, or 503 while the server is starting, stopping or stuck."""
    request.app.state.gate.check_open()
    await exchange_of(request).backend.health()
    return Response()


async def health_generate(request: Request) -> Response:
    """Like /health, but proves that the model runs."""
    request.app.state.gate.check_open()
    await exchange_of(request).backend.health(generate=True)
    return Response()


async def model_info(request: Request) -> Response:
    """Which model is served, and what it can do."""
    return JsonReply(await exchange_of(request).backend.model_info())


async def server_info(request: Request) -> Response:
    """The launch settings in force, and the state of each replica."""
    exchange = exchange_of(request)
    settings = dataclasses.asdict(exchange.config)
    del settings["api_key"]
    return JsonReply({**settings, **await exchange.backend.server_info()})


async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    exchange, families = exchange_of(request), []
    with contextlib.suppress(UnavailableError):
        families = await exchange.backend.metrics()
    text = request.app.state.gate.metrics.render(families, exchange.config.metrics_prefix)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def native_router() -> APIRouter:
    """Every native route, with the busiest first."""
    router = APIRouter(default_response_class=Response)

    def add(methods: str, paths: str, endpoint: Callable[..., Any], extra: dict[str, Any]) -> None:
        for path in paths.split():
            for method in methods.split():
                listed = method != "HEAD"
                router.add_api_route(path, endpoint, methods=[method], openapi_extra=extra, include_in_schema=listed)

    generated = replies.GenerateReply | list[replies.GenerateReply]
    add(
        "POST PUT",
        "/generate",
        generate,
        documented(requests.GenerateRequest, generated, streams=True, example=_EXAMPLE),
    )
    encoded = replies.EncodeReply | list[replies.EncodeReply]
    add("POST PUT", "/encode", encode, documented(requests.EncodeRequest, encoded))
    add("POST", "/check", check, documented(requests.CheckRequest, replies.CheckReply))
    add("POST", "/tokenize /v1/tokenize", tokenize, documented(requests.TokenizeRequest, replies.TokenizeReply))
    add(
        "POST",
        "/detokenize /v1/detokenize",
        detokenize,
        documented(requests.DetokenizeRequest, replies.DetokenizeReply),
    )
    add("POST", "/abort_request", abort_request, documented(requests.AbortRequest))
    plain = {"responses": {"200": {"content": {"text/plain": {"schema": {"type": "string"}}}}}}
    wait = {"name": "timeout", "in": "query", "schema": {"type": "number", "minimum": 0}}
    add("GET POST", "/flush_cache", flush_cache, {**plain, "parameters": [wait]})
    add("GET HEAD", "/health /ready", health, {})
    add("GET", "/health_generate", health_generate, {})
    add("GET", "/model_info /get_model_info", model_info, documented(gives=replies.ModelInfo))
    add("GET", "/server_info /get_server_info", server_info, documented(gives=dict[str, Any]))
    add("GET", "/metrics", metrics, plain)
    return router
