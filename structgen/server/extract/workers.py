"""The processes that run extractions: one that requests share, and one for each request that proves costly."""

import asyncio
import os
import socket
import subprocess
import threading
from contextlib import suppress

from structgen.host.processes import ONE_THREAD, ChildProcess
from structgen.server.extract.link import Link

_RETRY_S = 0.01


class Worker(ChildProcess):
    """Is handed a socket for each extraction. It ends when the server does."""

    def __init__(self) -> None:
        super().__init__("structgen.server.extract.worker", os.environ | ONE_THREAD, stdout=subprocess.DEVNULL)
        with self.connection:
            self._sockets = socket.socket(fileno=os.dup(self.connection.fileno()))
        self._sockets.setblocking(False)

    async def link(self) -> Link:
        """A new line to the worker. If that has died, the line is closed."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                while not self._hand_over(theirs):
                    await asyncio.sleep(_RETRY_S)
            return await Link.open(ours)
        except BaseException:
            ours.close()
            raise

    def end(self) -> None:
        """Kill it, without waiting while its memory is freed."""
        self._sockets.close()
        self.kill()
        threading.Thread(target=self.wait, name="structgen-reaper", daemon=True).start()

    def _hand_over(self, end: socket.socket) -> bool:
        try:
            with suppress(ConnectionError):
                if self.returncode is None:
                    socket.send_fds(self._sockets, [b"."], [end.fileno()])
        except BlockingIOError:
            return False
        return True


class SharedWorker:
    """Starts on first use, and again after it has died."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._lock = threading.Lock()

    def get(self) -> Worker:
        with self._lock:
            if self._worker is not None and self._worker.poll() is not None:
                self._worker.end()
                self._worker = None
            self._worker = self._worker or Worker()
            return self._worker

    def close(self) -> None:
        with self._lock:
            if self._worker is not None:
                self._worker.end()
                self._worker = None


SHARED = SharedWorker()
