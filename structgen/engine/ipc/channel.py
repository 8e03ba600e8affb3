"""A two-way pipe between the front end and the core's process, on which sending never blocks."""

import dataclasses
import operator
import queue
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from structgen.engine.ipc.messages import Event, Update

_update_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Update)))


def pack_events(events: list[Event]) -> list[Any]:
    """Updates as tuples, which pickle several times faster. The core pays that cost on every step."""
    return [_update_fields(event) if isinstance(event, Update) else event for event in events]


def unpack_events(packed: list[Any]) -> list[Event]:
    """The inverse of `pack_events`."""
    return [Update(*event) if isinstance(event, tuple) else event for event in packed]


class Channel:
    """Both ends belong to one program, so the messages are pickles. None is not a message."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="structgen-pipe", daemon=True)
        self._writer.start()
        self.send: Callable[[Any], None] = self._outbox.put

    def __iter__(self) -> Iterator[Any]:
        """The other end's messages, until it is gone."""
        try:
            while True:
                yield self._connection.recv()
        except (EOFError, OSError):
            return

    def flush(self, timeout_s: float) -> None:
        """Wait for what was sent to be written. Nothing sent afterwards is."""
        self._outbox.put(None)
        self._writer.join(timeout_s)

    def _write(self) -> None:
        try:
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)
        except OSError:
            return  # The other end is gone, which the reader reports.
