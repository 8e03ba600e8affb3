"""Matches several programs side by side, for an output that may satisfy any of them."""

import itertools

import numpy as np

from structgen_grammars.backends import Program
from structgen_grammars.matching.matcher import Mask, Matcher
from structgen_grammars.vocabulary import Vocabulary


def union(branches: list[Program], vocabulary: Vocabulary) -> Program:
    """Admits what any of the branches does."""
    size_bytes = sum(branch.size_bytes for branch in branches)
    return Program(size_bytes, lambda: UnionMatcher([branch.matcher() for branch in branches], vocabulary))


class UnionMatcher(Matcher):
    """A branch that refuses a token stays where it was, so that a rollback can bring it back."""

    def __init__(self, branches: list[Matcher], vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._branches = branches
        self.lock_key = branches[0].lock_key  # The branches are copied in step, so one stands for all.

    def is_complete(self) -> bool:
        return any(branch.is_complete() for branch in self._alive())

    def may_accept(self, token: int) -> bool:
        return any(branch.may_accept(token) for branch in self._alive())

    def forced_tokens(self) -> list[int]:
        steps = zip(*(branch.forced_tokens() for branch in self._alive()), strict=False)
        return [tokens[0] for tokens in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, steps)]

    def _alive(self) -> list[Matcher]:
        return [branch for branch in self._branches if len(branch._tokens) == len(self._tokens)]

    def _fill(self, mask: Mask) -> None:
        mask[:] = 0
        own = np.empty_like(mask)
        for branch in self._alive():
            branch.fill_mask(own)
            mask |= own

    def _advance(self, token: int) -> bool:
        return sum(branch.accept(token) for branch in self._alive()) > 0

    def _is_exhausted(self) -> bool:
        return all(branch.is_finished() for branch in self._alive())

    def _retreat(self, num_tokens: int) -> None:
        for branch in self._branches:
            branch.rollback(max(0, len(branch._tokens) - len(self._tokens)))

    def _detach(self) -> None:
        self._branches = [branch.fork() for branch in self._branches]
