"""Decides which samples of a step get a draft."""

import logging
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from structgen.engine.core.drafts.account import GUESS_S, Account, Ledger, Terms
from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.drafts.foresight import Foresight, Place
from structgen.engine.core.drafts.guesser import Guesser, Lesson
from structgen.engine.core.drafts.history import Histories
from structgen.engine.core.drafts.step_cost import StepCost
from structgen.engine.core.drafts.trail import Trail
from structgen.engine.core.drafts.walk import write_draft
from structgen.engine.core.masks.builder import MaskBuilder
from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.sample import CoreSample, Draw, Outcomes
from structgen.engine.core.schedule.plan import Plan
from structgen.engine.core.schedule.scheduler import Scheduler
from structgen.engine.core.sizing import Sizes
from structgen.host.clocks import work_time
from structgen_grammars import Vocabulary

logger = logging.getLogger(__name__)

_BEST_CHANCE = 0.85  # A step in which not even such a guess pays is left alone,
_TRY_S = 120e-6  # and so is one in which it saves less than it takes to start on a draft.
_HOST_SHARE = 2.0  # Of a step's fixed cost: the most time for writing its drafts.
_FREE_SHARE = 0.4  # Of a step: what catching up can take and still leave the masks their time.
_MAX_CHECKPOINTS = 33  # Of one draft.
_HURRY_BELOW_S = 0.001  # Where a right guess saves less, a matcher's answers are foreseen, and checked during the pass.


class _Written(NamedTuple):
    trail: Trail
    account: Account
    foresight: Foresight | None
    num_guesses: int
    seconds: float


@dataclass
class Drafted:
    """A step's plan with its drafts, and what the drafter needs of them again."""

    plan: Plan
    terms: Terms
    written: dict[CoreSample, _Written] = field(default_factory=dict)
    lessons: list[tuple[Lesson, CoreSample]] = field(default_factory=list)
    overrun_s: float = 0.0  # Of the share of the step that catching up may take.


class Drafter:
    """Guesses where that is expected to save time. The more samples share a step, the surer a guess must be."""

    def __init__(
        self,
        scheduler: Scheduler,
        masks: MaskBuilder,
        vocabulary: Vocabulary,
        sizes: Sizes,
        num_checkpoints: int,
        can_overlap: bool,
    ) -> None:
        """A step's drafts may have `num_checkpoints` in all. With none there are no drafts."""
        self.num_guesses = 0
        self._scheduler = scheduler
        self._masks = masks
        self._vocabulary = vocabulary
        self._sizes = sizes
        self._num_checkpoints = num_checkpoints
        self._overlaps = can_overlap
        self._cost = StepCost()
        self._histories = Histories(vocabulary)
        self._accounts: dict[CoreSample, Account] = {}
        self._guessers: dict[CoreSample, Guesser] = {}  # Of those that have been tried.
        self._given_up: set[CoreSample] = set()
        self._settled: list[Drafted] = []  # Kept until `learn`, since freeing their forks takes time too.
        self._ended: list[CoreSample] = []  # Whose outputs are still to be kept.
        self._num_rounds = 0.0  # In each, every running sample has had a step.

    def extend(self, plan: Plan) -> Drafted:
        """The plan with drafts after some of those chunks that end in a draw."""
        step = Drafted(plan, terms := self._terms(plan))
        if not plan.chunks or not self._num_checkpoints:
            return step
        if terms.num_tokens <= 0 or terms.hit_s < _TRY_S or not terms.pays(_BEST_CHANCE, 1):
            return step
        ends = [sample for sample, _, end in plan.chunks if end == len(sample.tokens) and not sample.finish]
        if not (due := [sample for sample in ends if self._is_due(sample, terms)]):
            return step
        self._keep_outputs()
        if drafts := self._write_all(step, list(self._masks.at_ease(due))):
            step.plan = self._scheduler.add_drafts(plan, drafts)
        return step

    def catch_up(self, step: Drafted) -> None:
        """Once the pass is under way, give the checkpoints that were foreseen their forks."""
        if not (plan := step.plan).drafts:
            return
        started, cost = work_time(), self._cost
        deadline = time.perf_counter() + _HOST_SHARE * cost.fixed_s
        for sample, draft in plan.drafts.items():
            try:
                step.written[sample].trail.catch_up(deadline)
            except BaseException as error:
                self._give_up(sample, error)
                del draft.offsets[len(draft.matchers) :]
        free_s = _FREE_SHARE * (cost.fixed_s + plan.first_rows[-1] * cost.token_s)
        step.overrun_s = max(0.0, work_time() - started - free_s)

    def take_foreseen(self, step: Drafted, outcomes: Outcomes) -> Outcomes:
        """Take out the draws that no matcher need see yet, since the next draft will open with what they force."""
        taken: Outcomes = {}
        for sample, (_, account, foresight, _, _) in step.written.items():
            if foresight and account.period == 1 and isinstance(draw := outcomes.get(sample), Draw):
                foreseen = foresight.at(Place(sample, len(sample.tokens), self._vocabulary).spot(draw.token))
                if not (foreseen and foreseen.finish):
                    taken[sample] = outcomes.pop(sample)
        return taken

    def settle(self, step: Drafted, seconds: float, is_shift: bool) -> None:
        """Book a step that has been committed, which took so long once it was planned."""
        if not (plan := step.plan).chunks or not self._num_checkpoints:
            return
        if plan.drafts:
            self._book(step)
            self._scheduler.drop_drafts(plan)
        self._settled.append(step)
        self._cost.note(plan.first_rows[-1], seconds)
        self._num_rounds += 0.5 if is_shift else 1

    def learn(self) -> None:
        """Score the clues of earlier steps, and keep their outputs. No pass has to wait for that."""
        for step in self._settled:
            for lesson, sample in step.lessons:
                lesson.learn(sample.tokens)
        self._settled.clear()
        self._keep_outputs()

    def retire(self, sample: CoreSample) -> None:
        """A sample has ended. If it was constrained and did not fail, later ones may guess from its output."""
        self._accounts.pop(sample, None)
        self._guessers.pop(sample, None)
        self._given_up.discard(sample)
        if self._num_checkpoints and sample.spec.constraint and sample.finish and sample.finish.kind != "error":
            self._ended.append(sample)

    def forget_outputs(self) -> None:
        self._ended.clear()
        self._histories.clear()

    def _keep_outputs(self) -> None:
        for sample in self._ended:
            self._histories.of(sample.spec).add(sample.tokens, sample.num_prompt)
        self._ended.clear()

    def _terms(self, plan: Plan) -> Terms:
        """Drafts never make a step too large for the CUDA graph that it could have had."""
        num_tokens, sizes, cost = plan.first_rows[-1], self._sizes, self._cost
        most = sizes.graph_tokens if num_tokens <= sizes.graph_tokens else sizes.max_step_tokens
        hit_s, seconds = cost.fixed_s / max(1, len(plan.chunks)), _HOST_SHARE * cost.fixed_s
        repeats = self._scheduler.repeats_drafts
        return Terms(hit_s, cost.token_s, most - num_tokens, self._num_checkpoints, seconds, repeats)

    def _is_due(self, sample: CoreSample, terms: Terms) -> bool:
        if (account := self._accounts.get(sample)) is None:
            if sample.spec.constraint and sample.spec.constraint.backend == "xgrammar":
                self._given_up.add(sample)  # Its matcher may compute a mask to take a guess, and the loop would wait.
            ledger = Ledger() if sample.spec.prediction else self._histories.of(sample.spec).ledger
            account = self._accounts[sample] = Account(ledger, terms)
        return int(self._num_rounds) % account.period == 0 and sample not in self._given_up

    def _write_all(self, step: Drafted, guides: list[Guide]) -> dict[CoreSample, Draft]:
        """Each gets an equal part of the time and the checkpoints that those before it have left."""
        drafts: dict[CoreSample, Draft] = {}
        terms = step.terms
        num_tokens, num_checkpoints = terms.num_tokens, terms.num_checkpoints
        is_hurried = self._overlaps and terms.hit_s < _HURRY_BELOW_S
        end, worked = time.perf_counter() + terms.seconds, work_time()
        for num_left, guide in zip(range(len(guides), 0, -1), guides, strict=True):
            sample, now = guide.sample, time.perf_counter()
            if now > end or num_checkpoints < 2:
                break
            if (room := min(num_tokens, self._scheduler.room_for_draft(sample))) <= 0:
                continue
            most = min(_MAX_CHECKPOINTS, max(2, num_checkpoints // num_left))
            account = self._accounts[sample]
            try:
                guesser = self._guesser(sample, len(guides))
                is_dear = guide.matcher is not None and not guide.matcher.remembers
                foresight = guesser.history.foresight if is_hurried and is_dear else None
                trail = Trail(guide, foresight, self._vocabulary)
                write_draft(trail, guesser, terms, room, most, now + (end - now) / num_left)
            except BaseException as error:  # A panic in native code is no Exception.
                self._give_up(sample, error)
                continue
            step.lessons.append((guesser.take_lesson(), sample))
            started, worked, draft = worked, work_time(), trail.draft
            if draft.tokens:
                drafts[sample] = draft
                step.written[sample] = _Written(trail, account, foresight, len(draft.offsets) - 1, worked - started)
                num_tokens, num_checkpoints = num_tokens - len(draft.tokens), num_checkpoints - len(draft.offsets)
            else:
                account.book(worked - started, terms)
        return drafts

    def _give_up(self, sample: CoreSample, error: BaseException) -> None:
        logger.warning("A sample goes on without drafts, since guessing failed: %r", error)
        self._given_up.add(sample)

    def _guesser(self, sample: CoreSample, num_together: int) -> Guesser:
        if (guesser := self._guessers.get(sample)) is None:
            history = self._histories.of(sample.spec)
            guesser = self._guessers[sample] = Guesser(sample.spec, sample.cached_tokens, history, self._vocabulary)
        guesser.history.refresh(num_together)
        return guesser

    def _book(self, step: Drafted) -> None:
        """What the model and the matcher did for a right guess they would have done anyway."""
        plan, terms = step.plan, step.terms
        for sample, draft in plan.drafts.items():
            _, account, _, num_guesses, seconds = step.written[sample]
            seconds += step.overrun_s / len(plan.drafts)
            self.num_guesses += num_guesses
            if not draft.num_reached:
                account.write_off(seconds + terms.hit_s)
                continue
            num_hits = draft.num_reached - 1
            num_wasted = len(draft.tokens) - (0 if terms.repeats else draft.offsets[num_hits])
            wasted_s = seconds * (1 - draft.num_reached / (num_guesses + 2)) + num_wasted * terms.token_s
            account.book(wasted_s + num_hits * GUESS_S, terms, num_hits)
