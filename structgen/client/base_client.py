"""What `Client` and `AsyncClient` share: their arguments, and the flow behind each method."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import httpx

from structgen.client.errors import InputError
from structgen.client.extract.documents import Document
from structgen.client.extract.extraction import Extraction
from structgen.client.http.connections import Connections
from structgen.client.http.engine_transport import EngineTransport
from structgen.client.http.protocol import DEFAULT_TIMEOUT_S, DEFAULT_URL, Api, Json
from structgen.client.http.side_by_side import Lanes
from structgen.client.http.steps import Flow, emitting

if TYPE_CHECKING:
    from structgen.engine.engine import Engine

DEFAULT_CONCURRENCY = 16


class BaseClient:
    """A client without I/O."""

    _http_type: type[httpx.Client | httpx.AsyncClient]

    def __init__(
        self,
        target: str | Engine = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        max_retries: int = 4,
        transport: Any = None,
    ) -> None:
        """Talk to the server at a URL, or to an `Engine` in this process, which stays the caller's to close.

        `api_key` defaults to $STRUCTGEN_API_KEY. `timeout` is the longest silence of a server, in seconds. Unless it
        is given, a reply may take longer while the server answers /health. A request that fails for a passing cause is
        sent up to `max_retries` more times. `transport` is an httpx transport.
        """
        if not isinstance(target, str):
            if transport is not None or not hasattr(target, "generate"):
                raise InputError("the target must be a URL, or an Engine with no transport")
            transport = EngineTransport(target)
            target, timeout = "http://engine.invalid", None
        blocks_on_sockets = self._http_type is httpx.Client and not transport
        self._api = Api(target, api_key, timeout, max_retries, blocks_on_sockets=blocks_on_sockets)
        self._connections = Connections(self._http_type, transport)

    def _generate_flow(self, text: Any, sampling_params: Any, stream: bool, fields: Json) -> Flow[None]:
        given = {"text": text, "sampling_params": sampling_params, **fields}
        body = {name: value for name, value in given.items() if value is not None}
        return self._api.generate_stream(body) if stream else emitting(self._api.generate(body))

    def _extract_flow(
        self, document: str | Document, schema: Any, images: Sequence[Any], stream: bool, concurrency: int, options: Any
    ) -> Flow[None]:
        lanes = Lanes(concurrency).expect(1)
        return emitting(self._extraction(schema, options).run(document, lanes, images, stream=stream))

    def _extraction(self, schema: Any, options: Any) -> Extraction:
        extraction = Extraction(self._api, schema, **options)
        for notice in extraction.notices:
            warnings.warn(notice, stacklevel=1)
        return extraction


def read_ahead(documents: Iterable[Any] | Any, concurrency: int) -> int:
    """How many documents `extract_many` holds at once: more than run, so that one slow one stalls no others."""
    if isinstance(documents, str | bytes | Document):
        raise InputError("extract_many takes an iterable of documents; use extract for one, or pass a list or a column")
    # Iterating over a table gives the names of its columns, or whole columns.
    if isinstance(documents, Mapping) or hasattr(type(documents), "columns"):
        kind = type(documents).__name__
        raise InputError(f'extract_many takes documents, not a {kind}; pass a column, such as table["text"]')
    return 2 * concurrency
