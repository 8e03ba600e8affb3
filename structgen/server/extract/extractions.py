"""The extractions that recent requests used.

Setting one up checks and indexes its examples and may ask the model, and a job sends the same schema and options
with every document.
"""

import json
from typing import Any

from cachetools import LRUCache, cached

from structgen.client.extract.extraction import Extraction
from structgen.client.http.protocol import Api

BACKEND_URL = "http://backend.invalid"  # The transport reads only a request's path.

_MOST_CHARS = 16 << 20  # Of all their schemas and options, as JSON.
_LEAST_CHARS = 64 << 10  # What each counts for at least, so that they are few.


class Extractions:
    """One server's. An Extraction does no I/O itself, so requests can share it."""

    def __init__(self, max_chunks: int) -> None:
        self._api = Api(BACKEND_URL, api_key="", timeout=None, max_retries=0)  # Retrying is for the caller to decide.
        self._max_chunks = max_chunks
        cache: LRUCache[Any, tuple[Extraction, int]] = LRUCache(_MOST_CHARS, getsizeof=lambda entry: entry[1])
        self._entry = cached(cache)(self._new_entry)

    def get(self, schema: Any, options: dict[str, Any]) -> Extraction:
        """The extraction of a schema and options that are JSON data."""
        return self._entry(json.dumps([schema, options]))[0]

    def _new_entry(self, settings: str) -> tuple[Extraction, int]:
        schema, options = json.loads(settings)
        return Extraction(self._api, schema, **options, max_chunks=self._max_chunks), max(len(settings), _LEAST_CHARS)
