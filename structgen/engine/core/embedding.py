"""The core's work for an embedding model: whole prompts, no KV pool."""

import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from structgen.engine.config import EngineConfig
from structgen.engine.core.sizing import choose_sizes
from structgen.engine.ipc.messages import CoreStats, Emit, Event, Finish, SampleSpec, Update
from structgen.models.paged import PagedModel


class EmbeddingStepper:
    """Embeds as many waiting prompts in a step as its bounds allow. Requests take turns, a prompt at a time."""

    num_graphs = 0
    max_total_tokens = 0

    def __init__(
        self, config: EngineConfig, model: PagedModel, post: Callable[[Callable[[], None]], None], emit: Emit
    ) -> None:
        self.sizes = choose_sizes(config, model)
        self._model = model
        self._post = post
        self._waiting: dict[str, SampleSpec] = {}
        self._turns: OrderedDict[str, deque[SampleSpec]] = OrderedDict()  # By request. Aborted prompts linger.
        self._emit = emit
        self._totals = CoreStats(free_slots=self.sizes.num_slots)

    @property
    def core_ids(self) -> list[str]:
        return list(self._waiting)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def submit(self, specs: list[SampleSpec]) -> None:
        self._post(partial(self._register, specs))

    def abort(self, core_id: str) -> None:
        if self._waiting.pop(core_id, None):
            self._emit([Update(core_id, [], finish=Finish("abort"))])
        if not self._waiting:
            self._turns.clear()

    def step(self) -> None:
        started = time.perf_counter()
        specs = self._next_prompts()
        vectors = self._model.embed([spec.prompt_ids for spec in specs]).float()
        updates: list[Event] = []
        rows = [array("f", row.tobytes()) for row in vectors.cpu().numpy()]
        for spec, vector, finite in zip(specs, rows, vectors.isfinite().all(1).tolist(), strict=True):
            del self._waiting[spec.id]
            finish = Finish("length") if finite else Finish("error", "the model's embedding holds a NaN", 500)
            updates.append(Update(spec.id, [], finish=finish, embedding=vector if finite else None))
            self._totals.model_tokens += len(spec.prompt_ids)
        self._totals.steps += 1
        self._totals.step_seconds += time.perf_counter() - started
        self._emit(updates)

    def finish_step(self) -> None:
        """Its steps end within `step`."""

    def report(self) -> None:
        """No update is held back."""

    def audit_if_idle(self) -> None:
        """There are no pages to audit."""

    def check_alive(self) -> None:
        """No thread was started."""

    def stats(self) -> CoreStats:
        return replace(self._totals, waiting=len(self._waiting))

    def reset(self, model_changed: bool) -> None:
        """Nothing is kept between steps."""

    def close(self) -> None:
        """No thread was started."""

    def _register(self, specs: list[SampleSpec]) -> None:
        for spec in specs:
            self._waiting[spec.id] = spec
            self._turns.setdefault(spec.request or spec.id, deque()).append(spec)

    def _next_prompts(self) -> list[SampleSpec]:
        specs: list[SampleSpec] = []
        longest = 0
        while self._turns and len(specs) < self.sizes.num_slots:
            request, queue = next(iter(self._turns.items()))
            if queue[0].id in self._waiting:
                longest = max(longest, len(queue[0].prompt_ids))  # Prompts are padded to the longest.
                if specs and longest * (len(specs) + 1) > self.sizes.chunk_size:
                    break
                specs.append(queue[0])
            queue.popleft()
            if queue:
                self._turns.move_to_end(request)
            else:
                del self._turns[request]
        return specs
