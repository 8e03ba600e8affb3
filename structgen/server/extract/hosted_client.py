"""The async client as a worker runs it: its requests go back to the server, and its steps are timed."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

import httpx

from structgen.client.async_client import AsyncClient
from structgen.client.base_client import DEFAULT_CONCURRENCY
from structgen.client.errors import ClientError, InputError, InvalidOutputError, TruncatedError
from structgen.client.extract.result import ChunkError, Result
from structgen.client.http.side_by_side import Lanes
from structgen.client.http.steps import Flow, Step, advance, emitting
from structgen.engine.errors import EngineError, RequestError
from structgen.server.extract.cpu_limit import CpuLimit, OverrunError
from structgen.server.extract.extractions import BACKEND_URL, Extractions
from structgen.server.extract.link import Answer, Call, Drop, Link
from structgen.server.extract.wire import ExtractRequest
from structgen.server.responses import json_bytes

T = TypeVar("T")

# The field of /extract behind each field of the requests that the client makes.
_PARAMS = {
    "sampling_params.json_schema": "json_schema",
    "messages": "text",
    "source": "text",
    "image_data": "images",
    "sampling_params.thinking_token_budget": "thinking_token_budget",
}


class TooCostlyError(Exception):
    """The extraction has passed its limit of CPU time."""


class HostedClient(AsyncClient):
    """Drives the flow of one request."""

    def __init__(self, transport: "ServerTransport", extractions: Extractions, limit: CpuLimit) -> None:
        self.notices: list[str] = []
        self._extractions = extractions
        self._limit = limit
        self._transport = transport
        super().__init__(BACKEND_URL, api_key="", transport=transport)

    def step(self, function: Callable[..., T], *arguments: Any) -> T:
        """Do some of the extraction's work, within its limit of CPU time."""
        try:
            return self._limit.run(function, *arguments)
        except OverrunError:
            raise TooCostlyError from None

    async def results(self, request: ExtractRequest) -> AsyncGenerator[Result, None]:
        """The partial results of a stream, and the final one. Raises EngineError."""

        def flow() -> Flow[None]:
            extraction = self._extractions.get(request.json_schema, request.options())
            self.notices += extraction.notices
            lanes = Lanes(DEFAULT_CONCURRENCY).expect(1)
            yield from emitting(extraction.run(request.document(), lanes, stream=request.stream))

        items = self._drive(flow())
        try:
            async for result in items:
                yield result
        except ClientError as error:
            raise self._engine_error(error) from None
        except RecursionError:
            raise RequestError("is nested too deeply", "json_schema") from None
        finally:
            await items.aclose()
            await self.close()

    async def _advance(self, flow: Flow[None], outcome: Any) -> Step | None:
        return self.step(advance, flow, outcome)

    def _engine_error(self, error: ClientError) -> EngineError:
        if isinstance(error, ChunkError):
            first = self._engine_error(next(iter(error.failures.values())))
            details = {"failed_spans": list(error.failures), "partial_text": error.partial and error.partial.text}
            cause = f"{len(error.failures)} of the text's chunks failed, the first because {first.cause}"
            return EngineError(cause, first.param, first.status, first.details | details)
        if isinstance(error, TruncatedError | InvalidOutputError):
            return RequestError(str(error), details={"kind": type(error).__name__, "text": error.text})
        if refusal := self._transport.refusals.get(str(error)):
            param = refusal.param or ""
            param = _PARAMS.get(param.partition("[")[0], param)
            return EngineError(refusal.cause, param or None, refusal.status, refusal.details)
        return EngineError(str(error), status=400 if isinstance(error, InputError) else error.status)


class ServerTransport(httpx.AsyncBaseTransport):
    """Has the server make each call. A stream's events are fetched one by one, so none piles up here."""

    def __init__(self, link: Link) -> None:
        self.refusals: dict[str, EngineError] = {}  # By message. The client's errors keep fewer details.
        self._link = link
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[tuple[Answer, bytes]]] = {}

    def deliver(self, answer: Answer, content: bytes) -> None:
        """Hand an answer to the call that waits for it, if one still does."""
        if (future := self._awaited.pop(answer.number, None)) and not future.done():
            future.set_result((answer, content))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        number = next(self._numbers)
        status, content = await self.ask(Call(number, request.url.path), request.content)
        if content:
            return httpx.Response(status, content=content)
        return httpx.Response(status, stream=_Events(self, number))

    async def ask(self, call: Call, body: bytes = b"") -> tuple[int, bytes]:
        """The status and the JSON of an answer."""
        future = self._awaited[call.number] = asyncio.get_running_loop().create_future()
        self._link.send(call, body)
        try:
            answer, content = await future
        except asyncio.CancelledError:
            self.drop(call.number)
            raise
        if answer.refusal is None:
            return 200, content
        self.refusals[str(answer.refusal)] = answer.refusal
        return answer.refusal.status, json_bytes(answer.refusal.to_dict())

    def drop(self, number: int) -> None:
        self._link.send(Drop(number))


class _Events(httpx.AsyncByteStream):
    def __init__(self, transport: ServerTransport, number: int) -> None:
        self._transport, self._number = transport, number

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while event := (await self._transport.ask(Call(self._number)))[1]:
            yield b"data: " + event + b"\n\n"
        yield b"data: [DONE]\n\n"

    async def aclose(self) -> None:
        self._transport.drop(self._number)
