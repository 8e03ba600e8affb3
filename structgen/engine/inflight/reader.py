"""Reading a request's replies, whole or as a stream, each after the final check."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

from structgen.engine.inflight.logprobs import Spell
from structgen.engine.inflight.registry import Registry
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.inflight.sample import Sample
from structgen.engine.metrics import EngineMetrics
from structgen.host.threads import TextThreads
from structgen_grammars import GrammarCompiler


@dataclass(eq=False)
class ReplyReader:
    """An async iterator over a request's events. Whoever holds one must exhaust it or call `aclose`."""

    inflight: InflightRequest
    registry: Registry
    compiler: GrammarCompiler
    threads: TextThreads
    metrics: EngineMetrics
    spell: Spell
    is_batch: bool
    delta: bool

    async def whole(self) -> dict[str, Any] | list[dict[str, Any]]:
        """The unstreamed reply."""
        inflight = self.inflight
        await inflight.wait_for(lambda: not inflight.unfinished)
        await self._judge(inflight.samples)
        replies = [sample.reply(None, self.spell) for sample in inflight.samples]
        return replies if self.is_batch else replies[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        inflight = self.inflight
        try:
            await inflight.wait_for(lambda: inflight.events or not inflight.unfinished)
            if not inflight.events:
                raise StopAsyncIteration
            sample, mark = inflight.events.popleft()
            if mark is None:
                await self._judge([sample])
        except (Exception, asyncio.CancelledError):
            self.registry.hang_up(inflight)
            raise
        reply = sample.reply(mark, self.spell, delta=self.delta)
        if self.is_batch:
            reply["index"] = sample.index
        return reply

    async def aclose(self) -> None:
        """Abort whatever is unfinished."""
        self.registry.hang_up(self.inflight)

    async def _judge(self, samples: list[Sample]) -> None:
        constrained = [sample for sample in samples if sample.prepared and sample.prepared.lowered]

        def judge_all() -> None:
            for sample in constrained:
                sample.judge(self.compiler)

        if constrained:
            await self.threads.run(judge_all)
        for sample in constrained:
            if not sample.verdict["valid"] and sample.finish_reason:
                self.metrics.invalid.labels(sample.finish_reason["type"]).inc()
