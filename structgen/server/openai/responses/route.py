"""POST /v1/responses."""

import itertools
from collections.abc import AsyncIterator
from functools import partial

from fastapi import Request, Response

from structgen.engine.errors import EngineError
from structgen.engine.wire.sizes import aside_if, by_size, is_large
from structgen.server.exchange import exchange_of
from structgen.server.openai.chat import start_chat
from structgen.server.openai.envelope import Event
from structgen.server.openai.responses.as_chat import AsChat
from structgen.server.openai.responses.history import starts_to_try
from structgen.server.openai.responses.request import parse_responses_request
from structgen.server.openai.responses.writer import ResponseWriter
from structgen.server.openai.served_model import served_model
from structgen.server.responses import EventStream, JsonReply, as_engine_error


async def create_response(http: Request) -> Response:
    """Answer a conversation, with text, constrained output or function calls. Nothing is stored."""
    exchange, served = exchange_of(http), await served_model(http)
    body = await exchange.json()
    large = is_large(body)
    request = await aside_if(large, parse_responses_request, body)
    starts = await aside_if(large, starts_to_try, request)
    for start in starts:
        as_chat = await aside_if(large, AsChat, request, body, start)
        try:
            chat, tools = await aside_if(large, as_chat.parsed, served.template.syntax)
            call, grammar, reply = await start_chat(exchange, served, chat, tools, body)
            break
        except EngineError as error:
            if start == starts[-1] or error.details.get("code_name") != "context_length_exceeded":
                raise as_chat.located(error) from None

    sampling = {name: call.settings.get(name, getattr(chat, name)) for name in ("temperature", "top_p")}
    fields = {"id": as_chat.id, "model": request.model or served.name, **sampling}
    writer = await aside_if(large, partial(ResponseWriter, request, fields, grammar, with_logprobs=chat.logprobs))
    if request.stream:
        return EventStream(_numbered(_events(writer, reply, as_chat)), named=True)
    events: list[Event] = await by_size(reply["output_ids"], list, writer.events(reply))
    return JsonReply(events[-1]["response"])


async def _events(writer: ResponseWriter, natives: AsyncIterator[Event], as_chat: AsChat) -> AsyncIterator[Event]:
    for event in writer.opening():
        yield event
    try:
        async for native in natives:
            made: list[Event] = await by_size(native["output_ids"], list, writer.events(native))
            for event in made:
                yield event
    except Exception as error:
        for event in writer.failure(as_chat.located(as_engine_error(error))):
            yield event


async def _numbered(events: AsyncIterator[Event]) -> AsyncIterator[Event]:
    numbers = itertools.count()
    async for event in events:
        yield {**event, "sequence_number": next(numbers)}
