"""Decides which samples of a step get a draft."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from structgen.engine.core.drafts.account import Account, Ledger, Terms
from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.drafts.guesser import Guesser
from structgen.engine.core.drafts.history import Histories
from structgen.engine.core.drafts.step_cost import StepCost
from structgen.engine.core.drafts.walk import Lead, Walker
from structgen.engine.core.masks.builder import MaskBuilder
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.schedule.scheduler import Plan, Scheduler
from structgen.engine.core.sizing import Sizes
from structgen.host.clocks import work_time
from structgen_grammars import Vocabulary

logger = logging.getLogger(__name__)

_BEST_CHANCE = 0.85  # A step in which not even such a guess pays is left alone.
_HOST_SHARE = 1.0  # Of a step's fixed cost: the most time for finding leads, and again for following them.
_GRACE_S = 0.015  # So much later, the step goes on without drafts.


class Drafter:
    """Guesses where that is expected to save time. The more samples share a step, the surer a guess must be."""

    def __init__(
        self, scheduler: Scheduler, masks: MaskBuilder, vocabulary: Vocabulary, sizes: Sizes, num_checkpoints: int
    ) -> None:
        """A step's drafts may have `num_checkpoints` in all. With none there are no drafts."""
        self.num_guesses = 0
        self._scheduler = scheduler
        self._masks = masks
        self._vocabulary = vocabulary
        self._sizes = sizes
        self._num_checkpoints = num_checkpoints
        self._cost = StepCost()
        self._histories = Histories()
        self._accounts: dict[CoreSample, Account] = {}
        self._guessers: dict[CoreSample, Guesser] = {}  # Of those that have been tried.
        self._given_up: set[CoreSample] = set()
        self._walker = Walker(vocabulary)
        self._thread = ThreadPoolExecutor(1, "structgen-draft")
        self._late_walk: Future[None] | None = None
        self._tried: dict[CoreSample, tuple[Account, Guesser]] = {}  # In this step, though it may have ended since.
        self._num_steps = 0

    def extend(self, plan: Plan) -> Plan:
        """The plan with drafts after some of those chunks that end in a draw."""
        self._tried.clear()
        if not plan.chunks or not self._num_checkpoints or (self._late_walk and not self._late_walk.done()):
            return plan
        terms = self._terms(plan)
        if terms.num_tokens <= 0 or not terms.pays(_BEST_CHANCE, 1):
            return plan
        leads = list(self._find_leads(plan, terms))
        if not leads or not self._follow(leads, terms):
            return plan
        return self._scheduler.add_drafts(plan, {lead.twin.sample: lead.draft for lead in leads if lead.draft.tokens})

    def settle(self, plan: Plan, seconds: float) -> None:
        """Learn from a step that has been committed, whose pass and draws took so long."""
        if not plan.chunks or not self._num_checkpoints:
            return
        for sample, (account, guesser) in self._tried.items():
            guesser.learn(sample.tokens)
            if draft := plan.drafts.get(sample):
                terms, num_kept = self._terms(plan), draft.count_kept(sample.tokens)
                num_hits = sum(offset <= num_kept for offset, _ in draft.checkpoints[1:])
                account.book((len(draft.tokens) - num_kept) * terms.token_s, terms, num_hits)
                self.num_guesses += len(draft.checkpoints) - 1
        self._scheduler.drop_drafts(plan)
        self._cost.note(plan.first_rows[-1], seconds)
        self._num_steps += 1

    def retire(self, sample: CoreSample) -> None:
        """A sample has ended. If it was constrained and did not fail, later ones may guess from its output."""
        self._accounts.pop(sample, None)
        self._guessers.pop(sample, None)
        self._given_up.discard(sample)
        if self._num_checkpoints and sample.spec.constraint and sample.finish and sample.finish.kind != "error":
            self._histories.of(sample.spec).add(sample.tokens, sample.num_prompt)

    def forget_outputs(self) -> None:
        self._histories.clear()

    def close(self) -> None:
        self._thread.shutdown()

    def _terms(self, plan: Plan) -> Terms:
        """Drafts never make a step too large for the CUDA graph that it could have had."""
        num_tokens, sizes, cost = plan.first_rows[-1], self._sizes, self._cost
        most = sizes.graph_tokens if num_tokens <= sizes.graph_tokens else sizes.max_step_tokens
        hit_s = cost.fixed_s / len(plan.chunks)
        return Terms(hit_s, cost.token_s, most - num_tokens, self._num_checkpoints, _HOST_SHARE * cost.fixed_s)

    def _find_leads(self, plan: Plan, terms: Terms) -> Iterator[Lead]:
        now = work_time()
        deadline = now + terms.seconds
        for sample, _, end in plan.chunks:
            if end < len(sample.tokens) or sample.finish:
                continue
            if (account := self._accounts.get(sample)) is None:
                ledger = Ledger() if sample.spec.prediction else self._histories.of(sample.spec).ledger
                account = self._accounts[sample] = Account(ledger, terms)
            if self._num_steps % account.period:
                continue
            room = self._scheduler.room_for_draft(sample)
            if room <= 0 or sample in self._given_up or not self._masks.is_at_ease(sample):
                continue
            if lead := self._find_lead(sample, account, room, terms):
                yield lead
            started, now = now, work_time()
            account.book(now - started, terms)
            if now > deadline:
                return

    def _find_lead(self, sample: CoreSample, account: Account, room: int, terms: Terms) -> Lead | None:
        try:
            if (guesser := self._guessers.get(sample)) is None:
                guesser = Guesser(sample.spec, sample.cached_tokens, self._histories.of(sample.spec), self._vocabulary)
                self._guessers[sample] = guesser
            guesses = guesser.begin(sample.tokens)
        except BaseException as error:  # The tokenizer's panic is no Exception.
            logger.warning("A sample goes on without drafts, since guessing failed: %r", error)
            self._given_up.add(sample)
            return None
        self._tried[sample] = account, guesser
        if guesses and terms.pays(guesses[0][0], 1) and (twin := self._masks.guides[sample].fork()):
            return Lead(account, guesser, twin, guesses, Draft(len(sample.tokens)), room)
        return None

    def _follow(self, leads: list[Lead], terms: Terms) -> bool:
        """False if a mask took too long. That matcher may hold a lock which others need, so no draft is used."""
        walk = self._thread.submit(self._walker.follow, leads, terms)
        try:
            walk.result(terms.seconds + _GRACE_S)
        except TimeoutError:
            self._late_walk, culprit = walk, self._walker.at
            self._tried.clear()
            if culprit:
                culprit.account.write_off(terms.seconds + _GRACE_S)
            return False
        for lead in leads:
            lead.account.book(lead.seconds, terms)
        return True
