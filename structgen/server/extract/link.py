"""The line between the server and the worker that runs one extraction, and the messages on it."""

import asyncio
import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any, Self

from structgen.engine.errors import EngineError

_SIZES = struct.Struct("!QQ")


@dataclass(frozen=True)
class Begin:
    """To the worker, with the body of /extract. Requests with one `server` may share what they learn of its model."""

    server: str
    max_chunks: int
    seconds: float  # Of CPU time.
    is_alone: bool


@dataclass(frozen=True)
class Call:
    """To the server, with a route's body. With no `path`, it asks for the next event of the call's stream."""

    number: int
    path: str | None = None


@dataclass(frozen=True)
class Drop:
    """To the server: the call is over, or no longer wanted."""

    number: int


@dataclass(frozen=True)
class Answer:
    """To the worker, with a reply or an event. A stream begins and ends with an empty one."""

    number: int
    refusal: EngineError | None = None


@dataclass(frozen=True)
class Record:
    """To the server, with a reply of /extract."""

    partial: bool


@dataclass(frozen=True)
class TooCostly:
    """To the server: the extraction was stopped at its limit of time or memory."""


class Link:
    """A message is small, and bulk goes beside it as JSON text, so that neither end pickles what a caller sized."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Any, bulk: bytes | bytearray = b"") -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(_SIZES.pack(len(data), len(bulk)) + data)
            self._writer.write(bulk)

    async def drain(self) -> None:
        """Wait while the other end is behind."""
        await self._writer.drain()

    async def receive(self) -> tuple[Any, bytes]:
        """The next message and its bulk. The message is None once the other end is gone."""
        try:
            size, bulk_size = _SIZES.unpack(await self._reader.readexactly(_SIZES.size))
            return pickle.loads(await self._reader.readexactly(size)), await self._reader.readexactly(bulk_size)
        except (EOFError, ConnectionError):
            return None, b""

    def close(self) -> None:
        self._writer.transport.abort()
