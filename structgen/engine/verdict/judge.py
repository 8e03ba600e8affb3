"""Gives finished samples their verdicts and field reports, each where its cost can hurt nobody else.

A validator's time has no bound: patterns backtrack, and `oneOf` over `$ref` doubles. So only a small text under a
schema with no such keyword is checked in this process. The rest go to a quick lane, and if they overrun that to a slow
one. Where that too is overrun, the masks' word stands: an output is valid if its grammar ended it.
"""

import asyncio
import re
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from structgen.engine.inflight.sample import Sample
from structgen.engine.verdict.finding import Finding, Question, examine
from structgen.engine.verdict.lane import Lane
from structgen.host.pacing import paced
from structgen.host.threads import TextThreads, run_in
from structgen_grammars import GrammarCompiler, GrammarError

LANE_CPU_S = (0.1, 5.0)

# Without these keywords, each part of a schema meets each part of a text at most once. An escape could spell any.
_COSTLY = re.compile(r'"(?:pattern|\$ref|\$\w+Ref|unevaluated|uniqueItems|multipleOf|x-verbatim)|\\u00[2-7]')
_SHORT_CHARS = 512
_SMALL_CHARS = 8192
_SMALL_PRODUCT = 4_000_000  # Of the two lengths
_LONG_TOKENS = 4096
_TURN_S = 0.005

Overruns = Counter[str]  # For one request: how many lanes each of its grammars has overrun.


class Judge:
    """Lives on the event loop. Requests take turns at its lanes and threads."""

    def __init__(self, compiler: GrammarCompiler, threads: TextThreads) -> None:
        self._compiler = compiler
        self._threads = threads
        self._lanes = [Lane(cpu_s) for cpu_s in LANE_CPU_S]

    def warm_up(self) -> "asyncio.Future[Finding | None]":
        """Start the quick lane's process, which its first question would otherwise wait for."""
        quick = self._lanes[0]
        return asyncio.wrap_future(quick.thread.submit(quick.ask, Question('{"pattern": "a"}', '"a"')))

    def close(self) -> None:
        """End the processes. Blocks."""
        for lane in self._lanes:
            lane.close()

    async def judge(self, samples: list[Sample], overruns: Overruns) -> None:
        """Fill in the `verdict` of these constrained samples."""
        costly, cut_off = [], []
        async for sample in paced(samples):
            if sample.lowered.constraint.kind != "json_schema":
                sample.settle(Finding(None))  # The only check is the matcher that made the masks.
                if not sample.verdict["valid"]:
                    cut_off.append(sample)
            elif _is_cheap(question := sample.question()):
                sample.settle(examine(question))
            else:
                costly.append(sample)
        if costly:
            await self._ask_lanes(costly, overruns)
        await self._on_threads(self._match, cut_off)
        await self._report_fields([sample for sample in samples if sample.wants_fields])

    async def examine(self, question: Question) -> Finding:
        """Answer a question about a part of an output. It is undecided if every lane is overrun."""
        for lane in self._lanes:
            if finding := await run_in(lane.thread, lane.ask, question):
                return finding
        return Finding(None)

    async def _report_fields(self, samples: list[Sample]) -> None:
        """For one short record, the way to a thread and back would cost more than the work."""
        if len(samples) == 1 and len(samples[0].text) <= _SHORT_CHARS and not _is_long(samples[0]):
            samples[0].report_fields()
        else:
            await self._on_threads(Sample.report_fields, samples)

    async def _ask_lanes(self, samples: list[Sample], overruns: Overruns) -> None:
        """A grammar that has overrun a lane is not tried there again, so a batch wastes each budget once."""
        undecided: list[Sample] = []

        def ask(number: int, sample: Sample) -> None:
            key = sample.lowered.key
            if overruns[key] <= number and (finding := self._lanes[number].ask(sample.question())):
                sample.settle(finding)
            else:
                overruns[key] = max(overruns[key], number + 1)
                undecided.append(sample)

        for number, lane in enumerate(self._lanes):
            await _in_turns(partial(run_in, lane.thread), partial(ask, number), samples)
            samples, undecided = undecided, []
        async for sample in paced(samples):
            sample.settle(Finding(None))

    async def _on_threads(self, work: Callable[[Sample], None], samples: list[Sample]) -> None:
        if samples:
            heavy = any(map(_is_long, samples))
            await _in_turns(partial(self._threads.run, heavy=heavy), work, samples)

    def _match(self, sample: Sample) -> None:
        """A text that a limit or a stop has cut may be whole all the same. The cost is less than that of its masks."""
        with suppress(GrammarError):
            matcher = self._compiler.checker(sample.lowered).matcher(sample.source)
            sample.settle(Finding(matcher.takes_whole(" " * sample.lowered.constraint.space_first + sample.text)))


def _is_long(sample: Sample) -> bool:
    constraint = sample.lowered.constraint
    loaded = 0 if constraint.kind == "json_schema" else len(constraint.text) + len(sample.source or "")
    return sample.mark().tokens > _LONG_TOKENS or loaded > _SMALL_CHARS


def _is_cheap(question: Question) -> bool:
    lengths = len(question.schema), len(question.text)
    is_small = max(lengths) <= _SMALL_CHARS and lengths[0] * lengths[1] <= _SMALL_PRODUCT
    return is_small and not _COSTLY.search(question.schema)


async def _in_turns(
    run: Callable[[Callable[[], None]], Awaitable[None]], work: Callable[[Sample], None], samples: list[Sample]
) -> None:
    """Do the work for each sample on a thread, going to the back of that thread's queue every few milliseconds."""
    waiting = deque(samples)

    def take_turn() -> None:
        turn_ends = time.perf_counter() + _TURN_S
        while waiting and time.perf_counter() < turn_ends:
            work(waiting.popleft())

    while waiting:
        await run(take_turn)
