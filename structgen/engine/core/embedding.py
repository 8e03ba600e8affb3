"""The core's work for an embedding model: whole prompts, no KV pool."""

import time
from collections.abc import Callable
from dataclasses import replace

from structgen.engine.config import EngineConfig
from structgen.engine.core.sizing import choose_shape
from structgen.engine.ipc.messages import CoreStats, Finish, Job, Update
from structgen.models.paged import PagedModel


class Embedding:
    """Embeds waiting prompts, oldest first, as many in a step as the step's bounds allow."""

    num_graphs = 0
    max_total_tokens = 0

    def __init__(self, config: EngineConfig, model: PagedModel, post: Callable[[Callable[[], None]], None]) -> None:
        self.shape = choose_shape(config, model)
        self._model = model
        self._post = post
        self._waiting: dict[str, Job] = {}
        self._updates: list[Update] = []
        self._totals = CoreStats(free_slots=self.shape.num_slots)

    @property
    def job_ids(self) -> list[str]:
        return list(self._waiting)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def submit(self, jobs: list[Job]) -> None:
        self._post(lambda: self._waiting.update((job.id, job) for job in jobs))

    def abort(self, job_id: str) -> None:
        if self._waiting.pop(job_id, None):
            self._updates.append(Update(job_id, [], finish=Finish("abort")))

    def step(self, meanwhile: Callable[[], None]) -> None:
        meanwhile()
        started = time.perf_counter()
        jobs: list[Job] = []
        longest = 0
        for job in self._waiting.values():
            longest = max(longest, len(job.prompt_ids))  # Prompts are padded to the longest.
            if jobs and (longest * (len(jobs) + 1) > self.shape.chunk_size or len(jobs) == self.shape.num_slots):
                break
            jobs.append(job)
        vectors = self._model.embed([job.prompt_ids for job in jobs]).float()
        for job, vector, finite in zip(jobs, vectors.tolist(), vectors.isfinite().all(1).tolist(), strict=True):
            del self._waiting[job.id]
            finish = Finish("length") if finite else Finish("error", "the model's embedding holds a NaN", 500)
            self._updates.append(Update(job.id, [], finish=finish, embedding=vector if finite else None))
            self._totals.model_tokens += len(job.prompt_ids)
        self._totals.steps += 1
        self._totals.step_seconds += time.perf_counter() - started

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> CoreStats:
        return replace(self._totals, waiting=len(self._waiting))

    def reset(self, model_changed: bool) -> None:
        """Nothing is kept between steps."""

    def close(self) -> None:
        """No thread was started."""
