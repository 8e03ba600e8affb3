"""The requests in flight: their ids, their number, and the routing of the core's updates to them."""

import asyncio
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Callable

from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.engine.inflight.request import Generation
from structgen.engine.inflight.sample import Sample
from structgen.engine.ipc.messages import Abort, Command, Update
from structgen.engine.metrics import EngineMetrics
from structgen.engine.wire.validation import quote

__all__ = ["Traffic", "sample_ids"]

logger = logging.getLogger(__name__)


class Traffic:
    """Lives on the event loop. A request is entered before it is prepared, and leaves with its last sample."""

    def __init__(
        self, config: EngineConfig, max_running: int, send: Callable[[Command], None], metrics: EngineMetrics
    ) -> None:
        self._config = config
        self._capacity = max_running + config.max_queued_requests
        self._send = send
        self._metrics = metrics
        self._job_ids = map(str, itertools.count())
        self._jobs: dict[str, tuple[Generation, Sample]] = {}
        self._named: dict[str, tuple[Generation, list[Sample]]] = {}
        self._held: dict[Generation, tuple[list[str], asyncio.TimerHandle]] = {}
        self._images: dict[Generation, int] = {}

    def __len__(self) -> int:
        """How many samples are in flight."""
        return len(self._jobs)

    def check_room(self, num_prompts: int, n: int, param: str) -> None:
        """Refuse a request that is too large, or too large just now."""
        size = num_prompts * n
        for most, flag in (
            (self._config.max_batch_size, "--max-batch-size"),
            (self._capacity, "--max-queued-requests"),
        ):
            if size > most:
                raise RequestError(f"the request has {size} samples (prompts times n); {flag} allows {most}", param)
        if len(self._jobs) + size > self._capacity:
            raise UnavailableError(f"the queue is full (--max-queued-requests {self._config.max_queued_requests})")

    def enter(self, rid: str | list[str] | None, num_prompts: int, n: int, *, is_batch: bool) -> Generation:
        """Reserve a request's ids and its places in the queue."""
        size = num_prompts * n
        parents, rids = sample_ids(rid, num_prompts, n, is_batch)
        names = rids if parents == rids else parents + rids
        for name, count in Counter(names).items():
            if count > 1 or name in self._named:
                raise RequestError(f"{quote(name)} is {'given twice' if count > 1 else 'still in flight'}", "rid")
        samples = [Sample(index, rids[index], next(self._job_ids)) for index in range(size)]
        generation = Generation(samples, self._leave)
        share = size // len(parents)
        self._named.update({name: (generation, samples[i * share :][:share]) for i, name in enumerate(parents)})
        self._named.update({sample.rid: (generation, [sample]) for sample in samples})
        self._jobs.update({sample.job_id: (generation, sample) for sample in samples})
        timer = asyncio.get_running_loop().call_later(self._config.request_timeout, self._time_out, generation)
        self._held[generation] = (names, timer)
        return generation

    def admit_images(self, generation: Generation, count: int) -> None:
        """A small picture can become tens of megabytes of pixels, so images have a limit of their own."""
        most = self._config.max_pending_images
        if count > most:
            raise RequestError(f"the request has {count} images; --max-pending-images allows {most}", "image_data")
        if sum(self._images.values()) + count > most:
            raise UnavailableError(f"too many images are in flight (--max-pending-images {most})")
        self._images[generation] = count

    def route(self, update: Update) -> None:
        """Hand an update to its request. One for a sample that has ended was already on its way, and is dropped."""
        owner = self._jobs.get(update.id)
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
            generation, samples = self._named[rid]
            generation.abort(samples, "Aborted")

    def abort_all(self) -> None:
        """End every sample with the text that it has."""
        for generation in list(self._held):
            generation.abort(generation.samples, "Aborted")

    def fail_all(self, cause: str) -> None:
        """Give every waiting caller an error."""
        for generation in list(self._held):
            generation.fail(UnavailableError(cause))

    def _time_out(self, generation: Generation) -> None:
        seconds = self._config.request_timeout
        generation.fail(UnavailableError(f"the request took longer than --request-timeout ({seconds:g} s)"))

    def _leave(self, sample: Sample, outcome: str, still_in_core: bool) -> None:
        generation, _ = self._jobs.pop(sample.job_id)
        if sample.plan is not None:
            if still_in_core:
                self._send(Abort([sample.job_id]))
            self._metrics.count_sample(sample, outcome)
        if not generation.unfinished:
            names, timer = self._held.pop(generation)
            timer.cancel()
            self._images.pop(generation, None)
            for name in names:
                del self._named[name]


def sample_ids(rid: str | list[str] | None, num_prompts: int, n: int, is_batch: bool) -> tuple[list[str], list[str]]:
    """The ids that the caller knows, and one for each sample."""
    if rid and isinstance(rid, list):
        parents = [one or uuid.uuid4().hex for one in rid]
        return parents, parents if n == 1 else [f"{parent}_{sample}" for parent in parents for sample in range(n)]
    parent = rid if rid and isinstance(rid, str) else uuid.uuid4().hex
    return [parent], [f"{parent}_{index}" for index in range(num_prompts * n)] if is_batch or n > 1 else [parent]
