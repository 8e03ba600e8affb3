"""The core's work for a generating model: one step after another over the live samples."""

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
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.sampling.draw_queue import DrawQueue
from structgen.engine.core.sampling.processors import LogitProcessors
from structgen.engine.core.sampling.sampler import Sampler
from structgen.engine.core.schedule.scheduler import Plan, Scheduler
from structgen.engine.core.sizing import choose_num_pages, choose_sizes
from structgen.engine.core.warmup import warm_up
from structgen.engine.ipc.messages import CoreStats, Finish, SampleSpec, Update
from structgen.host.cores import usable_cores
from structgen.host.priority import lower_thread_priority
from structgen.models.paged import PagedModel
from structgen_grammars import GrammarCompiler, Matcher
from structgen_grammars.matching.budget import BudgetMatcher
from structgen_grammars.matching.memo.matcher import MaskMemo

_BIND_SLICE_S = 0.05  # Of CPU time.
_QUIET_S = 0.025  # How long the tokens of a sample may wait for more, unless it wants them at each step.

_Bound = tuple[Matcher, list[int]] | BaseException  # A matcher and the opening tokens that it forced, or why not.


class Stepper:
    """Takes samples, steps the model and collects updates. `post` has the loop call a function between steps."""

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

        sizes = choose_sizes(config, model)
        on_gpu = model.device.type == "cuda"
        masks = MaskTable(sizes.num_slots, vocabulary.size, model.device)
        self._sampler = Sampler(model, masks, processors, vocabulary.size, config.enable_deterministic_inference)
        self._runner = Runner(model, sizes)
        if on_gpu:
            model.allocate_kv(1, sizes.page_size)
            warm_up(self._runner, self._sampler, masks, sizes)
        num_pages = choose_num_pages(config, model, sizes)
        model.allocate_kv(num_pages, sizes.page_size)
        self._runner.capture_graphs()
        self._scheduler = Scheduler(
            num_slots=sizes.num_slots,
            num_pages=num_pages,
            page_size=sizes.page_size,
            chunk_size=sizes.chunk_size,
            prefix_cache=not config.disable_radix_cache,
            max_adapters=config.max_loras_per_batch,
            rope_switch=model.rope_switch,
        )
        self.max_total_tokens = (num_pages - 1) * sizes.page_size
        self.sizes = replace(sizes, context_length=min(sizes.context_length, self.max_total_tokens))

        mask_threads = min(12, max(2, usable_cores() - 4))
        self._mask_builder = MaskBuilder(vocabulary, mask_threads)
        self._draw_queue = DrawQueue(self._sampler, self._mask_builder, masks, self._runner.clock)
        self._timing = AcceptTiming(can_overlap=on_gpu)
        self._live: dict[str, CoreSample] = {}
        self._binding: set[CoreSample] = set()  # Live, but not yet the scheduler's.
        self._unbound: dict[CoreSample, list[CoreSample]] = {}  # The rest of a call, by the sample that it waits for.
        self._binder = ThreadPoolExecutor(2, "structgen-bind", lower_thread_priority)
        self._changed: dict[CoreSample, None] = {}
        self._openings: list[Update] = []
        self._num_steps = 0
        self._step_seconds = 0.0

    @property
    def core_ids(self) -> list[str]:
        return list(self._live)

    @property
    def has_work(self) -> bool:
        return len(self._live) > len(self._binding)

    @property
    def num_graphs(self) -> int:
        return self._runner.num_graphs

    def submit(self, specs: list[SampleSpec]) -> None:
        """Take samples on the caller's thread, so that they are ready to start when the running step ends."""
        samples = [CoreSample(spec, self._eos_token_ids, self._jump_forward) for spec in specs]
        if samples:
            self._scheduler.look_ahead(samples[0])
        self._post(partial(self._register, samples))
        self._bind_soon([sample for sample in samples if sample.spec.constraint is not None])

    def abort(self, core_id: str) -> None:
        if sample := self._live.get(core_id):
            sample.finish = Finish("abort")
            self._retire(sample)

    def step(self, meanwhile: Callable[[], None]) -> None:
        """Run one step. `meanwhile` is called once the device has its work, and must not add or abort samples."""
        started = time.perf_counter()
        plan = self._scheduler.plan()
        try:
            hidden = self._runner.forward(plan) if plan.chunks else None
        except ImageError as error:
            error.sample.finish = Finish("error", str(error), 500, "image_data")
            self._retire(error.sample)
            self._scheduler.drop_kv()  # The plan's pages count as written, and others may share them.
            return

        # On a GPU, all from here to the draw overlaps the forward pass.
        caught_up = self._last_rows(plan)
        drawing = {sample: row for sample, row in caught_up.items() if sample.finish is None}
        self._draw_queue.request_masks(drawing)
        meanwhile()
        self._sampler.state.admit(plan.admitted)
        for sample in plan.admitted:
            self._bind_soon(self._unbound.pop(sample, []))
        if hidden is not None:
            self._score_prompts(plan, hidden)
        # Opening forced text gets an update of its own, since forced tokens stand last in one.
        self._openings += [sample.take_update() for sample in drawing if sample.num_forced]
        draws = self._draw_queue.draw(hidden, drawing)
        self._runner.wait()  # The next step overwrites this one's inputs.

        self._timing.note_step(time.perf_counter() - started, len(draws))
        self._append(draws)
        self._changed.update(dict.fromkeys(draws))
        for sample in caught_up | draws:
            if sample.finish is not None:
                self._retire(sample)
        self._num_steps += bool(plan.chunks)
        self._step_seconds += time.perf_counter() - started

    def take_updates(self) -> list[Update]:
        """The news of each sample, except what is in no hurry and can go with later news."""
        now, updates = time.perf_counter(), self._openings
        held: dict[CoreSample, None] = {}
        for sample in self._changed:
            if now < sample.quiet_until and not sample.num_forced and sample.finish is None:
                held[sample] = None
            else:
                updates.append(sample.take_update())
                if not sample.spec.each_step:
                    sample.quiet_until = now + _QUIET_S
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

    def _append(self, draws: dict[CoreSample, int | list[int] | Finish]) -> None:
        for sample, draw in draws.items():
            try:
                if isinstance(draw, int):
                    append_sampled(sample, draw, self._text_bytes[draw], self._timing)
                elif isinstance(draw, list):
                    append_forced(sample, draw)
                else:
                    sample.finish = draw
            except BaseException as error:
                sample.finish = grammar_failure(sample, error)

    def _register(self, samples: list[CoreSample]) -> None:
        for sample in samples:
            self._live[sample.spec.id] = sample
            if sample.spec.constraint is None:
                self._start(sample, [])
            else:
                self._binding.add(sample)

    def _bind_soon(self, samples: list[CoreSample]) -> None:
        if samples:
            with suppress(RuntimeError):  # The core has shut down.
                self._binder.submit(self._bind, samples)

    def _bind(self, samples: list[CoreSample]) -> None:
        """Make matchers, off the loop, for one slice of time. The rest wait until the first of these has a slot.

        So a large batch of costly matchers neither keeps the thread from other requests nor holds memory for them all.
        """
        bound: dict[CoreSample, _Bound] = {}
        deadline = time.thread_time() + _BIND_SLICE_S
        left = (sample for sample in samples if sample.finish is None)
        for sample in left:
            try:
                matcher = self._new_matcher(sample.spec)
                bound[sample] = matcher, accept_forced(sample, matcher)
            except BaseException as error:
                bound[sample] = error
            if time.thread_time() > deadline:
                break
        self._post(partial(self._start_bound, bound, list(left)))

    def _new_matcher(self, spec: SampleSpec) -> Matcher:
        assert spec.constraint is not None
        grammar = self._compiler.bind(spec.constraint)
        if spec.finish_within_budget:
            return grammar.budget_matcher(spec.sampling.max_new_tokens, spec.source)
        return self._memo.wrap(spec.constraint, grammar.matcher(source=spec.source))

    def _start_bound(self, bound: dict[CoreSample, _Bound], rest: list[CoreSample]) -> None:
        for sample, result in bound.items():
            if sample not in self._binding:
                continue  # Aborted meanwhile.
            if isinstance(result, BaseException):
                sample.finish = grammar_failure(sample, result)
                self._retire(sample)
            else:
                self._binding.remove(sample)
                matcher, forced = result
                sample.matcher = matcher
                sample.budget = matcher if isinstance(matcher, BudgetMatcher) else None
                self._start(sample, forced)
        if first := next((sample for sample in bound if sample.spec.id in self._live), None):
            self._unbound[first] = rest
        else:
            self._bind_soon(rest)

    def _start(self, sample: CoreSample, forced: list[int]) -> None:
        """Queue a sample with its opening forced text. One that is already finished still reads its prompt."""
        self._scheduler.add(sample)
        try:
            append_forced(sample, forced)
        except BaseException as error:
            sample.finish = grammar_failure(sample, error)
            self._retire(sample)

    @staticmethod
    def _last_rows(plan: Plan) -> dict[CoreSample, int]:
        """The last row of hidden states of each sample that has no token left to compute."""
        return {
            sample: row + end - start - 1
            for (sample, start, end), row in zip(plan.chunks, plan.first_rows, strict=False)
            if end == len(sample.tokens)
        }

    def _score_prompts(self, plan: Plan, hidden: Tensor) -> None:
        for (sample, start, end), row in zip(plan.chunks, plan.first_rows, strict=False):
            if sample.prompt_logprobs:
                self._sampler.score_prompt(sample, hidden[row : row + end - start], start)

    def _retire(self, sample: CoreSample) -> None:
        """The one way out, for a finish, a failure and an abort alike."""
        del self._live[sample.spec.id]
        if sample in self._binding:
            self._binding.remove(sample)
        else:
            self._scheduler.remove(sample)
        self._changed[sample] = None
        self._bind_soon(self._unbound.pop(sample, []))
