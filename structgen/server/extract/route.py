"""The route."""

from collections.abc import AsyncIterator
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from structgen.client import exact_json
from structgen.client.extract.result import Result
from structgen.engine.errors import EngineError, RequestError
from structgen.engine.wire.sizes import by_size
from structgen.engine.wire.validation import parse, suggest
from structgen.server.bodies.parsing import parse_body
from structgen.server.config import ServerConfig
from structgen.server.exchange import Exchange, exchange_of
from structgen.server.extract.hosted_client import HostedClient, off_loop
from structgen.server.extract.wire import ExtractReply, ExtractRequest
from structgen.server.openapi import documented
from structgen.server.responses import EventStream, JsonReply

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
    sent = await exchange.json()
    body = await by_size(sent, _checked_body, sent, exchange.config)
    client = HostedClient(exchange, request.app.state.extractions)
    results = exchange.closed_at_end(client.results(body))
    first = await anext(results)  # Before any header is sent, so that bad input is a real 400 in a stream too.
    if not body.stream:
        return JsonReply(await off_loop(_reply, first, client.notices))
    return EventStream(_replies(first, results, exchange, client.notices))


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


async def _replies(
    first: Result, rest: AsyncIterator[Result], exchange: Exchange, notices: list[str]
) -> AsyncIterator[ExtractReply]:
    try:
        yield await off_loop(_reply, first, notices)
        async for result in rest:
            yield await off_loop(_reply, result, notices)
    except EngineError as error:
        exchange.error = error
        raise


def _reply(result: Result, notices: list[str]) -> ExtractReply:
    value: Any = result.value
    if not result.partial:  # Written from the text, which has every digit, and on one line, as an event must be.
        value = orjson.Fragment(exact_json.dumps(exact_json.loads(result.text)).encode(errors="backslashreplace"))
    fields: Any = result.fields
    return {
        "value": value,
        "fields": fields,
        "confidence": result.confidence,
        "text": result.text.encode(errors="backslashreplace").decode(),
        "steered": result.steered,
        "partial": result.partial,
        "notices": notices,
    }
