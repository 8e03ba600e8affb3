"""The requests in flight: their ids, their number, and the routing of the core's updates to them."""

import asyncio
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Callable

from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.inflight.sample import Sample
from structgen.engine.ipc.messages import Abort, Command, Update
from structgen.engine.metrics import EngineMetrics
from structgen.engine.wire.validation import quote

__all__ = ["Registry", "sample_ids"]

logger = logging.getLogger(__name__)


class Registry:
    """Lives on the event loop. A request is entered before it is prepared, and leaves with its last sample."""

    def __init__(
        self, config: EngineConfig, max_running: int, send: Callable[[Command], None], metrics: EngineMetrics
    ) -> None:
        self._config = config
        self._capacity = max_running + config.max_queued_requests
        self._send = send
        self._metrics = metrics
        self._core_ids = map(str, itertools.count())
        self._samples: dict[str, tuple[InflightRequest, Sample]] = {}
        self._named: dict[str, tuple[InflightRequest, list[Sample]]] = {}
        self._held: dict[InflightRequest, tuple[list[str], asyncio.TimerHandle]] = {}
        self._images: dict[InflightRequest, int] = {}

    def __len__(self) -> int:
        """How many samples are in flight."""
        return len(self._samples)

    def check_room(self, num_prompts: int, n: int, param: str) -> None:
        """Refuse a request that is too large, or too large just now."""
        size = num_prompts * n
        for most, flag in (
            (self._config.max_batch_size, "--max-batch-size"),
            (self._capacity, "--max-queued-requests"),
        ):
            if size > most:
                raise RequestError(f"the request has {size} samples (prompts times n); {flag} allows {most}", param)
        if len(self._samples) + size > self._capacity:
            raise UnavailableError(f"the queue is full (--max-queued-requests {self._config.max_queued_requests})")

    def enter(self, rid: str | list[str] | None, num_prompts: int, n: int, *, is_batch: bool) -> InflightRequest:
        """Reserve a request's ids and its places in the queue."""
        size = num_prompts * n
        parents, rids = sample_ids(rid, num_prompts, n, is_batch)
        names = rids if parents == rids else parents + rids
        for name, count in Counter(names).items():
            if count > 1 or name in self._named:
                raise RequestError(f"{quote(name)} is {'given twice' if count > 1 else 'still in flight'}", "rid")
        samples = [Sample(index, rids[index], next(self._core_ids)) for index in range(size)]
        inflight = InflightRequest(samples, self._leave)
        share = size // len(parents)
        self._named.update({name: (inflight, samples[i * share :][:share]) for i, name in enumerate(parents)})
        self._named.update({sample.rid: (inflight, [sample]) for sample in samples})
        self._samples.update({sample.core_id: (inflight, sample) for sample in samples})
        timer = asyncio.get_running_loop().call_later(self._config.request_timeout, self._time_out, inflight)
        self._held[inflight] = (names, timer)
        return inflight

    def admit_images(self, inflight: InflightRequest, count: int) -> None:
        """A small picture can become tens of megabytes of pixels, so images have a limit of their own."""
        most = self._config.max_pending_images
        if count > most:
            raise RequestError(f"the request has {count} images; --max-pending-images allows {most}", "image_data")
        if sum(self._images.values()) + count > most:
            raise UnavailableError(f"too many images are in flight (--max-pending-images {most})")
        self._images[inflight] = count

    def route(self, update: Update) -> None:
        """Hand an update to its request. One for a sample that has ended was already on its way, and is dropped."""
        owner = self._samples.get(update.id)
        if owner is None:
            return
        try:
            owner[0].take(owner[1], update)
        except Exception as error:  # The other updates of this step must still arrive.
            logger.exception("could not decode the output of request %s", quote(owner[1].rid))
            owner[0].fail(EngineError(f"the output could not be decoded: {error}"))

    def abort(self, rid: str) -> None:
        """End the sample of this id, or all the samples whose ids were derived from it."""
        if rid in self._named:
            inflight, samples = self._named[rid]
            inflight.abort(samples, "Aborted")

    def abort_all(self) -> None:
        """End every sample with the text that it has."""
        for inflight in list(self._held):
            inflight.abort(inflight.samples, "Aborted")

    def fail_all(self, cause: str) -> None:
        """Give every waiting caller an error."""
        for inflight in list(self._held):
            inflight.fail(UnavailableError(cause))

    def _time_out(self, inflight: InflightRequest) -> None:
        seconds = self._config.request_timeout
        inflight.fail(UnavailableError(f"the request took longer than --request-timeout ({seconds:g} s)"))

    def _leave(self, sample: Sample, outcome: str, still_in_core: bool) -> None:
        inflight, _ = self._samples.pop(sample.core_id)
        if sample.prepared is not None:
            if still_in_core:
                self._send(Abort([sample.core_id]))
            self._metrics.count_sample(sample, outcome)
        if not inflight.unfinished:
            names, timer = self._held.pop(inflight)
            timer.cancel()
            self._images.pop(inflight, None)
            for name in names:
                del self._named[name]


def sample_ids(rid: str | list[str] | None, num_prompts: int, n: int, is_batch: bool) -> tuple[list[str], list[str]]:
    """The ids that the caller knows, and one for each sample."""
    if rid and isinstance(rid, list):
        parents = [one or uuid.uuid4().hex for one in rid]
        return parents, parents if n == 1 else [f"{parent}_{sample}" for parent in parents for sample in range(n)]
    parent = rid if rid and isinstance(rid, str) else uuid.uuid4().hex
    return [parent], [f"{parent}_{index}" for index in range(num_prompts * n)] if is_batch or n > 1 else [parent]
