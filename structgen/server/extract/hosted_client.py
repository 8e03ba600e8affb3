"""The async client as the server runs it: its requests go straight to the backend, and its logic runs on threads."""

import asyncio
import inspect
import json
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import httpx

from structgen.client.async_client import AsyncClient
from structgen.client.base_client import DEFAULT_CONCURRENCY
from structgen.client.errors import ClientError, InputError, InvalidOutputError, TruncatedError
from structgen.client.extract.result import ChunkError, Result
from structgen.client.http.side_by_side import Lanes
from structgen.client.http.steps import Flow, Step, advance, emitting
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.engine.wire.requests import GenerateOptions
from structgen.server.exchange import Exchange
from structgen.server.extract.extractions import BACKEND_URL, Extractions
from structgen.server.extract.wire import ExtractRequest
from structgen.server.responses import event_bytes, json_bytes

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(4, "structgen-extract")  # None is started before it is needed.
# The field of /extract behind each field of the requests that the client makes.
_PARAMS = {"sampling_params.json_schema": "json_schema", "messages": "text", "source": "text", "image_data": "images"}


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    """Run a part of an extraction on a thread, so that a long document pauses nobody's stream."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, function, *arguments)


class HostedClient(AsyncClient):
    """Drives the flow of one request."""

    def __init__(self, exchange: Exchange, extractions: Extractions) -> None:
        self.notices: list[str] = []
        self._extractions = extractions
        self._turn = threading.Lock()
        self._one_thread = asyncio.Lock()  # Or its chunks would fill the pool, waiting for their turn.
        self._transport = _BackendTransport(exchange)
        super().__init__(BACKEND_URL, api_key="", transport=self._transport)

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
        async with self._one_thread:
            return await off_loop(self._in_turn, advance, flow, outcome)

    def _close_flow(self, flow: Flow[None]) -> None:
        if inspect.getgeneratorstate(flow) != inspect.GEN_CLOSED:
            _THREADS.submit(self._in_turn, flow.close)

    def _in_turn(self, function: Callable[..., T], *arguments: Any) -> T:
        """A step goes on running after its request is cancelled, and the flow can be closed only after that."""
        with self._turn:
            return function(*arguments)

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


class _BackendTransport(httpx.AsyncBaseTransport):
    """A refusal becomes a reply, since the flow may have another way to go on. Any other failure ends the flow."""

    def __init__(self, exchange: Exchange) -> None:
        self.refusals: dict[str, EngineError] = {}  # By message. The client's errors keep fewer details.
        self._exchange = exchange

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            reply = await self._call(request.url.path, await off_loop(json.loads, request.content or "{}"))
        except EngineError as error:
            return httpx.Response(error.status, content=json_bytes(self._refusal(error)))
        if isinstance(reply, dict | list):
            return httpx.Response(200, content=json_bytes(_unless_aborted(reply)))
        return httpx.Response(200, content=self._events(reply))

    async def _call(self, path: str, body: dict[str, Any]) -> Any:
        if path == "/model_info":
            return await self._exchange.backend.model_info()
        if path == "/tokenize":
            return {"count": (await self._exchange.backend.tokenize(body))["count"]}
        assert path == "/generate", path
        return await self._exchange.generate(body, GenerateOptions(incremental=False))

    async def _events(self, events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield event_bytes(_unless_aborted(event))
        except EngineError as error:
            yield event_bytes(self._refusal(error))
        yield b"data: [DONE]\n\n"

    def _refusal(self, error: EngineError) -> dict[str, Any]:
        if error.status != 400:
            raise error
        self.refusals[str(error)] = error
        return error.to_dict()


def _unless_aborted(reply: Any) -> Any:
    """An operator who aborts one chunk means the whole document, which the flow would go on with."""
    for sample in reply if isinstance(reply, list) else [reply]:
        if (finish := sample.get("meta_info", {}).get("finish_reason")) and finish["type"] == "abort":
            raise UnavailableError(f"the request was aborted: {finish.get('message')}")
    return reply
