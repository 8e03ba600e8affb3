"""Tries tokens ahead of an output, on a fork of its matcher."""

from __future__ import annotations

from itertools import takewhile

from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.matching.matcher import Matcher

_STEPS_PER_TOKEN = 6
_STEPS_PER_REFUSAL = 100


class Scout:
    """Keeps one fork in step with the matcher, since forking costs far more than going ahead and back."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._fork: Matcher | None = None
        self._behind: list[int] = []

    def follow(self, token: int) -> None:
        """Note a token that the matcher has accepted."""
        self._behind.append(token)

    def takes(self, tokens: list[int], work: Work, *, whole: bool) -> bool:
        """Whether the matcher would take the tokens and, with `whole`, could end after them."""
        work.spend(_STEPS_PER_TOKEN * (1 + len(tokens)))
        try:
            if self._fork is None or not all(map(self._fork.accept, self._behind)):
                self._fork = self._matcher.fork()
            self._behind = []
            num_taken = len(list(takewhile(self._fork.accept, tokens)))
            fits = num_taken == len(tokens) and (not whole or self._fork.is_complete())
            self._fork.rollback(num_taken)
        except GrammarLimitError:
            self._fork, fits = None, False
        if not fits:
            work.spend(_STEPS_PER_REFUSAL)
        return fits
