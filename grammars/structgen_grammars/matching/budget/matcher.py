"""A matcher that completes its output within a number of tokens."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from llguidance import LLMatcher

from structgen_grammars.errors import GrammarError
from structgen_grammars.matching.budget.closers import Closer, no_ending
from structgen_grammars.matching.budget.json_closer import JsonCloser
from structgen_grammars.matching.budget.search import Scout, Search
from structgen_grammars.matching.budget.styled_closer import StyledCloser
from structgen_grammars.matching.budget.work import OPENING_STEPS, QUICK_STEPS, THOROUGH_STEPS, OutOfWorkError, Work
from structgen_grammars.matching.matcher import Mask, Matcher
from structgen_grammars.vocabulary import Vocabulary

MAX_DOUBTS = 4  # At one position. After that the mask allows only the known ending.


class BudgetTooSmallError(GrammarError):
    """The shortest output that was found has more tokens than the budget."""


class BudgetMatcher(Matcher):
    """Always knows tokens that complete the output in time, and takes no token after which it would know none.

    Its mask is the grammar's own until a drawn token turns out not to fit, so an output that fits is left alone.
    After each draw ask `vouches_for`. If that says no, fill the mask again and repeat the draw with the same noise.
    """

    def __init__(self, inner: Matcher, closer: Closer, vocabulary: Vocabulary, max_tokens: int) -> None:
        super().__init__(vocabulary)
        self._inner = inner
        self.lock_key, self.accepts_quickly = inner.lock_key, inner.accepts_quickly
        self._scout = Scout(inner)
        self._closer = closer
        self._max_tokens = max_tokens
        self._work = Work(OPENING_STEPS)
        self._reading: tuple[int, Any] = (0, closer.start)  # The closer's state after so many tokens
        self._doubted: list[int] = []  # Tokens drawn at this position after which a quick search found no ending
        self._barred: list[int] = []  # Those of them after which a thorough search found none either
        self._has_barred = False
        self._path = self._shortest_output()  # The accepted tokens, and then the known ending
        self.spare_tokens(0)

    @property
    def steered(self) -> bool:
        """Whether a token was barred, or the limit ended an output that could have said more."""
        if self._has_barred or len(self._tokens) < self._max_tokens or self._inner.is_finished():
            return self._has_barred
        return not isinstance(self._closer, JsonCloser | StyledCloser) or self._text(self._tokens[-1:])[-1:].isdigit()

    def vouches_for(self, token: int, *, may_search: bool = True) -> bool:
        """Whether a quick look finds an ending after the token. If not, the next mask settles the matter."""
        is_known = token in self._vocabulary.eos_token_ids or self.ending()[:1] == [token]
        if is_known or (may_search and self._plan([token], thorough=False)):
            return True
        self._doubted.append(token)
        return False

    def spare_tokens(self, reserved: int) -> int:
        """How many of the budget's tokens neither the known ending nor `reserved` need. Raises if too few are left."""
        if (needed := len(self._path) + reserved) > self._max_tokens:
            cause = f"the shortest valid output found needs {needed} token{'s' * (needed != 1)}, but the limit is"
            raise BudgetTooSmallError(f"{cause} {self._max_tokens}", hint="Raise the limit.")
        return self._max_tokens - needed

    def spend(self, num_tokens: int) -> None:
        """Give up spare tokens, which went to something that the grammar does not see."""
        self._max_tokens -= num_tokens

    def fork_inner(self) -> Matcher:
        """An independent matcher at the same point, with no budget."""
        return self._inner.fork()

    def is_complete(self) -> bool:
        return self._inner.is_complete()

    def forced_tokens(self) -> list[int]:
        tokens = self._inner.forced_tokens()
        return tokens if tokens and self._plan(tokens, thorough=False) else []

    def parallel_part(self) -> LLMatcher | None:
        return None if self._num_ends else self._inner.parallel_part()

    def finish_mask(self, mask: Mask) -> None:
        self._inner.finish_mask(mask)
        self._narrow(mask)

    def _fill(self, mask: Mask) -> None:
        self._inner.fill_mask(mask)
        self._narrow(mask)

    def _narrow(self, mask: Mask) -> None:
        """Search thoroughly after the last doubted token, and bar it if that fails. The known ending stays allowed."""
        for token in self._doubted[-1:]:
            if token not in self._barred and not self._plan([token], thorough=True):
                self._barred.append(token)
        is_cornered = len(self._doubted) >= MAX_DOUBTS or len(self._tokens) == self._max_tokens
        if not self._barred and not is_cornered:
            return
        self._has_barred |= bool(self._doubted)
        words = mask.view(np.uint32)
        if is_cornered:
            mask &= self._vocabulary.eos_mask
        for token in self._barred:
            words[token >> 5] &= 0xFFFFFFFF ^ 1 << (token & 31)
        for token in self.ending()[:1]:
            words[token >> 5] |= 1 << (token & 31)

    def _advance(self, token: int) -> bool:
        if not (self._plan([token], thorough=True) and self._inner.accept(token)):
            return False
        self._scout.follow(token)
        self._doubted, self._barred = [], []
        return True

    def _is_exhausted(self) -> bool:
        # The inner one first, so that `steered` finds its answer worked out.
        return self._inner.is_finished() or len(self._tokens) == self._max_tokens

    def _retreat(self, num_tokens: int) -> None:
        self._inner.rollback(num_tokens)
        self._scout = Scout(self._inner)
        self._reading, self._doubted, self._barred = (0, self._closer.start), [], []

    def _detach(self) -> None:
        self._inner, self._work = self._inner.fork(), Work()
        self._scout = Scout(self._inner)
        self._path, self._doubted, self._barred = self._path.copy(), self._doubted.copy(), self._barred.copy()

    def ending(self) -> list[int]:
        """Tokens that complete the output from here."""
        return self._path[len(self._tokens) :]

    def _shortest_output(self) -> list[int]:
        with suppress(OutOfWorkError):
            found = self._search(math.inf).thorough([], self._closer.start)
            if found is not None:
                return found
        raise no_ending()

    def _plan(self, tokens: list[int], *, thorough: bool) -> bool:
        """Make the known ending one that begins with the tokens, if one is found."""
        ending = self.ending()
        if ending[: len(tokens)] == tokens:
            return True
        self._work.steps = THOROUGH_STEPS + 20 * len(ending) if thorough else QUICK_STEPS
        search, found = self._search(self._max_tokens - len(self._tokens)), None
        text, known = self._text(tokens), self._text(ending)
        with suppress(OutOfWorkError):
            if known.startswith(text):
                found = search.among(tokens, [known[len(text) :]])
            if found is None and (state := self._state_after(text)) is not None:
                found = (search.thorough if thorough else search.shortest)(tokens, state)
        if found is None and thorough:  # Where the closer has lost its way, the same ending may still serve.
            self._work.steps = THOROUGH_STEPS
            with suppress(OutOfWorkError):
                found = search.among(tokens, [known])
        if found is not None:
            self._path[len(self._tokens) :] = found
        return found is not None

    def _state_after(self, more: bytes) -> Any:
        num_read, state = self._reading
        while state is not None and num_read < len(self._tokens):
            state = self._closer.read(state, self._vocabulary.token_bytes(self._tokens[num_read]), self._work)
            num_read += 1
            self._reading = (num_read, state)
        return None if state is None else self._closer.read(state, more, self._work)

    def _search(self, room: float) -> Search:
        return Search(self._scout, self._closer, self._vocabulary, self._work, room)

    def _text(self, tokens: list[int]) -> bytes:
        return b"".join(map(self._vocabulary.token_bytes, tokens))
