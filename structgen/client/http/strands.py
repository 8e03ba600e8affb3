"""Threads that can be cancelled, as asyncio's tasks can: what `Client` runs its flows on."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from structgen.client.http.steps import MOST_UNREAD, Emit, Ended, Flow

_POLL_S = 0.1


class Strand:
    """One flow's run, and the runs that it started. Any thread may abandon it."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()
        self._inbox: queue.Queue[Any] | None = None  # Until it starts a flow, which most never do.
        self._started: set[Strand] = set()
        self._hang_up: Callable[[], None] | None = None
        self._lock = threading.Lock()

    def abandon(self) -> None:
        """Wake the run from whatever it waits for, so that it ends."""
        with self._lock:
            self.abandoned.set()
            if self._hang_up:
                self._hang_up()
        if inbox := self._inbox:
            with suppress(queue.Full):
                inbox.put_nowait(None)

    def on_abandon(self, hang_up: Callable[[], None] | None) -> None:
        """Say how to abort the request in flight, or with None that there is none."""
        with self._lock:
            self._hang_up = hang_up
            if hang_up and self.abandoned.is_set():
                hang_up()

    def start(self, flow: Flow[Any], drive: Callable[[Flow[None], Strand], Iterator[Any]]) -> None:
        """Carry out `Start`."""
        self._inbox = inbox = self._inbox or queue.Queue(MOST_UNREAD)
        child, ended = Strand(), Ended()

        def relay() -> None:
            try:
                for item in drive(ended.awaiting(flow), child):
                    child._post(inbox, Emit(item))
                child._post(inbox, ended)
            except BaseException as error:
                child._post(inbox, error)
            finally:
                self._started.discard(child)

        self._started.add(child)
        threading.Thread(target=relay, name="structgen-flow", daemon=True).start()

    def receive(self, seconds: float | None) -> Any:
        """Carry out `Receive`."""
        assert self._inbox is not None
        try:
            message = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(message, BaseException):
            self.stop_started()
        return message

    def stop_started(self) -> None:
        """Abandon the runs that this one started, and drop what they have yet to tell."""
        for child in self._started.copy():
            child.abandon()
        self._inbox = None

    def _post(self, inbox: queue.Queue[Any], message: Any) -> None:
        while not self.abandoned.is_set():
            with suppress(queue.Full):
                return inbox.put(message, timeout=_POLL_S)
