"""HTTP/1.1 as bytes: writing a request, and reading its reply as it arrives. No I/O."""

from __future__ import annotations

import httptools
import httpx

_LONGEST_HEAD_BYTES = 1 << 20


def request_bytes(request: httpx.Request) -> bytes:
    """A request whose body is in memory."""
    line = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)
    return b"\r\n".join([line, *map(b": ".join, request.headers.raw), b"", request.content])


class ReplyReader:
    """Reads the replies of one connection, one after another. The methods named `on_…` are the parser's."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self.begin()

    def begin(self) -> None:
        """Get ready for the next reply."""
        self.status = 0  # Until all its headers have come.
        self.headers: list[tuple[bytes, bytes]] = []
        self.has_ended = False
        self.keeps_connection = False
        self._head_bytes = 0
        self._body: list[bytes] = []

    def feed(self, data: bytes) -> None:
        """Take what the socket gave, which is nothing once the server has closed it."""
        if not data:
            return self._end_at_close()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self.has_ended:
                raise httpx.RemoteProtocolError(f"the reply is not HTTP: {error}") from None
            self.keeps_connection = False
        self._head_bytes += len(data)
        if not self.status and self._head_bytes > _LONGEST_HEAD_BYTES:
            raise httpx.RemoteProtocolError(f"the reply's headers are over {_LONGEST_HEAD_BYTES} bytes")

    def take(self) -> bytes:
        """The part of the body that has come since the last call."""
        data = b"".join(self._body)
        self._body.clear()
        return data

    def _end_at_close(self) -> None:
        if not self.status:
            raise httpx.RemoteProtocolError("the server closed the connection without a reply")
        if any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers):
            raise httpx.RemoteProtocolError("the server closed the connection before the reply was complete")
        self.has_ended = True

    def on_message_begin(self) -> None:
        if self.has_ended:
            raise ValueError("a reply that nothing asked for")  # It stops the parser.
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Or else it is a trailer.
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # An informational reply only precedes the real one.
            self.status = status

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        if self.status:
            self.has_ended, self.keeps_connection = True, self._parser.should_keep_alive()
