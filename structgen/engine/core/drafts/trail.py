"""Leads forks of a sample's matcher along its draft."""

import math
import time

from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.drafts.foresight import Foresight, Place, Spot
from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.sample import NOTHING, Settled
from structgen_grammars import Vocabulary


class Trail:
    """A draft in the making. A turn is a token and the text that it forces, and leads to a checkpoint.

    A turn that is foreseen is not shown to a matcher until `catch_up`, which can wait for the pass.
    The sample's own guide is left as it is.
    """

    def __init__(self, guide: Guide, foresight: Foresight | None, vocabulary: Vocabulary) -> None:
        sample = self.sample = guide.sample
        self.draft = Draft(len(sample.tokens))
        self._guide = guide
        self._twin = guide.fork(None, 0)  # With the fork that was asked last.
        self._foresight = foresight
        num_shown = len(sample.tokens) - (guide.owed_token is not None)
        self._place = Place(sample, num_shown, vocabulary) if foresight else None
        self._unshown: list[tuple[int | None, Spot | None, Settled]] = []
        self._foreseen: Spot | None = None  # Of the token that was tried last.
        self._is_cut = False

    def start(self) -> Settled | None:
        """Reach the first checkpoint. Gives what follows from a token that the guide's matcher is still owed."""
        if (token := self._guide.owed_token) is None:
            self._unshown.append((None, None, NOTHING))
            self.draft.offsets.append(0)
            return NOTHING
        if settled := self.try_token(token):
            self._reach(token, settled)
        return settled

    def try_token(self, token: int) -> Settled | None:
        """What it would settle after the last checkpoint. None if it cannot stand there."""
        if self._is_cut:
            return None
        spot = self._foreseen = self._place.spot(token) if self._place else None
        if self._foresight and spot and (settled := self._foresight.at(spot)):
            return settled
        self._foreseen = None
        return self._ask(token, spot) if not self._unshown or self.catch_up() else None

    def add(self, token: int, settled: Settled) -> None:
        """Guess the token that was tried last."""
        self.draft.tokens.append(token)
        self._reach(token, settled)

    def catch_up(self, deadline: float = math.inf) -> bool:
        """Give each checkpoint its fork. False if they end early, since a matcher disagrees or the time is up."""
        draft, unshown, self._unshown = self.draft, self._unshown, []
        for token, spot, foreseen in unshown:
            if (draft.matchers and time.perf_counter() > deadline) or self._ask(token, spot) != foreseen:
                del draft.offsets[len(draft.matchers) :]
                self._is_cut = True
                return False
            draft.matchers.append(self._twin.matcher)
        return True

    def _reach(self, token: int, settled: Settled) -> None:
        draft = self.draft
        draft.tokens += settled.forced
        draft.offsets.append(len(draft.tokens))
        if self._foreseen:
            self._unshown.append((token, self._foreseen, settled))
        else:
            draft.matchers.append(self._twin.matcher)
        if self._place:
            self._place.move(settled.forced)

    def _ask(self, token: int | None, spot: Spot | None) -> Settled | None:
        twin, matchers = self._twin, self.draft.matchers
        if not matchers:
            twin.matcher = self._guide.fork_matcher()
        elif (last := matchers[-1]) and token is not None:
            if not last.may_accept(token):
                return None
            twin.matcher = last.fork()
        if token is None:
            return NOTHING
        settled = twin.suppose(token)
        if self._foresight and spot:
            self._foresight.note(spot, settled)
        return settled
