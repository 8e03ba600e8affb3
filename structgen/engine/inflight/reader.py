"""Reading a request's replies, whole or as a stream, each after the final check."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from structgen.engine.inflight.logprobs import Spell
from structgen.engine.inflight.registry import Registry
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.inflight.sample import Mark, Sample
from structgen.engine.metrics import EngineMetrics
from structgen.engine.verdict.judge import Judge, Overruns
from structgen.host.pacing import paced

# Cumulative events repeat all before them, so their sum grows as the square of the output. A sample's events hold at
# most this many values, which is 2,000 plain tokens one by one, plus this many times those of its last.
FREE_VALUES = 2_000_000
REPEATS = 32


@dataclass(eq=False)
class ReplyReader:
    """An async iterator over a request's events. Whoever holds one must exhaust it or call `aclose`."""

    inflight: InflightRequest
    registry: Registry
    judge: Judge
    metrics: EngineMetrics
    spell: Spell
    is_batch: bool
    delta: bool
    _overruns: Overruns = field(default_factory=Counter, init=False)
    _values_sent: Counter[Sample] = field(default_factory=Counter, init=False)

    async def whole(self) -> dict[str, Any] | list[dict[str, Any]]:
        """The unstreamed reply."""
        inflight = self.inflight
        await inflight.wait_for(lambda: not inflight.unfinished)
        await self._judge(inflight.samples)
        replies = [sample.reply(None, self.spell) async for sample in paced(inflight.samples)]
        return replies if self.is_batch else replies[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        inflight = self.inflight
        try:
            while True:
                await inflight.wait_for(lambda: inflight.events or not inflight.unfinished)
                if not inflight.events:
                    raise StopAsyncIteration
                sample, mark = inflight.events.popleft()
                if mark is None or self.delta or self._can_afford(sample, mark):
                    break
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

    def _can_afford(self, sample: Sample, mark: Mark) -> bool:
        """Whether this cumulative event is sent. What it adds is otherwise in a later one."""
        values = sample.num_values(mark)
        if self._values_sent[sample] + values > FREE_VALUES + (REPEATS - 1) * values:
            return False
        self._values_sent[sample] += values
        return True

    async def _judge(self, samples: list[Sample]) -> None:
        constrained = [sample for sample in samples if sample.is_judged]
        if constrained:
            await self.judge.judge(constrained, self._overruns)
        for sample in constrained:
            if not sample.verdict["valid"] and sample.finish_reason:
                self.metrics.invalid.labels(sample.finish_reason["type"]).inc()
