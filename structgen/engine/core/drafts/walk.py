"""Writes a draft, a guess at a time, for as long as that should pay.

The device waits meanwhile. So this finds only what the pass needs, which is the tokens, and leaves the masks to it.
"""

import time

from structgen.engine.core.drafts.account import Terms
from structgen.engine.core.drafts.guesser import Guesser
from structgen.engine.core.drafts.trail import Trail


def write_draft(
    trail: Trail, guesser: Guesser, terms: Terms, max_tokens: int, max_checkpoints: int, deadline: float
) -> None:
    """The trail's draft gets no tokens if none is worth it."""
    draft, ending_ids = trail.draft, trail.sample.ending_ids
    tokens, offsets = draft.tokens, draft.offsets
    opening = trail.start()
    if opening is None or opening.finish or len(tokens) > max_tokens:
        tokens.clear()
        return
    guesses, chance = guesser.begin(trail.sample.tokens, opening.forced), 1.0
    while len(offsets) < max_checkpoints and (not tokens or time.perf_counter() < deadline):
        settled = None
        for own_chance, token in guesses:
            if not terms.pays(chance * own_chance, 1):
                break
            if token not in ending_ids and (settled := trail.try_token(token)):
                break
        if settled is None or settled.finish:  # A guess that ends the output would save no step.
            break
        chance, forced = chance * own_chance, settled.forced
        if len(tokens) + len(forced) >= max_tokens or (forced and not terms.pays(chance, 1 + len(forced))):
            break
        trail.add(token, settled)
        guesses = guesser.follow(token, forced)
    del tokens[offsets[-1] if offsets else 0 :]  # The matcher may have disagreed with what was foreseen.
