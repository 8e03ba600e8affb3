"""The blocking client."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

import httpx

from structgen.client.base_client import DEFAULT_CONCURRENCY, BaseClient, read_ahead
from structgen.client.errors import UnreachableError
from structgen.client.extract.documents import Document
from structgen.client.extract.extraction import Extraction, ExtractOptions
from structgen.client.extract.result import Result
from structgen.client.http.protocol import Json
from structgen.client.http.side_by_side import Lanes
from structgen.client.http.steps import Emit, Flow, Pause, Read, Receive, Send, Start, advance, emitting
from structgen.client.http.strands import Strand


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
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[ExtractOptions],
    ) -> Result: ...

    @overload
    def extract(
        self, document: str | Document, schema: Any, *, stream: Literal[True], **options: Any
    ) -> Iterator[Result]: ...

    def extract(
        self,
        document: str | Document,
        schema: Any,
        *,
        images: Sequence[Any] = (),
        stream: bool = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Any,
    ) -> Result | Iterator[Result]:
        """The record of one document under a Pydantic class or a schema dict. A failure is raised.

        With `stream`, an iterator of partial results and then the final one. Of a long document, up to
        `concurrency` chunks are read at a time.
        """
        flow = self._extract_flow(document, schema, images, stream, concurrency, options)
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
        return self._in_order(self._extraction(schema, options), iter(documents), Lanes(concurrency), window)

    def _in_order(
        self, extraction: Extraction, documents: Iterator[str | Document], lanes: Lanes, window: int
    ) -> Generator[Result, None, None]:
        pool = ThreadPoolExecutor(lanes.size, "structgen-extract")
        pending: deque[tuple[Future[Result], Strand]] = deque()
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
                flow, strand = emitting(extraction.attempt(document, lanes.expect(1))), Strand()
                pending.append((pool.submit(self._finish, flow, strand), strand))
                while pending and (len(pending) == window or pending[0][0].done()):
                    yield _first_result(pending)
            while pending:
                yield _first_result(pending)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for _, strand in pending:
                strand.abandon()
        if failure:
            raise failure

    def _finish(self, flow: Flow[None], strand: Strand | None = None) -> Any:
        items = list(self._drive(flow, strand))
        return items[-1] if items else None

    def _drive(self, flow: Flow[None], strand: Strand | None = None) -> Iterator[Any]:
        strand = strand or Strand()
        body: Iterator[bytes] = iter(())
        outcome: Any = None
        with closing(flow), ExitStack() as started, ExitStack() as exchange:
            started.callback(strand.stop_started)
            while not strand.abandoned.is_set() and (step := advance(flow, outcome)):
                outcome = None
                if isinstance(step, Send | Start | Receive):
                    exchange.close()
                try:
                    match step:
                        case Send(request):
                            outcome = self._send(request, strand, exchange)
                            body = outcome.iter_bytes()
                        case Read():
                            outcome = next(body, None)
                        case Pause(seconds):
                            strand.abandoned.wait(seconds)
                        case Emit(item):
                            yield item
                        case Start(other):
                            strand.start(other, self._drive)
                        case Receive(seconds):
                            outcome = strand.receive(seconds)
                except (httpx.RequestError, UnreachableError) as error:
                    outcome = error

    def _send(self, request: httpx.Request, strand: Strand, exchange: ExitStack) -> httpx.Response:
        http = exchange.enter_context(self._connections.borrow())
        exchange.callback(strand.on_abandon, None)
        self._connections.supervise(http, request, strand.on_abandon, partial(self._finish, strand=strand))
        return exchange.enter_context(closing(http.send(request, stream=True)))


def _first_result(pending: deque[tuple[Future[Result], Strand]]) -> Result:
    """It stays pending while it is waited for, so that an interrupt abandons it too."""
    pending[0][0].result()
    return pending.popleft()[0].result()
