"""Writes one step's drafts, by leading a copy of each sample's matcher through its guesses."""

from dataclasses import dataclass

import numpy as np

from structgen.engine.core.drafts.account import Account, Terms
from structgen.engine.core.drafts.draft import Checkpoint, Draft
from structgen.engine.core.drafts.guesser import Guess, Guesser
from structgen.engine.core.masks.endings import Endings
from structgen.engine.core.masks.guide import Guide
from structgen.host.clocks import work_time
from structgen_grammars import Vocabulary

_MAX_CHECKPOINTS = 33  # Of one draft.


@dataclass(slots=True)
class Lead:
    """A sample with a first guess that is worth following."""

    account: Account
    guesser: Guesser
    twin: Guide  # A fork of its guide.
    guesses: list[Guess]
    draft: Draft
    room: int  # For the draft's tokens.
    seconds: float = 0.0  # That following it took.


class Walker:
    """Works on a thread, since a mask can take long. It changes nothing but the leads, so the loop may drop them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.at: Lead | None = None
        self._endings = Endings(vocabulary)
        self._scratch = np.empty(vocabulary.num_words, np.int32)

    def follow(self, leads: list[Lead], terms: Terms) -> None:
        """Fill in the leads' drafts. Each gets an equal part of the time and masks that those before it have left."""
        num_tokens, num_checkpoints, now = terms.num_tokens, terms.num_checkpoints, work_time()
        end = now + terms.seconds
        for num_left, lead in zip(range(len(leads), 0, -1), leads, strict=True):
            if now > end or num_checkpoints < 2:
                break
            self.at, draft, started = lead, lead.draft, now
            lead.room = min(lead.room, num_tokens)
            most = min(_MAX_CHECKPOINTS, max(2, num_checkpoints // num_left))
            try:
                self._write(lead, terms, most, now + (end - now) / num_left)
            except BaseException:  # Even a native panic. If the output goes this way, its own matcher will tell.
                draft.checkpoints.clear()
            if len(draft.checkpoints) < 2:
                draft.tokens, draft.checkpoints = [], []
            num_tokens, num_checkpoints = num_tokens - len(draft.tokens), num_checkpoints - len(draft.checkpoints)
            now = work_time()
            lead.seconds = now - started
        self.at = None

    def _write(self, lead: Lead, terms: Terms, max_checkpoints: int, deadline: float) -> None:
        draft, twin, guesser, guesses = lead.draft, lead.twin, lead.guesser, lead.guesses
        if twin.owed_token is not None:
            forced, finish = twin.catch_up()
            if finish or len(forced) >= lead.room:
                return
            if forced:
                draft.tokens += forced
                guesses = guesser.follow(None, forced)
        first, chance = draft.start - twin.sample.num_prompt, 1.0
        while True:
            mask = self._mask(twin, first + len(draft.tokens))
            draft.checkpoints.append(Checkpoint(len(draft.tokens), mask))
            own_chance, token = _first_allowed(guesses, mask, twin.sample.ending_ids)
            if not terms.pays(chance := chance * own_chance, 1):
                return
            if len(draft.checkpoints) == max_checkpoints or (draft.tokens and work_time() > deadline):
                return
            forced, finish = twin.suppose(token)  # One that ends the output would save no step.
            if finish or len(draft.tokens) + len(forced) >= lead.room or not terms.pays(chance, 1 + len(forced)):
                return
            draft.tokens += [token, *forced]
            guesses = guesser.follow(token, forced)

    def _mask(self, twin: Guide, position: int) -> bytes | None:
        """As the MaskBuilder would make it at this position of the output."""
        if twin.matcher is not None:
            twin.matcher.fill_mask(self._scratch)
        elif position >= twin.sample.sampling.min_new_tokens:
            return None
        self._endings.apply(twin, self._scratch.view(np.uint32), position)
        return twin.note_mask(self._scratch.data)


def _first_allowed(guesses: list[Guess], mask: bytes | None, ending_ids: frozenset[int]) -> Guess:
    """One with no chance if there is none."""
    for chance, token in guesses:
        if token not in ending_ids and (mask is None or mask[token >> 3] >> (token & 7) & 1):
            return chance, token
    return 0.0, 0
