"""One request's traffic with its client, who may be slow or may vanish."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Message, Receive, Send

from structgen.engine.errors import RequestError

_SENDS_BETWEEN_YIELDS = 16


class Transfer:
    """Cancels the request's handler when the client hangs up or stops reading."""

    def __init__(self, receive: Receive, send: Send, stall_s: float) -> None:
        self.status = 0
        self.complete = False
        self._receive = receive
        self._send = send
        self._stall_s = stall_s
        self._loop = asyncio.get_running_loop()
        self._handling = asyncio.timeout(None)  # Made to expire when the handler must be cancelled.
        self._watcher: asyncio.Future[None] | None = None
        self._sends = 0
        self._blocked_since: float | None = None

    async def run(self, handle: Callable[[], Awaitable[None]]) -> None:
        """Run the handler until it ends or the client goes away."""
        try:
            async with self._handling:
                await handle()
        except TimeoutError:
            if not self._handling.expired():
                raise
        finally:
            if self._watcher is not None:
                self._watcher.cancel()
                self._watcher = None  # Its error's traceback leads back here, and that cycle would keep the request.

    async def read_body(self, declared_bytes: bytes | None, max_bytes: int, take: Callable[[bytes], None]) -> None:
        """Give the whole body to `take`, in chunks. One that is declared too large is refused unread."""
        too_large = f"the request body is larger than --max-body-bytes ({max_bytes})"
        if declared_bytes is not None and int(declared_bytes) > max_bytes:
            raise RequestError(too_large, status=413)
        size, more = 0, True
        while more:
            message = await self._next_chunk()
            chunk, more = message.get("body", b""), message.get("more_body", False)
            size += len(chunk)
            if size > max_bytes:
                raise RequestError(too_large, status=413)
            take(chunk)
        self._watcher = asyncio.ensure_future(self._watch())

    async def send(self, message: Message) -> None:
        """The ASGI `send`. It waits only while the client's buffers are full."""
        self.status = message.get("status", self.status)
        self._blocked_since = self._loop.time()
        await self._send(message)
        self._blocked_since = None
        self.complete = message["type"] == "http.response.body" and not message.get("more_body", False)
        self._sends += 1
        if self._sends % _SENDS_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)  # A stream with a backlog never waits, and would keep the loop to itself.

    async def _next_chunk(self) -> Message:
        try:
            async with asyncio.timeout(self._stall_s):
                message = await self._receive()
        except TimeoutError:
            cause = f"the request body stalled for longer than --client-timeout ({self._stall_s:g} s)"
            raise RequestError(cause, status=408) from None
        if message["type"] == "http.disconnect":
            self._give_up()
            await asyncio.Future()
        return message

    async def _watch(self) -> None:
        """Wait for a hang-up or a stalled reader. Polling now and then is far cheaper than timing each send."""
        while self._blocked_since is None or self._loop.time() - self._blocked_since < self._stall_s:
            try:
                async with asyncio.timeout(self._stall_s / 4):
                    if (await self._receive())["type"] == "http.disconnect":
                        break
            except TimeoutError:
                continue
        if not self.complete:
            self._give_up()

    def _give_up(self) -> None:
        self._handling.reschedule(self._loop.time())
