"""One HTTP request as a route sees it: its body, its calls to the backend, and the totals for its log line."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import Request

from structgen.engine.errors import EngineError
from structgen.engine.wire.lazy import packed_bytes
from structgen.engine.wire.requests import GenerateOptions
from structgen.host.pacing import paced
from structgen.host.threads import run_aside
from structgen.server.backend import Backend
from structgen.server.bodies.memory import BYTE_COST, NUMBER_COST, VALUE_COST, BodyMemory
from structgen.server.bodies.outline import outline
from structgen.server.bodies.parsing import is_small, parse_body
from structgen.server.config import ServerConfig

SCOPE_KEY = "structgen.exchange"

_LARGE_REPLY_BYTES = 1 << 20
_COUNTED = ("prompt_tokens", "cached_tokens", "completion_tokens", "forced_tokens")


class Exchange:
    """One request. When it ends, for whatever reason, the work that it started is aborted."""

    def __init__(self, backend: Backend, config: ServerConfig, memory: BodyMemory) -> None:
        self.backend = backend
        self.config = config
        self.raw_body = bytearray()
        self.error: EngineError | None = None
        self._memory = memory
        self._held_bytes = 0
        self._body_pieces: list[Any] = []
        self._streams: list[Any] = []
        self._rid: str | None = None
        self._totals: Counter[str] = Counter()

    def receive(self, chunk: bytes) -> None:
        """Take the next bytes of the body. They count as they come, so a declared length alone reserves nothing."""
        self._hold(self._held_bytes + BYTE_COST * len(chunk))
        self.raw_body += chunk

    async def json(self) -> dict[str, Any]:
        """The JSON object that was sent, or a RequestError. It can be taken once."""
        raw, self.raw_body = self.raw_body, bytearray()
        if is_small(raw):
            self._hold(self._held_bytes + NUMBER_COST * raw.count(b",") + VALUE_COST * raw.count(b"{"))
            return parse_body(raw, self.config)
        counted = await run_aside(outline, raw, self.config)
        self._hold(self._held_bytes + VALUE_COST * counted.values + NUMBER_COST * counted.numbers)
        return await run_aside(parse_body, raw, self.config, counted, self._body_pieces)

    async def generate(self, body: Mapping[str, Any], options: GenerateOptions | None = None) -> Any:
        """The backend's `generate`: a reply, a list of them, or an async iterator that needs no closing."""
        reply = await self.backend.generate(body, options)
        if isinstance(reply, dict | list):
            return await self._held(reply)
        return self._follow(self.closed_at_end(reply))

    def closed_at_end(self, stream: Any) -> Any:
        """Have a stream closed when the request ends, and give it back."""
        self._streams.append(stream)
        return stream

    async def encode(self, body: Mapping[str, Any]) -> Any:
        """The backend's `encode`."""
        return await self._held(await self.backend.encode(body))

    async def close(self) -> None:
        """Abort the streams that were not read to their end, and give the body's memory back."""
        self._hold(0)
        self.raw_body, self.error = bytearray(), None
        for stream in self._streams:
            await stream.aclose()
        if pieces := self._body_pieces:  # Freeing millions of values in one go would hold the loop.
            await asyncio.sleep(0)
            async for _ in paced(range(len(pieces))):
                pieces.pop()

    def summary(self) -> str:
        """The tail of the log line. It holds no prompt, no output and no error text, which may quote them."""
        notes: dict[str, Any] = {"id": self._rid, **self._totals}
        if self.error is not None:
            notes.update(error=self.error.status, param=self.error.param)
        return "".join(f" {name}={json.dumps(value)}" for name, value in notes.items() if value is not None)

    def _hold(self, num_bytes: int) -> None:
        self._memory.charge(self._held_bytes, num_bytes)
        self._held_bytes = num_bytes

    async def _held(self, replies: Any) -> Any:
        """The engine has stopped counting whole replies, and a slow reader may keep a large one here for long."""
        sizes = [
            packed_bytes(self._noted(reply))
            async for reply in paced(replies if isinstance(replies, list) else [replies])
        ]
        if sum(sizes) > _LARGE_REPLY_BYTES:
            self._hold(self._held_bytes + sum(sizes))
        return replies

    async def _follow(self, stream: Any) -> AsyncIterator[dict[str, Any]]:
        try:
            async for event in stream:
                self._rid = self._rid or event["meta_info"]["id"]
                yield event if event["meta_info"]["finish_reason"] is None else self._noted(event)
        except EngineError as error:
            self.error = error
            raise
        finally:
            await stream.aclose()

    def _noted(self, reply: dict[str, Any]) -> dict[str, Any]:
        meta = reply["meta_info"]
        self._rid = self._rid or meta["id"]
        self._totals.update({name: meta[name] for name in _COUNTED if name in meta})
        if "finish_reason" in meta:
            self._totals[meta["finish_reason"]["type"]] += 1
        if meta.get("valid") is False:
            self._totals["invalid"] += 1
        return reply


def exchange_of(request: Request) -> Exchange:
    """The exchange that the gate opened for this request."""
    return request.scope[SCOPE_KEY]
