"""The blocking client."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Literal, Self, Unpack, overload

import httpx

from structgen.client.base_client import DEFAULT_CONCURRENCY, BaseClient, read_ahead
from structgen.client.extract.documents import Document
from structgen.client.extract.extraction import Extraction, ExtractOptions
from structgen.client.extract.result import Result
from structgen.client.http.protocol import Json
from structgen.client.http.steps import Emit, Flow, Pause, Read, Send, advance, emitting


class Client(BaseClient):
    """A client of a server or an in-process engine. Threads may share one."""

    _http_type = httpx.Client

    def close(self) -> None:
        """Close the connections."""
        for http in self._connections.retire():
            http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def model_info(self) -> Json:
        """What the server says of its model."""
        return self._finish(emitting(self._api.model_info()))

    def generate(self, text: Any = None, sampling_params: Any = None, *, stream: bool = False, **fields: Any) -> Any:
        """The reply of /generate, or with `stream` an iterator of its events. Keywords are the request's fields."""
        flow = self._generate_flow(text, sampling_params, stream, fields)
        return self._drive(flow) if stream else self._finish(flow)

    @overload
    def extract(
        self,
        document: str | Document,
        schema: Any,
        *,
        images: Sequence[Any] = (),
        stream: Literal[False] = False,
        **options: Unpack[ExtractOptions],
    ) -> Result: ...

    @overload
    def extract(
        self, document: str | Document, schema: Any, *, stream: Literal[True], **options: Any
    ) -> Iterator[Result]: ...

    def extract(
        self, document: str | Document, schema: Any, *, images: Sequence[Any] = (), stream: bool = False, **options: Any
    ) -> Result | Iterator[Result]:
        """The record of one document under a Pydantic class or a schema dict. A failure is raised.

        With `stream`, an iterator of partial results and then the final one.
        """
        flow = self._extract_flow(document, schema, images, stream, options)
        return self._drive(flow) if stream else self._finish(flow)

    def extract_many(
        self,
        documents: Iterable[str | Document],
        schema: Any,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[ExtractOptions],
    ) -> Generator[Result, None, None]:
        """One result for each document, in order, reading the documents lazily. A failure is its result's `error`."""
        window = read_ahead(documents, concurrency)
        return self._in_order(self._extraction(schema, options), iter(documents), concurrency, window)

    def _in_order(
        self, extraction: Extraction, documents: Iterator[str | Document], concurrency: int, window: int
    ) -> Generator[Result, None, None]:
        pool, abandoned = ThreadPoolExecutor(concurrency, "structgen-extract"), threading.Event()
        pending: deque[Future[Result]] = deque()
        failure = None
        try:
            while True:
                try:
                    document = next(documents)
                except StopIteration:
                    break
                except Exception as error:  # The caller's iterable broke: first deliver what it gave.
                    failure = error
                    break
                pending.append(pool.submit(self._finish, emitting(extraction.attempt(document)), abandoned))
                while pending and (len(pending) == window or pending[0].done()):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _finish(self, flow: Flow[None], abandoned: threading.Event | None = None) -> Any:
        items = list(self._drive(flow, abandoned))
        return items[-1] if items else None

    def _drive(self, flow: Flow[None], abandoned: threading.Event | None = None) -> Iterator[Any]:
        abandoned = abandoned or threading.Event()
        body: Iterator[bytes] = iter(())
        outcome: Any = None
        with self._connections.borrow() as http, ExitStack() as open_response:
            while not abandoned.is_set() and (step := advance(flow, outcome)):
                outcome = None
                try:
                    match step:
                        case Send(request):
                            open_response.close()
                            outcome = http.send(request, stream=True)
                            open_response.callback(outcome.close)
                            body = outcome.iter_bytes()
                        case Read():
                            outcome = next(body, None)
                        case Pause(seconds):
                            abandoned.wait(seconds)
                        case Emit(item):
                            yield item
                except httpx.RequestError as error:
                    outcome = error
