"""Drives a budget matcher as the engine does, with stand-ins for a model."""

import re
from typing import NamedTuple

import numpy as np

from structgen_grammars.matching.budget import BudgetTooSmallError


class Output(NamedTuple):
    tokens: list[int]
    steered: bool
    num_redraws: int


def allows(mask, token):
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


class RandomModel:
    """Often picks punctuation, escapes and parts of characters. Like a seeded sampler, it repeats a repeated draw."""

    def __init__(self, vocabulary, rng):
        self.vocabulary, self._rng = vocabulary, rng
        texts = list(enumerate(vocabulary.text_bytes))
        self._kinds = [
            vocabulary.mask_of(token for token, text in texts if re.search(rb'["\[\]{},]', text)),
            vocabulary.mask_of(token for token, text in texts if len(text) == 1 or b"\\" in text),
            ~vocabulary.mask_of(()),
        ]

    def draw(self, mask, position, last_draw):
        if last_draw is not None and allows(mask, last_draw):
            return last_draw
        liked = mask & self._rng.choice(self._kinds)
        mask = liked if liked.any() else mask
        words = mask.astype(np.bool_).nonzero()[0]
        first = 32 * int(words[self._rng.randrange(len(words))])
        return self._rng.choice([token for token in range(first, first + 32) if allows(mask, token)])


class ScriptedModel:
    """Wants these tokens and then the end. Where it cannot have them, another model draws."""

    def __init__(self, tokens, other):
        self.vocabulary, self._other = other.vocabulary, other
        self._tokens = [*tokens, self.vocabulary.eos_token_ids[0]]

    def draw(self, mask, position, last_draw):
        if position < len(self._tokens) and allows(mask, self._tokens[position]):
            return self._tokens[position]
        return self._other.draw(mask, position, last_draw)


def write(matcher, model, jump_forward=True):
    """One whole output, without its end-of-sequence token."""
    tokens, num_redraws, doubted = [], 0, None
    mask = model.vocabulary.mask_of(())
    while True:
        if jump_forward and doubted is None:
            tokens += matcher.accept_forced()
        if matcher.is_finished():
            break
        matcher.fill_mask(mask)
        token = model.draw(mask, len(tokens), doubted)
        doubted = None if matcher.vouches_for(token) else token
        if doubted is not None:
            num_redraws += 1
        elif token in model.vocabulary.eos_token_ids:
            break
        else:
            assert matcher.accept(token)
            tokens.append(token)
    assert matcher.is_complete()
    return Output(tokens, matcher.steered, num_redraws)


def least_budget(grammar, source=None):
    """What the refusal of a budget of nothing says is needed."""
    try:
        grammar.budget_matcher(0, source)
    except BudgetTooSmallError as error:
        return int(re.search(r"needs (\d+) token", str(error))[1])
    return 0
