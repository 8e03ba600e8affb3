"""The asyncio client."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Collection, Generator, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, Self, Unpack

import httpx

from structgen.client.base_client import DEFAULT_CONCURRENCY, BaseClient, read_ahead
from structgen.client.extract.documents import Document
from structgen.client.extract.extraction import Extraction, ExtractOptions
from structgen.client.extract.result import Result
from structgen.client.http.protocol import Json
from structgen.client.http.side_by_side import Lanes
from structgen.client.http.steps import (
    MOST_UNREAD,
    Emit,
    Ended,
    Flow,
    Pause,
    Read,
    Receive,
    Send,
    Start,
    Step,
    advance,
    emitting,
)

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
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[ExtractOptions],
    ) -> Any:
        """`Client.extract`: await it, or with `stream` read it with `async for`."""
        flow = self._extract_flow(document, schema, images, stream, concurrency, options)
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
        return self._in_order(self._extraction(schema, options), documents, Lanes(concurrency), window)

    async def _in_order(
        self, extraction: Extraction, documents: Documents, lanes: Lanes, window: int
    ) -> AsyncGenerator[Result, None]:
        # A task of its own reads the documents, so that a source that is slow to give one delays no result.
        running, room = asyncio.Semaphore(lanes.size), asyncio.Semaphore(window)
        started: asyncio.Queue[bool] = asyncio.Queue()
        pending: deque[asyncio.Task[Result]] = deque()

        async def extract(document: str | Document) -> Result:
            async with running:
                return await self._finish(emitting(extraction.attempt(document, lanes)))

        async def read() -> None:
            try:
                async for document in _each(documents):
                    lanes.expect(1)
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
            await cancel_all([reader, *pending])

    async def _finish(self, flow: Flow[None]) -> Any:
        async with aclosing(self._drive(flow)) as items:
            return await anext(items)

    async def _advance(self, flow: Flow[None], outcome: Any) -> Step | None:
        """All of a flow's own work happens here. The server times it."""
        return advance(flow, outcome)

    async def _drive(self, flow: Flow[None]) -> AsyncGenerator[Any, None]:
        outcome: Any = None
        started = _Started(self._drive)
        async with AsyncExitStack() as call, AsyncExitStack() as exchange:
            call.callback(flow.close)  # Others may be waiting for its lanes, or for a reply that it was to share.
            call.push_async_callback(started.stop)
            while step := await self._advance(flow, outcome):
                outcome = None
                if isinstance(step, Send | Start | Receive):
                    await exchange.aclose()
                try:
                    match step:
                        case Send(request):
                            http = exchange.enter_context(self._connections.borrow())
                            outcome = await http.send(request, stream=True)
                            exchange.push_async_callback(outcome.aclose)
                            body = await exchange.enter_async_context(aclosing(outcome.aiter_bytes()))
                        case Read():
                            outcome = await anext(body, None)
                        case Pause(seconds):
                            await asyncio.sleep(seconds)
                        case Emit(item):
                            yield item
                        case Start(other):
                            started.add(other)
                        case Receive(seconds):
                            outcome = await started.receive(seconds)
                except httpx.RequestError as error:
                    outcome = error


class _Started:
    """The flows that one flow started, each as a task."""

    def __init__(self, drive: Callable[[Flow[None]], AsyncGenerator[Any, None]]) -> None:
        self._drive = drive
        self._tasks: set[asyncio.Task[None]] = set()
        self._inbox: asyncio.Queue[Any] = asyncio.Queue(MOST_UNREAD)

    def add(self, flow: Flow[Any]) -> None:
        task = asyncio.create_task(self._relay(flow))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def receive(self, seconds: float | None) -> Any:
        try:
            async with asyncio.timeout(seconds):
                message = await self._inbox.get()
        except TimeoutError:
            return None
        if isinstance(message, Exception):
            await self.stop()
            self._inbox = asyncio.Queue(MOST_UNREAD)
        return message

    async def stop(self) -> None:
        await cancel_all(self._tasks)

    async def _relay(self, flow: Flow[Any]) -> None:
        ended = Ended()
        try:
            async with aclosing(self._drive(ended.awaiting(flow))) as items:
                async for item in items:
                    await self._inbox.put(Emit(item))
        except Exception as error:
            await self._inbox.put(error)
        else:
            await self._inbox.put(ended)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel tasks, and wait for their end."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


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
