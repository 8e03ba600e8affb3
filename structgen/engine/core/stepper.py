"""The core's work for a generating model: one step after another over the live samples."""

import math
import time
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial

from structgen.engine.config import EngineConfig
from structgen.engine.core.binder import Binder
from structgen.engine.core.drafts.check import DraftCheck
from structgen.engine.core.drafts.drafter import Drafter
from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.masks.builder import MaskBuilder
from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.masks.table import MaskTable
from structgen.engine.core.outbox import Outbox
from structgen.engine.core.run.images import ImageError
from structgen.engine.core.run.runner import Runner
from structgen.engine.core.sample import NOTHING, CoreSample, Draw, Outcomes, Settled
from structgen.engine.core.sampling.draw_queue import DrawQueue
from structgen.engine.core.sampling.processors import LogitProcessors
from structgen.engine.core.sampling.sampler import Sampler
from structgen.engine.core.schedule.scheduler import Scheduler
from structgen.engine.core.schedule.shifts import Load, Shifts
from structgen.engine.core.schedule.snapshots import Snapshots
from structgen.engine.core.sizing import choose_num_pages, choose_sizes
from structgen.engine.core.step import Step
from structgen.engine.core.warmup import warm_up
from structgen.engine.ipc.messages import CoreStats, Emit, Finish, SampleSpec
from structgen.host.clocks import work_time
from structgen.models.paged import PagedModel
from structgen_grammars import GrammarCompiler

_AUDIT_AFTER_S = 0.5  # Of idleness. An audit reads every page, which a client's next request should not wait for.
# Once a step's accepts have taken this long, and this much for each sample, the mask threads get the rest.
_COMMIT_S, _COMMIT_EACH_S = 0.02, 0.0001
_MAX_SCORED_ON_CPU, _MAX_SCORED_ON_GPU = 32, 1024  # Prompt logprobs in a step. Each needs a row of logits.
_CHECKPOINTS_ON_CPU, _CHECKPOINTS_ON_GPU = 64, 192  # Of a step's drafts. Each needs a mask and a row of logits.
_DEEP_ON_CPU = 2048  # See Scheduler.


class Stepper:
    """Takes samples, steps the model and emits updates. `post` has the loop call a function between two steps."""

    def __init__(
        self,
        config: EngineConfig,
        model: PagedModel,
        compiler: GrammarCompiler,
        processors: LogitProcessors,
        post: Callable[[Callable[[], None]], None],
        emit: Emit,
    ) -> None:
        vocabulary, sizes = compiler.vocabulary, choose_sizes(config, model)
        self._eos_token_ids = frozenset(vocabulary.eos_token_ids)
        self._on_gpu = model.device.type == "cuda"
        self._post = post

        num_checkpoints = 0 if config.disable_drafts else _CHECKPOINTS_ON_GPU if self._on_gpu else _CHECKPOINTS_ON_CPU
        table = MaskTable(sizes.num_slots, num_checkpoints, vocabulary.size, model.device)
        self._sampler = Sampler(model, table, processors, vocabulary.size, config.enable_deterministic_inference)
        self._runner = Runner(model, sizes)
        snapshots = None
        if model.state_bytes:
            snapshots = Snapshots(sizes.num_slots, sizes.num_snapshots, sizes.page_size, self._eos_token_ids)
            model.allocate_states(snapshots.num_rows)
        if self._on_gpu:
            model.allocate_kv(1, sizes.page_size)
            warm_up(self._runner, self._sampler, table, sizes)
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
            max_scored=_MAX_SCORED_ON_GPU if self._on_gpu else _MAX_SCORED_ON_CPU,
            deep_position=None if self._on_gpu or config.chunked_prefill_size else _DEEP_ON_CPU,
            snapshots=snapshots,
        )
        self.max_total_tokens = (num_pages - 1) * sizes.page_size
        self.sizes = replace(sizes, context_length=min(sizes.context_length, self.max_total_tokens))

        self._binder = Binder(compiler, not config.disable_jump_forward, config.max_loaded_bytes, post, self._start)
        self._masks = MaskBuilder(vocabulary)
        self._draws = DrawQueue(self._sampler, self._masks, table, self._runner.clock)
        self._drafter = Drafter(self._scheduler, self._masks, vocabulary, sizes, num_checkpoints, self._on_gpu)
        self._timing = AcceptTiming(can_overlap=self._on_gpu)
        self._outbox = Outbox(emit)
        self._shifts = Shifts(self._runner.clock.graph_seconds)
        self._step: Step | None = None  # Launched and not yet drawn from. Only a shift is that between two calls.
        self._left_some_out = False  # Whether the last step was a shift that no other followed.
        self._live: dict[str, CoreSample] = {}  # By id, from submission to the end.
        self._num_steps = self._num_audited_steps = 0
        self._step_seconds = self._stepped_at = 0.0

    def step(self) -> None:
        """Plan, forward, sample, commit. While shifts pay, the other one is planned and launched in between."""
        started, following = time.perf_counter(), None
        try:
            if self._step is None:
                self._step = self._plan(self._shifts.pay and not self._left_some_out)
                self._step.launch()
                self._prepare_draw(self._step)
            following = self._plan_beside(self._step)
        except ImageError as error:
            self.finish_step()
            self._end(error.sample, Finish("error", str(error), 500, "image_data"))
            self._scheduler.drop_kv()  # The plan's pages count as written, and others may share them.
            return
        self.finish_step(following)
        self._stepped_at = time.perf_counter()
        self._step_seconds += self._stepped_at - started

    def finish_step(self, following: Step | None = None) -> None:
        """Sample and commit the step that is under way, if one is. The device goes on with `following` meanwhile."""
        if (step := self._step) is None:
            return
        started = time.perf_counter()
        outcomes = self._draws.draw(step.hidden, step.due, step.check) | step.whole
        step.preparing_s += self._draws.ready_at - started
        self._runner.wait()  # The next step overwrites this one's masks.
        seconds = time.perf_counter() - step.launched_at
        holds_undrawn = step.plan.drafts and self._scheduler.repeats_drafts
        if following:
            if holds_undrawn and step.hidden is not None:
                step.hidden = step.hidden.clone()  # The next graph replay overwrites it.
            following.launch()
            seconds = self._runner.clock.last_seconds
        self._commit_step(step, outcomes, seconds)
        if holds_undrawn and step.hidden is not None:
            self._draws.hold_undrawn(step.plan, step.hidden)
        self._step = None
        for core_id in step.aborted:
            self.abort(core_id)
        self._step, self._left_some_out = following, step.is_shift and not following
        if following:
            self._prepare_draw(following)
        elif not self._on_gpu:  # A GPU is given its next pass first.
            self._outbox.send()
        self._num_steps += bool(step.plan.chunks)

    def _plan(self, is_shift: bool, busy: Set[CoreSample] = frozenset()) -> Step:
        started = work_time()
        drafted = self._drafter.extend(self._scheduler.plan(is_shift, busy))
        forward = self._runner.stage(drafted.plan) if drafted.plan.chunks else None
        return Step(drafted, forward, is_shift, work_time() - started)

    def _plan_beside(self, step: Step) -> Step | None:
        """The other shift. A step whose commit draws again would wait for that one's pass, so it goes alone."""
        if not self._shifts.pay or step.check.in_turns:
            return None
        busy = {*step.waiting, *self._draws.late}
        if not self._masks.builds_only_for(busy):
            return None
        following = self._plan(True, busy)
        return following if following.plan.chunks else None

    def _prepare_draw(self, step: Step) -> None:
        """All that comes before the draw and, on a GPU, overlaps the pass."""
        plan, started = step.plan, time.perf_counter()
        self._drafter.catch_up(step.drafted)
        step.check = DraftCheck(plan, self._masks.guides, self._sampler, self.sizes.num_slots)
        self._draws.request_masks(step.due, step.check)
        self._outbox.send()
        self._drafter.learn()
        self._sampler.state.admit(plan.admitted)
        self._binder.go_on_after(plan.admitted)
        if step.hidden is not None:
            for sample in self._sampler.score_prompts(plan, step.hidden):
                self._outbox.note_scores(sample)
        # The text that an output opens with need not wait for a slow first mask, but comes after the prompt's scores.
        self._outbox.note_changes([sample for sample in step.due if sample.origins])
        step.preparing_s = time.perf_counter() - started

    def _commit_step(self, step: Step, outcomes: Outcomes, seconds: float) -> None:
        """Its pass and draw took so long."""
        plan, check, started, worked = step.plan, step.check, time.perf_counter(), work_time()
        self._timing.note_step(seconds, len(outcomes) + len(plan.drafts))
        deadline = started + _COMMIT_S + _COMMIT_EACH_S * len(plan.chunks)
        skipped = check.skip_ahead()
        if foreseen := self._drafter.take_foreseen(step.drafted, skipped):
            self._commit(foreseen, deadline=-math.inf)  # Their accepts are put off.
        self._commit(outcomes | skipped, deadline)
        while outcomes := check.next_turn(deadline):
            self._commit(outcomes, deadline)
        self._drafter.settle(step.drafted, seconds + time.perf_counter() - started, step.is_shift)
        between_s = 0.0 if check.in_turns else step.planning_s + work_time() - worked
        self._shifts.note(Load(plan.first_rows[-1], between_s, step.preparing_s, bool(plan.drafts)), step.is_shift)

    def _commit(self, outcomes: Outcomes, deadline: float) -> None:
        """Show each drawn token to its sample's guide. The output advances by it, and by what that settles."""
        guides, timing, now = self._masks.guides, self._timing, time.perf_counter
        self._outbox.note_changes(outcomes)
        for sample, outcome in outcomes.items():
            guide = guides[sample]
            if isinstance(outcome, Draw):
                sample.append_drawn(outcome)
                outcome = guide.accept(outcome.token, timing, now() > deadline)
            if outcome is not NOTHING or (len(sample.tokens) == sample.max_tokens and guide.owed_token is None):
                sample.append_settled(outcome)
            if guide.budget:
                sample.steered = guide.budget.steered
            if sample.finish:
                self._end(sample, sample.finish)

    @property
    def core_ids(self) -> list[str]:
        return list(self._live)

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._step)

    @property
    def num_graphs(self) -> int:
        return self._runner.num_graphs

    def submit(self, specs: list[SampleSpec]) -> None:
        """Take samples on the caller's thread, so that they are ready to start when the running step ends."""
        samples = [CoreSample(spec, self._eos_token_ids) for spec in specs]
        if samples:
            self._scheduler.look_ahead(samples[0])
        self._post(partial(self._register, samples))
        self._binder.bind([sample for sample in samples if sample.spec.needs_binding])

    def abort(self, core_id: str) -> None:
        if (sample := self._live.get(core_id)) is None:
            return
        if self._step and (sample in self._step.waiting or sample in self._draws.late):
            self._step.aborted.append(core_id)
        else:
            self._end(sample, Finish("abort"))

    def report(self) -> None:
        """Emit the updates that are due."""
        self._outbox.send()

    def audit_if_idle(self) -> None:
        """After a spell of work, check that it lost no slot or page. The engine ends if it did."""
        is_due = self._num_audited_steps < self._num_steps and time.perf_counter() > self._stepped_at + _AUDIT_AFTER_S
        if is_due and not self._live:
            self._num_audited_steps = self._num_steps
            self._scheduler.audit()

    def check_alive(self) -> None:
        """Raise if a part that steps need has died."""
        self._masks.check_alive()

    def reset(self, model_changed: bool) -> None:
        """Discard all keys and values, and earlier outputs, and after a change to the model its graphs too."""
        self._scheduler.drop_kv()
        self._drafter.forget_outputs()
        if model_changed:
            self._runner.capture_graphs()

    def stats(self) -> CoreStats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return CoreStats(
            running=len(scheduler.running),
            waiting=len(self._live) - len(scheduler.running),
            free_slots=len(scheduler.free_slots),
            total_pages=pool.capacity,
            used_pages=pool.capacity - pool.num_available,
            cached_pages=pool.num_cached,
            steps=self._num_steps,
            graph_steps=self._runner.num_graph_steps,
            step_seconds=self._step_seconds,
            model_tokens=self._runner.num_tokens,
            guesses=self._drafter.num_guesses,
            preemptions=scheduler.num_preemptions,
            masks=self._masks.num_built,
            mask_seconds=self._masks.seconds,
        )

    def close(self) -> None:
        self._binder.close()
        self._masks.close()

    def _register(self, samples: list[CoreSample]) -> None:
        for sample in samples:
            self._live[sample.spec.id] = sample
            if not sample.spec.needs_binding:
                self._start(Guide(sample), Settled())

    def _start(self, guide: Guide, opening: Settled) -> None:
        """Queue a sample with the forced text that its output opens with."""
        sample = guide.sample
        sample.append_settled(opening)
        if sample.finish and sample.finish.kind == "error":
            self._end(sample, sample.finish)
        else:
            self._masks.guides[sample] = guide
            self._scheduler.add(sample)

    def _end(self, sample: CoreSample, finish: Finish) -> None:
        """The one way out, for a finish, a failure and an abort alike."""
        sample.finish = finish
        del self._live[sample.spec.id]
        if self._masks.guides.pop(sample, None):  # Or else it was still with the binder.
            self._scheduler.remove(sample)
            self._drafter.retire(sample)
        self._outbox.note_changes([sample])
        self._binder.go_on_after([sample])
