"""The server's side of an extraction: choosing its worker, and making the calls that the worker asks for."""

import asyncio
import dataclasses
import signal
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from structgen.client.async_client import cancel_all
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.host.processes import describe_exit
from structgen.host.threads import run_aside, run_on_own_thread
from structgen.server.bodies.parsing import is_small, parse_body
from structgen.server.config import MAX_JSON_DEPTH, ServerConfig
from structgen.server.exchange import Exchange
from structgen.server.extract.link import Answer, Begin, Call, Drop, Link, Record, TooCostly
from structgen.server.extract.workers import SHARED, Worker
from structgen.server.responses import json_bytes

SHARED_SECONDS = 2.0  # What one extraction may keep the others in the shared worker waiting, in all.
_SHARED_CHARS = 2_000_000


class _StoppedError(Exception):
    """The worker gave up on the extraction, or died."""

    def __init__(self, *, died: bool) -> None:
        self.died = died


class Relay:
    """One server's. A caller's schema and text size the work in too many ways to bound each, so it can be killed."""

    def __init__(self, config: ServerConfig) -> None:
        # Rewriting a schema nests it deeper.
        self._config = dataclasses.replace(config, max_json_depth=MAX_JSON_DEPTH)
        self._name = uuid.uuid4().hex
        self._own_workers = asyncio.Semaphore(config.max_extract_workers)

    async def replies(self, exchange: Exchange, body: bytearray, text_chars: int) -> AsyncGenerator[bytes, None]:
        """The replies to a valid body, as JSON: a stream's partial ones, and the last. Raises EngineError."""
        seconds = self._config.max_extract_seconds
        if text_chars <= _SHARED_CHARS:
            begin = Begin(self._name, self._config.max_extract_chunks, min(seconds, SHARED_SECONDS), is_alone=False)
            try:
                async with aclosing(self._run(SHARED.get(), begin, body, exchange)) as replies:
                    async for reply in replies:
                        yield reply
                return
            except _StoppedError:
                pass  # Each partial reply holds all of the record so far, so a stream can begin again too.
        async with self._own_workers:
            worker, begin = Worker(), Begin(self._name, self._config.max_extract_chunks, seconds, is_alone=True)
            try:
                async with aclosing(self._run(worker, begin, body, exchange)) as replies:
                    async for reply in replies:
                        yield reply
            except _StoppedError as stop:
                raise self._blame(await run_on_own_thread(worker.wait) if stop.died else None) from None
            finally:
                worker.end()

    def _blame(self, exit_code: int | None) -> EngineError:
        """Native code that runs out of time, memory or stack ends its process, each by a signal of its own."""
        if exit_code is not None and -exit_code not in (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV):
            return UnavailableError(f"the process that ran the extraction {describe_exit(exit_code)}")
        limit = f"--max-extract-seconds ({self._config.max_extract_seconds:g})"
        return RequestError(
            f"a step of the extraction takes more CPU time than {limit}, or too much memory; "
            "simplify the schema's patterns, send less, or use the Python client"
        )

    async def _run(
        self, worker: Worker, begin: Begin, body: bytearray, exchange: Exchange
    ) -> AsyncGenerator[bytes, None]:
        link = await worker.link()
        calls = _Calls(link, exchange, self._config)
        try:
            link.send(begin, body)
            while True:
                message, bulk = await link.receive()
                if calls.failure is not None:
                    raise calls.failure
                match message:
                    case Call():
                        calls.begin(message, bulk)
                    case Drop(number):
                        await calls.drop(number)
                    case Record(partial):
                        yield bulk
                        if not partial:
                            return
                    case EngineError():
                        raise message
                    case TooCostly() | None:
                        raise _StoppedError(died=message is None)
        finally:
            link.close()
            await calls.close()


class _Calls:
    """A refusal is an answer, since the flow may have another way to go on. Any other failure ends the extraction."""

    def __init__(self, link: Link, exchange: Exchange, config: ServerConfig) -> None:
        self.failure: Exception | None = None
        self._link, self._exchange, self._config = link, exchange, config
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._streams: dict[int, Any] = {}

    def begin(self, call: Call, body: bytes) -> None:
        self._tasks[call.number] = asyncio.create_task(self._answer(call, body))

    async def drop(self, number: int) -> None:
        if (task := self._tasks.pop(number, None)) and not task.done():
            await cancel_all([task])
        if stream := self._streams.pop(number, None):
            await stream.aclose()

    async def close(self) -> None:
        await cancel_all(self._tasks.values())
        for stream in self._streams.values():
            await stream.aclose()

    async def _answer(self, call: Call, body: bytes) -> None:
        try:
            reply = await (self._make(call, body) if call.path else anext(self._streams[call.number], None))
            self._link.send(Answer(call.number), b"" if reply is None else json_bytes(_unless_aborted(reply)))
        except Exception as error:
            if isinstance(error, EngineError) and error.status == 400:
                self._link.send(Answer(call.number, error))
            else:
                self.failure = self.failure or error
                self._link.close()

    async def _make(self, call: Call, raw: bytes) -> Any:
        backend = self._exchange.backend
        if call.path == "/model_info":
            return await backend.model_info()
        body = parse_body(raw, self._config) if is_small(raw) else await run_aside(parse_body, raw, self._config)
        if call.path == "/tokenize":
            return {"count": (await backend.tokenize(body))["count"]}
        assert call.path == "/generate", call.path
        reply = await self._exchange.generate(body)
        if isinstance(reply, dict | list):
            return reply
        self._streams[call.number] = reply
        return None


def _unless_aborted(reply: Any) -> Any:
    """An operator who aborts one chunk means the whole document, which the flow would go on with."""
    for sample in reply if isinstance(reply, list) else [reply]:
        if (finish := sample.get("meta_info", {}).get("finish_reason")) and finish["type"] == "abort":
            raise UnavailableError(f"the request was aborted: {finish.get('message')}")
    return reply
