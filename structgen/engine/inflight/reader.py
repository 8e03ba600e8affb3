"""Reading a request's replies, whole or as a stream."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self

from structgen.engine.inflight.logprobs import Spell
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.inflight.sample import Sample

__all__ = ["ReplyReader"]


class ReplyReader:
    """An async iterator over a request's events. Whoever holds one must exhaust it or call `aclose`."""

    def __init__(
        self,
        inflight: InflightRequest,
        judge: Callable[[list[Sample]], Awaitable[None]],
        spell: Spell,
        *,
        is_batch: bool,
        delta: bool,
    ) -> None:
        self._inflight = inflight
        self._judge = judge
        self._spell = spell
        self._is_batch = is_batch
        self._delta = delta

    async def whole(self) -> dict[str, Any] | list[dict[str, Any]]:
        """The unstreamed reply."""
        inflight = self._inflight
        await inflight.wait_for(lambda: not inflight.unfinished)
        await self._judge(inflight.samples)
        replies = [sample.reply(None, self._spell) for sample in inflight.samples]
        return replies if self._is_batch else replies[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        inflight = self._inflight
        try:
            await inflight.wait_for(lambda: inflight.events or not inflight.unfinished)
            if not inflight.events:
                raise StopAsyncIteration
            sample, mark = inflight.events.popleft()
            if mark is None:
                await self._judge([sample])
        except (Exception, asyncio.CancelledError):
            inflight.hang_up()
            raise
        reply = sample.reply(mark, self._spell, delta=self._delta)
        if self._is_batch:
            reply["index"] = sample.index
        return reply

    async def aclose(self) -> None:
        """Abort whatever is unfinished."""
        self._inflight.hang_up()
