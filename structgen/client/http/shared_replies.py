"""Replies that are asked for once, however many flows need them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from cachetools import LRUCache

from structgen.client.http.steps import Flow, Pause

_MOST_REPLIES = 256
_POLL_S = 0.02


class SharedReplies:
    """Threads and tasks may share one. A flow cannot block, so one that waits for another's request polls."""

    def __init__(self) -> None:
        self._replies: LRUCache[str, Future[Any]] = LRUCache(_MOST_REPLIES)
        self._lock = threading.Lock()

    def get(self, key: str, ask: Callable[[], Flow[Any]]) -> Flow[Any]:
        """The reply under a key. If the flow that asks for it fails or is abandoned, each of the others asks itself."""
        own = Future[Any]()
        with self._lock:
            shared = self._replies.setdefault(key, own)
        if shared is not own:
            while not shared.done():
                yield Pause(_POLL_S)
            return (yield from ask()) if shared.cancelled() else shared.result()
        try:
            own.set_result((yield from ask()))
            return own.result()
        finally:
            if own.cancel():
                with self._lock:
                    self._replies.pop(key, None)
