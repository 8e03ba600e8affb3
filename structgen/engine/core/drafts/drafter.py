"""Decides which samples of a step get a draft."""

import logging
import time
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
from structgen.engine.core.sample import CoreSample, Draw, Settled
from structgen.engine.core.schedule.scheduler import Plan, Scheduler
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
        self._written: dict[CoreSample, _Written] = {}  # In this step, though a sample may have ended since.
        self._spent: dict[CoreSample, _Written] = {}  # The same of the last, since freeing forks takes time too.
        self._ended: list[CoreSample] = []  # Whose outputs are still to be kept.
        self._lessons: list[tuple[Lesson, CoreSample]] = []  # Of this step.
        self._due_lessons: list[tuple[Lesson, CoreSample]] = []  # Of steps that have been committed.
        self._overrun_s = 0.0  # Of that share, in this step.
        self._num_steps = 0

    def extend(self, plan: Plan) -> Plan:
        """The plan with drafts after some of those chunks that end in a draw."""
        self._spent, self._written = self._written, {}
        if not plan.chunks or not self._num_checkpoints:
            return plan
        terms = self._terms(plan)
        if terms.num_tokens <= 0 or terms.hit_s < _TRY_S or not terms.pays(_BEST_CHANCE, 1):
            return plan
        self._keep_outputs()
        ends = (sample for sample, _, end in plan.chunks if end == len(sample.tokens) and not sample.finish)
        guides = list(self._masks.at_ease(sample for sample in ends if self._is_due(sample, terms)))
        drafts = self._write_all(guides, terms)
        return self._scheduler.add_drafts(plan, drafts) if drafts else plan

    def catch_up(self, plan: Plan) -> None:
        """Once the pass is under way, give the checkpoints that were foreseen their forks."""
        if not plan.drafts:
            return
        started, cost = work_time(), self._cost
        deadline = time.perf_counter() + _HOST_SHARE * cost.fixed_s
        for sample, draft in plan.drafts.items():
            try:
                self._written[sample].trail.catch_up(deadline)
            except BaseException as error:
                self._give_up(sample, error)
                del draft.offsets[len(draft.matchers) :]
        free_s = _FREE_SHARE * (cost.fixed_s + plan.first_rows[-1] * cost.token_s)
        self._overrun_s = max(0.0, work_time() - started - free_s)

    def take_foreseen(self, outcomes: dict[CoreSample, Draw | Settled]) -> dict[CoreSample, Draw | Settled]:
        """Take out the draws that no matcher need see yet, since the next draft will open with what they force."""
        taken: dict[CoreSample, Draw | Settled] = {}
        for sample, (_, account, foresight, _, _) in self._written.items():
            if foresight and account.period == 1 and isinstance(draw := outcomes.get(sample), Draw):
                foreseen = foresight.at(Place(sample, len(sample.tokens), self._vocabulary).spot(draw.token))
                if not (foreseen and foreseen.finish):
                    taken[sample] = outcomes.pop(sample)
        return taken

    def settle(self, plan: Plan, seconds: float) -> None:
        """Book a step that has been committed, which took so long once it was planned."""
        if not plan.chunks or not self._num_checkpoints:
            return
        if plan.drafts:
            self._book(plan)
            self._scheduler.drop_drafts(plan)
        self._due_lessons += self._lessons
        self._lessons.clear()
        self._cost.note(plan.first_rows[-1], seconds)
        self._num_steps += 1

    def learn(self) -> None:
        """Score the clues of earlier steps, and keep their outputs. No pass has to wait for that."""
        for lesson, sample in self._due_lessons:
            lesson.learn(sample.tokens)
        self._due_lessons.clear()
        self._spent = {}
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
        hit_s, seconds = cost.fixed_s / len(plan.chunks), _HOST_SHARE * cost.fixed_s
        repeats = self._scheduler.repeats_drafts
        return Terms(hit_s, cost.token_s, most - num_tokens, self._num_checkpoints, seconds, repeats)

    def _is_due(self, sample: CoreSample, terms: Terms) -> bool:
        if (account := self._accounts.get(sample)) is None:
            if sample.spec.constraint and sample.spec.constraint.backend == "xgrammar":
                self._given_up.add(sample)  # Its matcher may compute a mask to take a guess, and the loop would wait.
            ledger = Ledger() if sample.spec.prediction else self._histories.of(sample.spec).ledger
            account = self._accounts[sample] = Account(ledger, terms)
        return self._num_steps % account.period == 0 and sample not in self._given_up

    def _write_all(self, guides: list[Guide], terms: Terms) -> dict[CoreSample, Draft]:
        """Each gets an equal part of the time and the checkpoints that those before it have left."""
        drafts: dict[CoreSample, Draft] = {}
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
            self._lessons.append((guesser.take_lesson(), sample))
            started, worked, draft = worked, work_time(), trail.draft
            if draft.tokens:
                drafts[sample] = draft
                self._written[sample] = _Written(trail, account, foresight, len(draft.offsets) - 1, worked - started)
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

    def _book(self, plan: Plan) -> None:
        """What the model and the matcher did for a right guess they would have done anyway."""
        terms = self._terms(plan)
        for sample, draft in plan.drafts.items():
            _, account, _, num_guesses, seconds = self._written[sample]
            seconds += self._overrun_s / len(plan.drafts)
            self.num_guesses += num_guesses
            if not draft.num_reached:
                account.write_off(seconds + terms.hit_s)
                continue
            num_hits = draft.num_reached - 1
            num_wasted = len(draft.tokens) - (0 if terms.repeats else draft.offsets[num_hits])
            wasted_s = seconds * (1 - draft.num_reached / (num_guesses + 2)) + num_wasted * terms.token_s
            account.book(wasted_s + num_hits * GUESS_S, terms, num_hits)
