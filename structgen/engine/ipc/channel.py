"""A two-way pipe between the front end and the core's process, on which sending never blocks."""

import dataclasses
import operator
import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

from structgen.engine.ipc.messages import Event, Update

_update_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Update)))


def pack_events(events: list[Event]) -> list[Any]:
    """Updates as tuples, which pickle several times faster. The core pays that cost on every step."""
    return [_update_fields(event) if isinstance(event, Update) else event for event in events]


def unpack_events(packed: list[Any]) -> list[Event]:
    """The inverse of `pack_events`."""
    return [Update(*event) if isinstance(event, tuple) else event for event in packed]


class Channel:
    """Both ends are channels of one program, so the messages are pickles. None is not a message.

    They are pickled straight to the descriptor, and read from it, in frames of 64 kB. So however large a message is,
    it is never copied whole, and other threads get the GIL between its frames.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="structgen-pipe", daemon=True)
        self._writer.start()
        self.send: Callable[[Any], None] = self._outbox.put

    @property
    def is_writing(self) -> bool:
        """Whether what is sent will still be written."""
        return self._writer.is_alive()

    def __iter__(self) -> Iterator[Any]:
        """The other end's messages, until it is gone. For one reader."""
        # A message that is cut short is an UnpicklingError.
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._open("rb") as pipe:
            while True:
                yield pickle.load(pipe)

    def flush(self, timeout_s: float) -> None:
        """Wait for what was sent to be written. Nothing sent afterwards is."""
        self._outbox.put(None)
        self._writer.join(timeout_s)

    def _write(self) -> None:
        with suppress(OSError), self._open("wb") as pipe:  # If the other end is gone, the reader reports it.
            while (message := self._outbox.get()) is not None:
                pickle.dump(message, pipe)
                pipe.flush()

    def _open(self, mode: str) -> IO[bytes]:
        return open(self._connection.fileno(), mode, buffering=1 << 16, closefd=False)
