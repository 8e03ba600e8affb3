"""Writes a draft, by leading forks of a sample's matcher through its guesses.

The device waits meanwhile. So this finds only what the pass needs, which is the tokens, and leaves the masks to it.
"""

import time

from structgen.engine.core.drafts.account import Terms
from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.drafts.guesser import Guess, Guesser
from structgen.engine.core.masks.guide import Guide


def write_draft(
    guide: Guide, guesser: Guesser, terms: Terms, max_tokens: int, max_checkpoints: int, deadline: float
) -> Draft | None:
    """None if no guess is worth making. The guide is left as it is."""
    guesses, draft = guesser.begin(guide.sample.tokens), Draft(len(guide.sample.tokens))
    if not guesses or not terms.pays(guesses[0][0], 1):
        return None
    twin, tokens = guide.fork(guide.fork_matcher(), 0), draft.tokens
    if guide.owed_token is not None:
        forced, finish = twin.suppose(guide.owed_token)
        if finish or len(forced) > max_tokens:
            return None
        if forced:
            tokens += forced
            guesses = guesser.follow(None, forced)
    chance = 1.0
    while True:
        draft.checkpoints.append((len(tokens), twin.matcher))
        if len(draft.checkpoints) == max_checkpoints or (tokens and time.perf_counter() > deadline):
            break
        own_chance, token = _first_allowed(guesses, twin)
        if not terms.pays(chance := chance * own_chance, 1):
            break
        twin.matcher = twin.fork_matcher()
        forced, finish = twin.suppose(token)  # One that ends the output would save no step.
        if finish or len(tokens) + len(forced) >= max_tokens or (forced and not terms.pays(chance, 1 + len(forced))):
            break
        tokens.append(token)
        tokens += forced
        guesses = guesser.follow(token, forced)
    return draft if tokens else None


def _first_allowed(guesses: list[Guess], twin: Guide) -> Guess:
    """One with no chance if there is none."""
    for guess in guesses:
        if guess[1] not in twin.sample.ending_ids and (twin.matcher is None or twin.matcher.may_accept(guess[1])):
            return guess
    return 0.0, 0
