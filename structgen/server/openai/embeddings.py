"""POST /v1/embeddings."""

import base64
import struct
from array import array
from typing import Any

from fastapi import Request, Response

from structgen.engine.errors import EngineError, RequestError
from structgen.engine.wire.lazy import LazyList
from structgen.engine.wire.sizes import by_size
from structgen.engine.wire.validation import quote
from structgen.server.exchange import exchange_of
from structgen.server.openai.envelope import usage
from structgen.server.openai.foreign_fields import parse_request
from structgen.server.openai.native_call import prompt_field, renamed
from structgen.server.openai.requests import EmbeddingRequest
from structgen.server.openai.served_model import served_model
from structgen.server.responses import JsonReply


async def embeddings(http: Request) -> Response:
    """Embed texts. The server must have been started with --is-embedding."""
    exchange, served = exchange_of(http), await served_model(http)
    body = await exchange.json()
    request = await by_size(body, parse_request, EmbeddingRequest, body)
    if served.adapter_in(request.model):
        raise RequestError("adapters do not apply to embeddings", "model")
    field = prompt_field(request.input)
    try:
        reply = await exchange.encode({field: request.input, "rid": request.rid})
    except EngineError as error:
        raise renamed(error, {field: "input"}) from None
    replies = dict(enumerate(reply if isinstance(reply, list) else [reply]))
    size = len(replies[0]["embedding"])
    if request.dimensions not in (None, size):
        raise RequestError(f"this model's embeddings have {size}, not {quote(request.dimensions)}", "dimensions")
    spell = _base64 if request.encoding_format == "base64" else array.tolist

    def entry(index: int) -> dict[str, Any]:
        return {"object": "embedding", "index": index, "embedding": spell(replies[index]["embedding"])}

    data = LazyList(range(len(replies)), entry, size)
    return JsonReply(
        {"object": "list", "model": request.model or served.name, "data": data, "usage": usage(replies, 1)}
    )


def _base64(vector: "array[float]") -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
