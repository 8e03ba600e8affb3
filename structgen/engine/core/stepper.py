"""The core's work for a generating model: one step after another over the live sequences."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from structgen.engine.config import EngineConfig
from structgen.engine.core.decoding import accept_forced, append_forced, append_sampled, grammar_failure
from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.masks.builder import MaskBuilder
from structgen.engine.core.masks.table import MaskTable
from structgen.engine.core.run.runner import ImageError, Runner
from structgen.engine.core.sample import Sequence
from structgen.engine.core.sampling.draw_queue import DrawQueue
from structgen.engine.core.sampling.processors import LogitProcessors
from structgen.engine.core.sampling.sampler import Sampler
from structgen.engine.core.schedule.scheduler import Plan, Scheduler
from structgen.engine.core.sizing import choose_num_pages, choose_shape
from structgen.engine.core.warmup import warm_up
from structgen.engine.ipc.messages import CoreStats, Finish, Job, Update
from structgen.host.cores import usable_cores
from structgen.host.priority import lower_thread_priority
from structgen.models.paged import PagedModel
from structgen_grammars import GrammarCompiler, Matcher
from structgen_grammars.matching.budget import BudgetMatcher
from structgen_grammars.matching.memo.matcher import MaskMemo

_BIND_SLICE_S = 0.05  # Of CPU time.
_QUIET_S = 0.025  # How long the tokens of a job may wait for more, unless it wants them at each step.

_Bound = tuple[Matcher, list[int]] | BaseException  # A matcher and the opening tokens that it forced, or why not.


class Generation:
    """Takes jobs, steps the model and collects updates. `post` has the loop call a function between steps."""

    def __init__(
        self,
        config: EngineConfig,
        model: PagedModel,
        compiler: GrammarCompiler,
        processors: LogitProcessors,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        vocabulary = compiler.vocabulary
        self._compiler = compiler
        self._memo = MaskMemo(vocabulary)
        self._eos_token_ids = frozenset(vocabulary.eos_token_ids)
        self._jump_forward = not config.disable_jump_forward
        self._text_bytes = vocabulary.text_bytes
        self._post = post

        shape = choose_shape(config, model)
        on_gpu = model.device.type == "cuda"
        masks = MaskTable(shape.num_slots, vocabulary.size, model.device)
        self._sampler = Sampler(model, masks, processors, vocabulary.size, config.enable_deterministic_inference)
        self._runner = Runner(model, shape)
        if on_gpu:
            model.allocate_kv(1, shape.page_size)
            warm_up(self._runner, self._sampler, masks, shape)
        num_pages = choose_num_pages(config, model, shape)
        model.allocate_kv(num_pages, shape.page_size)
        self._runner.capture_graphs()
        self._scheduler = Scheduler(
            num_slots=shape.num_slots,
            num_pages=num_pages,
            page_size=shape.page_size,
            chunk_size=shape.chunk_size,
            prefix_cache=not config.disable_radix_cache,
            max_adapters=config.max_loras_per_batch,
            rope_switch=model.rope_switch,
        )
        self.max_total_tokens = (num_pages - 1) * shape.page_size
        self.shape = replace(shape, context_length=min(shape.context_length, self.max_total_tokens))

        mask_threads = min(12, max(2, usable_cores() - 4))
        self._mask_builder = MaskBuilder(vocabulary, mask_threads)
        self._draw_queue = DrawQueue(self._sampler, self._mask_builder, masks, self._runner.clock)
        self._timing = AcceptTiming(can_overlap=on_gpu)
        self._live: dict[str, Sequence] = {}
        self._binding: set[Sequence] = set()  # Live, but not yet the scheduler's.
        self._unbound: dict[Sequence, list[Sequence]] = {}  # What is left of a call, by the sequence that it waits for.
        self._binder = ThreadPoolExecutor(2, "structgen-bind", lower_thread_priority)
        self._changed: dict[Sequence, None] = {}
        self._openings: list[Update] = []
        self._num_steps = 0
        self._step_seconds = 0.0

    @property
    def job_ids(self) -> list[str]:
        return list(self._live)

    @property
    def has_work(self) -> bool:
        return len(self._live) > len(self._binding)

    @property
    def num_graphs(self) -> int:
        return self._runner.num_graphs

    def submit(self, jobs: list[Job]) -> None:
        """Take jobs on the caller's thread, so that they are ready to start when the running step ends."""
        sequences = [Sequence(job, self._eos_token_ids, self._jump_forward) for job in jobs]
        if sequences:
            self._scheduler.look_ahead(sequences[0])
        self._post(partial(self._register, sequences))
        self._bind_soon([sequence for sequence in sequences if sequence.job.constraint is not None])

    def abort(self, job_id: str) -> None:
        if sequence := self._live.get(job_id):
            sequence.finish = Finish("abort")
            self._retire(sequence)

    def step(self, meanwhile: Callable[[], None]) -> None:
        """Run one step. `meanwhile` is called once the device has its work, and must not add or abort jobs."""
        started = time.perf_counter()
        plan = self._scheduler.plan()
        try:
            hidden = self._runner.forward(plan) if plan.chunks else None
        except ImageError as error:
            error.sequence.finish = Finish("error", str(error), 500, "image_data")
            self._retire(error.sequence)
            self._scheduler.drop_kv()  # The plan's pages count as written, and others may share them.
            return

        # On a GPU, all from here to the draw overlaps the forward pass.
        caught_up = self._last_rows(plan)
        drawing = {sequence: row for sequence, row in caught_up.items() if sequence.finish is None}
        self._draw_queue.request_masks(drawing)
        meanwhile()
        self._sampler.state.admit(plan.admitted)
        for sequence in plan.admitted:
            self._bind_soon(self._unbound.pop(sequence, []))
        if hidden is not None:
            self._score_prompts(plan, hidden)
        # Opening forced text gets an update of its own, since forced tokens stand last in one.
        self._openings += [sequence.take_update() for sequence in drawing if sequence.num_forced]
        draws = self._draw_queue.draw(hidden, drawing)
        self._runner.wait()  # The next step overwrites this one's inputs.

        self._timing.note_step(time.perf_counter() - started, len(draws))
        self._append(draws)
        self._changed.update(dict.fromkeys(draws))
        for sequence in caught_up | draws:
            if sequence.finish is not None:
                self._retire(sequence)
        self._num_steps += bool(plan.chunks)
        self._step_seconds += time.perf_counter() - started

    def take_updates(self) -> list[Update]:
        """The news of each sequence, except what is in no hurry and can go with later news."""
        now, updates = time.perf_counter(), self._openings
        held: dict[Sequence, None] = {}
        for sequence in self._changed:
            if now < sequence.quiet_until and not sequence.num_forced and sequence.finish is None:
                held[sequence] = None
            else:
                updates.append(sequence.take_update())
                if not sequence.job.each_step:
                    sequence.quiet_until = now + _QUIET_S
        self._openings, self._changed = [], held
        return updates

    def reset(self, model_changed: bool) -> None:
        """Discard all keys and values, and after a change to the model its graphs too."""
        self._scheduler.drop_kv()
        if model_changed:
            self._runner.capture_graphs()

    def stats(self) -> CoreStats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return CoreStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._binding),
            free_slots=len(scheduler.free_slots),
            total_pages=pool.capacity,
            used_pages=pool.capacity - pool.num_available,
            cached_pages=pool.num_cached,
            steps=self._num_steps,
            graph_steps=self._runner.num_graph_steps,
            step_seconds=self._step_seconds,
            model_tokens=self._runner.num_tokens,
            preemptions=scheduler.num_preemptions,
            masks=self._mask_builder.num_built,
            mask_seconds=self._mask_builder.seconds,
        )

    def close(self) -> None:
        self._binder.shutdown(cancel_futures=True)
        self._mask_builder.close()

    def _append(self, draws: dict[Sequence, int | list[int] | Finish]) -> None:
        for sequence, draw in draws.items():
            try:
                if isinstance(draw, int):
                    append_sampled(sequence, draw, self._text_bytes[draw], self._timing)
                elif isinstance(draw, list):
                    append_forced(sequence, draw)
                else:
                    sequence.finish = draw
            except BaseException as error:
                sequence.finish = grammar_failure(sequence, error)

    def _register(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._live[sequence.job.id] = sequence
            if sequence.job.constraint is None:
                self._start(sequence, [])
            else:
                self._binding.add(sequence)

    def _bind_soon(self, sequences: list[Sequence]) -> None:
        if sequences:
            with suppress(RuntimeError):  # The core has shut down.
                self._binder.submit(self._bind, sequences)

    def _bind(self, sequences: list[Sequence]) -> None:
        """Make matchers, off the loop, for one slice of time. The rest wait until the first of these has a slot.

        So a large batch of costly matchers neither keeps the thread from other requests nor holds memory for them all.
        """
        bound: dict[Sequence, _Bound] = {}
        deadline = time.thread_time() + _BIND_SLICE_S
        left = (sequence for sequence in sequences if sequence.finish is None)
        for sequence in left:
            try:
                matcher = self._new_matcher(sequence.job)
                bound[sequence] = matcher, accept_forced(sequence, matcher)
            except BaseException as error:
                bound[sequence] = error
            if time.thread_time() > deadline:
                break
        self._post(partial(self._start_bound, bound, list(left)))

    def _new_matcher(self, job: Job) -> Matcher:
        assert job.constraint is not None
        grammar = self._compiler.bind(job.constraint)
        if job.finish_within_budget:
            return grammar.budget_matcher(job.sampling.max_new_tokens, job.source)
        return self._memo.wrap(job.constraint, grammar.matcher(source=job.source))

    def _start_bound(self, bound: dict[Sequence, _Bound], rest: list[Sequence]) -> None:
        for sequence, result in bound.items():
            if sequence not in self._binding:
                continue  # Aborted meanwhile.
            if isinstance(result, BaseException):
                sequence.finish = grammar_failure(sequence, result)
                self._retire(sequence)
            else:
                self._binding.remove(sequence)
                matcher, forced = result
                sequence.matcher = matcher
                sequence.budget = matcher if isinstance(matcher, BudgetMatcher) else None
                self._start(sequence, forced)
        if first := next((sequence for sequence in bound if sequence.job.id in self._live), None):
            self._unbound[first] = rest
        else:
            self._bind_soon(rest)

    def _start(self, sequence: Sequence, forced: list[int]) -> None:
        """Queue a sequence with its opening forced text. One that is already finished still reads its prompt."""
        self._scheduler.add(sequence)
        try:
            append_forced(sequence, forced)
        except BaseException as error:
            sequence.finish = grammar_failure(sequence, error)
            self._retire(sequence)

    @staticmethod
    def _last_rows(plan: Plan) -> dict[Sequence, int]:
        """The last row of hidden states of each sequence that has no token left to compute."""
        return {
            sequence: row + end - start - 1
            for (sequence, start, end), row in zip(plan.chunks, plan.first_rows, strict=False)
            if end == len(sequence.tokens)
        }

    def _score_prompts(self, plan: Plan, hidden: Tensor) -> None:
        for (sequence, start, end), row in zip(plan.chunks, plan.first_rows, strict=False):
            if sequence.prompt_logprobs:
                self._sampler.score_prompt(sequence, hidden[row : row + end - start], start)

    def _retire(self, sequence: Sequence) -> None:
        """The one way out, for a finish, a failure and an abort alike."""
        del self._live[sequence.job.id]
        if sequence in self._binding:
            self._binding.remove(sequence)
        else:
            self._scheduler.remove(sequence)
        self._changed[sequence] = None
        self._bind_soon(self._unbound.pop(sequence, []))
