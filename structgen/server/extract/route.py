"""The route."""

from collections.abc import AsyncIterator
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from structgen.engine.errors import EngineError, RequestError
from structgen.engine.wire.sizes import by_size
from structgen.engine.wire.validation import parse, suggest
from structgen.server.bodies.parsing import parse_body
from structgen.server.config import ServerConfig
from structgen.server.exchange import Exchange, exchange_of
from structgen.server.extract.wire import ExtractReply, ExtractRequest
from structgen.server.openapi import documented
from structgen.server.responses import EventStream

_EXAMPLE = {
    "text": "Oakfield Cycles sold a folding bike.",
    "json_schema": {
        "type": "object",
        "properties": {"seller": {"type": "string", "x-verbatim": True}},
        "required": ["seller"],
    },
}

router = APIRouter(default_response_class=Response)


@router.post("/extract", openapi_extra=documented(ExtractRequest, ExtractReply, streams=True, example=_EXAMPLE))
async def extract(request: Request) -> Response:
    """Turn a document of any length into a record, with a confidence for each field."""
    exchange = exchange_of(request)
    raw = exchange.raw_body
    sent = await exchange.json()
    body = await by_size(sent, _checked_body, sent, exchange.config)
    replies = exchange.closed_at_end(request.app.state.extract_relay.replies(exchange, raw, len(body.text)))
    first = await anext(replies)  # Before any header is sent, so that bad input is a real 400 in a stream too.
    if not body.stream:
        return Response(first, media_type="application/json")
    return EventStream(_events(first, replies, exchange))


def _checked_body(body: dict[str, Any], config: ServerConfig) -> ExtractRequest:
    examples, most = body.get("examples"), config.max_extract_examples
    if isinstance(examples, list) and len(examples) > most:
        raise RequestError(f"holds {len(examples)}, more than --max-extract-examples ({most})", "examples")
    if body.get("validation_retries") is not None:
        cause = "has no effect here: only a Pydantic validator causes a retry, and a JSON schema has none"
        raise RequestError(cause, "validation_retries")
    for name in (name for name, value in body.items() if name not in ExtractRequest.model_fields and value is not None):
        raise RequestError(f"is not a field of /extract{suggest(name, ExtractRequest.model_fields)}", name[:80])
    request = parse(ExtractRequest, body)
    if isinstance(request.json_schema, str):  # As text it has escaped the checks of the body.
        try:
            parse_body(request.json_schema.encode(), config)
        except RequestError as error:
            raise RequestError(error.cause.removeprefix("the request body "), "json_schema") from None
    return request


async def _events(first: bytes, rest: AsyncIterator[bytes], exchange: Exchange) -> AsyncIterator[orjson.Fragment]:
    try:
        yield orjson.Fragment(first)
        async for reply in rest:
            yield orjson.Fragment(reply)
    except EngineError as error:
        exchange.error = error
        raise
