"""Watching and breaking a socket that is in use."""

import selectors
import socket
from contextlib import suppress

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # The default one opens a descriptor.


class Readiness:
    """Tells when a socket has something to read, which may be its end."""

    def __init__(self, connection: socket.socket) -> None:
        self._selector = _Selector()
        try:
            self._selector.register(connection.fileno(), selectors.EVENT_READ)
        except ValueError:
            self._selector.close()

    def wait(self, within_s: float | None) -> bool:
        """A socket that had been closed counts as ready, since the read will report that."""
        return not self._selector.get_map() or bool(self._selector.select(within_s))


def hang_up(connection: socket.socket) -> None:
    """End whatever waits on a socket. Any thread may."""
    with suppress(OSError):  # It has been closed already.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # A TLS socket's own method is not safe beside a read.
