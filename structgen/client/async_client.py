"""The asyncio client."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, Self, Unpack

import httpx

from structgen.client.base_client import DEFAULT_CONCURRENCY, BaseClient, read_ahead
from structgen.client.extract.documents import Document
from structgen.client.extract.extraction import Extraction, ExtractOptions
from structgen.client.extract.result import Result
from structgen.client.http.protocol import Json
from structgen.client.http.steps import Emit, Flow, Pause, Read, Send, Step, advance, emitting

Documents = Iterable[str | Document] | AsyncIterable[str | Document]


class AsyncClient(BaseClient):
    """`Client` for asyncio. Cancelling a call, or closing its stream, aborts the request."""

    _http_type = httpx.AsyncClient

    async def close(self) -> None:
        """Close the connections."""
        for http in self._connections.retire():
            await http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def model_info(self) -> Json:
        """What the server says of its model."""
        return await self._finish(emitting(self._api.model_info()))

    def generate(self, text: Any = None, sampling_params: Any = None, *, stream: bool = False, **fields: Any) -> Any:
        """`Client.generate`: await it, or with `stream` read it with `async for`."""
        flow = self._generate_flow(text, sampling_params, stream, fields)
        return _Stream(self._drive(flow)) if stream else self._finish(flow)

    def extract(
        self,
        document: str | Document,
        schema: Any,
        *,
        images: Sequence[Any] = (),
        stream: bool = False,
        **options: Unpack[ExtractOptions],
    ) -> Any:
        """`Client.extract`: await it, or with `stream` read it with `async for`."""
        flow = self._extract_flow(document, schema, images, stream, options)
        return _Stream(self._drive(flow)) if stream else self._finish(flow)

    def extract_many(
        self,
        documents: Documents,
        schema: Any,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[ExtractOptions],
    ) -> AsyncGenerator[Result, None]:
        """`Client.extract_many`, for `async for`. The documents may come from an async iterable."""
        window = read_ahead(documents, concurrency)
        return self._in_order(self._extraction(schema, options), documents, concurrency, window)

    async def _in_order(
        self, extraction: Extraction, documents: Documents, concurrency: int, window: int
    ) -> AsyncGenerator[Result, None]:
        # A task of its own reads the documents, so that a source that is slow to give one delays no result.
        running, room = asyncio.Semaphore(concurrency), asyncio.Semaphore(window)
        started: asyncio.Queue[bool] = asyncio.Queue()
        pending: deque[asyncio.Task[Result]] = deque()

        async def extract(document: str | Document) -> Result:
            async with running:
                return await self._finish(emitting(extraction.attempt(document)))

        async def read() -> None:
            try:
                async for document in _each(documents):
                    pending.append(asyncio.create_task(extract(document)))
                    started.put_nowait(True)
                    await room.acquire()
            finally:
                started.put_nowait(False)

        reader = asyncio.create_task(read())
        try:
            while await started.get():
                yield await pending.popleft()
                room.release()
            await reader  # Raises what the caller's iterable raised.
        finally:
            for task in (reader, *pending):
                task.cancel()
            await asyncio.gather(reader, *pending, return_exceptions=True)

    async def _finish(self, flow: Flow[None]) -> Any:
        async with aclosing(self._drive(flow)) as items:
            return await anext(items)

    async def _advance(self, flow: Flow[None], outcome: Any) -> Step | None:
        """All of a flow's own work happens here. The server moves it to a thread."""
        return advance(flow, outcome)

    async def _drive(self, flow: Flow[None]) -> AsyncGenerator[Any, None]:
        outcome: Any = None
        async with AsyncExitStack() as call, AsyncExitStack() as open_response:
            http = call.enter_context(self._connections.borrow())
            while step := await self._advance(flow, outcome):
                outcome = None
                try:
                    match step:
                        case Send(request):
                            await open_response.aclose()
                            outcome = await http.send(request, stream=True)
                            open_response.push_async_callback(outcome.aclose)
                            body = await open_response.enter_async_context(aclosing(outcome.aiter_bytes()))
                        case Read():
                            outcome = await anext(body, None)
                        case Pause(seconds):
                            await asyncio.sleep(seconds)
                        case Emit(item):
                            yield item
                except httpx.RequestError as error:
                    outcome = error


class _Stream:
    """An async iterator that may also be awaited first, as the streams of other clients must be."""

    def __init__(self, items: AsyncGenerator[Any, None]) -> None:
        self._items = items

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._items)

    async def aclose(self) -> None:
        await self._items.aclose()


async def _each(documents: Documents) -> AsyncGenerator[str | Document, None]:
    if isinstance(documents, AsyncIterable):
        async for document in documents:
            yield document
    else:
        for document in documents:
            yield document
