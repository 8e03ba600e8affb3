"""The requests in flight: their ids, their number, the core's updates for them, and every way in which they end."""

import asyncio
import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.engine.inflight.feed import blocks
from structgen.engine.inflight.logprob_room import LogprobRoom
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.inflight.room import Allowance, MemoryRoom
from structgen.engine.inflight.sample import Sample
from structgen.engine.intake.prepare import PreparedPrompt
from structgen.engine.ipc.client import CoreClient
from structgen.engine.ipc.messages import Abort, SampleSpec, Submit, Update
from structgen.engine.metrics import EngineMetrics
from structgen.engine.wire.validation import quote
from structgen.host.pacing import paced

logger = logging.getLogger(__name__)


class Registry:
    """Lives on the event loop. A request is entered before it is prepared, and leaves with its last sample."""

    def __init__(self, config: EngineConfig, core: CoreClient, max_running: int, metrics: EngineMetrics) -> None:
        self._config = config
        self._places = Allowance(max_running + config.max_queued_requests)
        self._memory = MemoryRoom(config)
        self._logprobs = LogprobRoom(max(config.max_pending_logprobs, config.max_logprob_alternatives))
        self._most_in_core = 2 * max_running  # Of one request's samples, for its next block to be sent.
        self._core = core
        self._metrics = metrics
        self._core_ids = map(str, itertools.count())
        self._samples: dict[str, tuple[InflightRequest, Sample]] = {}
        self._named: dict[str, InflightRequest] = {}
        self._timeouts: dict[InflightRequest, asyncio.TimerHandle] = {}
        self._images: dict[InflightRequest, int] = {}
        self._feeding: dict[InflightRequest, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        """How many samples are in flight."""
        return len(self._samples)

    def held(self) -> dict[str, int]:
        """What the requests in flight count for against each bound."""
        return {
            "held_places": self._places.total,
            "held_bytes": self._memory.allowance.total,
            "held_logprobs": self._logprobs.total,
            "held_images": sum(self._images.values()),
        }

    def check_room(self, num_prompts: int, n: int, param: str) -> None:
        """Refuse a request that is too large, or too large just now."""
        size = num_prompts * n
        for most, flag in (
            (self._config.max_batch_size, "--max-batch-size"),
            (self._places.capacity, "--max-queued-requests"),
        ):
            if size > most:
                raise RequestError(f"the request has {size} samples (prompts times n); {flag} allows {most}", param)
        if not self._places.has_room(size):
            raise UnavailableError(f"the queue is full (--max-queued-requests {self._config.max_queued_requests})")

    def enter(self, rid: str | list[str] | None, num_prompts: int, n: int, *, is_batch: bool) -> InflightRequest:
        """Reserve a request's ids and its places in the queue."""
        size = num_prompts * n
        parents, rids = sample_ids(rid, num_prompts, n, is_batch)
        names = rids if parents == rids else parents + rids
        for name, count in Counter(names).items() if rid else ():
            if count > 1 or name in self._named:
                raise RequestError(f"{quote(name)} is {'given twice' if count > 1 else 'still in flight'}", "rid")
        samples = [Sample(index, rids[index], next(self._core_ids)) for index in range(size)]
        inflight = InflightRequest(samples, names)
        self._named.update(dict.fromkeys(names, inflight))
        self._samples.update({sample.core_id: (inflight, sample) for sample in samples})
        self._places.take(inflight, size)
        seconds = self._config.request_timeout
        late = UnavailableError(f"the request took longer than --request-timeout ({seconds:g} s)")
        self._timeouts[inflight] = asyncio.get_running_loop().call_later(seconds, self._fail, inflight, late)
        return inflight

    def admit_images(self, inflight: InflightRequest, count: int) -> None:
        """A small picture can become tens of megabytes of pixels, so images have a limit of their own."""
        most = self._config.max_pending_images
        if count > most:
            raise RequestError(f"the request has {count} images; --max-pending-images allows {most}", "image_data")
        if sum(self._images.values()) + count > most:
            raise UnavailableError(f"too many images are in flight (--max-pending-images {most})")
        if inflight.unfinished:
            self._images[inflight] = count

    def submit(
        self, inflight: InflightRequest, prompts: list[PreparedPrompt], spec_of: Callable[[Sample], SampleSpec]
    ) -> None:
        """Count a request's memory, and send its samples to the core: some now, the rest as those end."""
        if not inflight.unfinished:
            return
        self._memory.admit(inflight, prompts)
        self._logprobs.admit(inflight, sum(prepared.num_prompt_alternatives for prepared in prompts))
        n = len(inflight.samples) // len(prompts)
        for sample in inflight.samples:
            sample.prepared = prompts[sample.index // n]
        rest = blocks(inflight.samples)
        num_sent = self._send(next(rest), n, spec_of)
        if num_sent < len(inflight.samples):
            self._feeding[inflight] = asyncio.ensure_future(self._feed(inflight, rest, num_sent, n, spec_of))

    async def follow_core(self) -> None:
        """Hand each update to its sample. When the core ends, give every waiting caller an error."""
        async for updates in self._core.updates():
            async for update in paced(updates):
                if update.id not in self._samples:
                    continue  # The sample ended while this was on its way.
                inflight, sample = self._samples[update.id]
                try:
                    self._apply(inflight, sample, update)
                except EngineError as error:
                    self._fail(inflight, error)
                except Exception as error:  # The other updates must still arrive.
                    logger.exception("could not decode the output of request %s", quote(sample.rid))
                    sample.output = None  # Or else ending the sample would ask its decoder again.
                    self._fail(inflight, EngineError(f"the output could not be decoded: {error}"))
        cause = await self._core.ended()
        for inflight in list(self._timeouts):
            self._fail(inflight, UnavailableError(cause))

    def abort(self, inflight: InflightRequest) -> None:
        """End a request's samples with the text that they have."""
        self._cut(inflight, inflight.samples, "Aborted")

    def abort_named(self, rid: str) -> None:
        """End the sample of this id, or all the samples whose ids were derived from it."""
        if inflight := self._named.get(rid):
            self._cut(inflight, inflight.named(rid), "Aborted")

    def abort_all(self) -> None:
        for inflight in list(self._timeouts):
            self.abort(inflight)

    def hang_up(self, inflight: InflightRequest) -> None:
        """The request's reader is gone."""
        self._cut(inflight, inflight.samples, "The reader hung up", "disconnect")
        inflight.events.clear()
        self._logprobs.release(inflight)

    def _send(self, block: list[Sample], n: int, spec_of: Callable[[Sample], SampleSpec]) -> int:
        """Returns how many of the request's samples are now behind it."""
        self._core.send(Submit([spec_of(sample) for sample in block if sample.finish_reason is None]))
        for sample in block:
            if sample.prepared and sample.index % n == n - 1:
                sample.prepared.images = ()  # The core has the pixels now.
        return block[-1].index + 1

    async def _feed(
        self,
        inflight: InflightRequest,
        rest: Iterator[list[Sample]],
        num_sent: int,
        n: int,
        spec_of: Callable[[Sample], SampleSpec],
    ) -> None:
        def wants_more() -> bool:
            return inflight.unfinished - (len(inflight.samples) - num_sent) <= self._most_in_core

        try:
            for block in rest:
                await asyncio.sleep(0)
                await inflight.wait_for(wants_more)
                num_sent = self._send(block, n, spec_of)
        except Exception as error:
            self._fail(inflight, error)

    def _apply(self, inflight: InflightRequest, sample: Sample, update: Update) -> None:
        finish = update.finish
        if finish is not None and finish.kind == "error":
            kind = RequestError if finish.status < 500 else EngineError
            param = sample.prepared.item.locate(finish.param) if sample.prepared and finish.param else None
            self._fail(inflight, kind(finish.message, param, max(finish.status, 400)))
        elif reason := sample.add(update):
            if finish is None:
                self._core.send(Abort([sample.core_id]))
            self._end(inflight, [sample], reason, reason["type"])
        elif finish is not None:
            self._cut(inflight, [sample], finish.message or "Aborted")
        else:
            inflight.note_progress(sample)
        if update.logprobs and sample.prepared and inflight.unfinished:
            count = len(update.logprobs) * sample.prepared.alternatives_a_token
            if largest := self._logprobs.add(inflight, count):
                self._fail(largest, self._logprobs.refusal())

    def _fail(self, inflight: InflightRequest, error: Exception) -> None:
        """End the whole request with an error, unless it is over."""
        if inflight.unfinished:
            inflight.error = error
            self._cut(inflight, inflight.samples, str(error), "error")

    def _cut(self, inflight: InflightRequest, samples: list[Sample], message: str, outcome: str = "abort") -> None:
        live = [sample for sample in samples if sample.finish_reason is None]
        if core_ids := [sample.core_id for sample in live if sample.prepared]:
            self._core.send(Abort(core_ids))
        for sample in live:
            if sample.output:
                with suppress(RequestError):  # Its last characters may use up the stop patterns' budget.
                    sample.output.close()
        if live:
            reason = {"type": "abort", "message": message, "status_code": None, "err_type": None}
            self._end(inflight, live, reason, outcome)

    def _end(self, inflight: InflightRequest, samples: list[Sample], reason: dict[str, Any], outcome: str) -> None:
        """Every way in which a sample ends passes through here. `outcome` is what the metrics call it."""
        now = time.perf_counter()
        for sample in samples:
            sample.finish_reason, sample.finished_at = reason.copy(), now
            del self._samples[sample.core_id]
        inflight.note_end(samples)
        self._places.take(inflight, inflight.unfinished)
        self._metrics.count_samples([sample for sample in samples if sample.prepared is not None], outcome)
        if not inflight.unfinished:
            self._timeouts.pop(inflight).cancel()
            self._images.pop(inflight, None)
            self._memory.release(inflight)
            if inflight.stream_intervals is None or inflight.error:  # A stream's count until it has been read.
                self._logprobs.release(inflight)
            if feeding := self._feeding.pop(inflight, None):
                feeding.cancel()
            for name in inflight.names:
                del self._named[name]


def sample_ids(rid: str | list[str] | None, num_prompts: int, n: int, is_batch: bool) -> tuple[list[str], list[str]]:
    """The ids that the caller knows, and one for each sample."""
    if rid and isinstance(rid, list):
        parents = [one or uuid.uuid4().hex for one in rid]
        return parents, parents if n == 1 else [f"{parent}_{sample}" for parent in parents for sample in range(n)]
    parent = rid if rid and isinstance(rid, str) else uuid.uuid4().hex
    return [parent], [f"{parent}_{index}" for index in range(num_prompts * n)] if is_batch or n > 1 else [parent]
